"""Splits, coefficients for each step and NorMuon, against their formulas in float64."""

import copy

import pytest
import torch
from torch import nn

from torchfast.optim import Muon

USUAL = [(3.4445, -4.775, 2.0315)] * 5
POLAR = [
    (8.1565545, -22.4832929, 15.8787699),
    (4.0429299, -2.8089175, 0.5000178),
    (3.8916678, -2.7724842, 0.5060648),
    (3.2857537, -2.3681295, 0.4644902),
    (2.3465413, -1.7097828, 0.4232355),
]


def polynomial(matrix, steps=USUAL, safety=1):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / (safety * values.norm() + 1e-6 * (safety > 1))
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def update_of(gradient, group=(), **options):
    weight = nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    Muon([{"params": [weight], **dict(group)}], 1, momentum=0, **options).step()
    return -weight.detach().cpu().double()


def with_spectrum(shape, power):
    left, values, right = torch.linalg.svd(torch.randn(shape).double(), full_matrices=False)
    return left * torch.arange(1, len(values) + 1) ** -float(power) @ right


@pytest.mark.parametrize("shape", [(12, 14), (12, 40)], ids=["plain", "Gram form"])
def test_coefficients_for_each_step(device, shape):
    gradient, steps = torch.randn(shape).double(), [[3, -4, 2], [2, -1.5, 0.4], [1.5, -0.5, 0]]
    found = update_of(gradient.to(device), ns_coefficients=steps, ns_steps=3)
    torch.testing.assert_close(found, polynomial(gradient, steps))
    found = update_of(gradient.to(device), ns_coefficients="polar_express")
    torch.testing.assert_close(found, polynomial(gradient, POLAR, 1.02))


@pytest.mark.parametrize("power", [0, 1, 2, 4, 30])
@pytest.mark.parametrize("shape", [(64, 64), (64, 256), (8, 512)])
def test_polar_express_is_stable_in_float16(shape, power):
    gradient = with_spectrum(shape, power)
    options = {"ns_coefficients": "polar_express"}
    found = update_of(gradient.float(), product_dtype=torch.float16, **options)
    coarser = update_of(gradient.float(), product_dtype=torch.bfloat16, **options)
    errors = [(each - polynomial(gradient, POLAR, 1.02)).norm() for each in (found, coarser)]
    assert torch.linalg.matrix_norm(found, 2) < 1.2 and errors[0] < errors[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_coefficients": "polar"}, "three numbers"),
        ({"ns_coefficients": [(1, 2)]}, "three numbers"),
        ({"ns_coefficients": "polar_express", "ns_steps": 6}, "has 5 steps"),
        ({"normuon_beta": 1}, "normuon_beta"),
        ({"adamw_lr": -1}, "adamw_lr"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Muon([nn.Parameter(torch.ones(2, 2))], **options)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_interleaved_parts_are_orthogonalised_apart(device, is_transposed):
    gradient, expected = torch.randn(2, 12, 9).double(), torch.zeros(2, 12, 9).double()
    for expert in range(2):
        for rows in ([0, 1, 4, 5, 8, 9], [2, 6, 10], [3, 7, 11]):
            expected[expert, rows] = polynomial(gradient[expert, rows])
    group = {"stacked": True, "split": (2, 1, 1), "interleaved": True}
    if is_transposed:
        group, gradient, expected = (
            group | {"transposed": True, "split_dim": 1},
            gradient.mT,
            expected.mT,
        )
    torch.testing.assert_close(update_of(gradient.contiguous().to(device), group), expected)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_normuon(device, is_transposed):
    turned = (lambda x: x.mT.contiguous()) if is_transposed else (lambda x: x)
    weight = nn.Parameter(turned(torch.zeros(2, 8, 5, dtype=torch.float64, device=device)))
    group = {
        "stacked": True,
        "split": 2,
        "split_dim": int(is_transposed),
        "transposed": is_transposed,
    }

    def made():
        return Muon([{"params": [weight], **group}], 1, 0, 0, normuon_beta=0.9, skip_nonfinite=True)

    optimizer, expected, average = made(), torch.zeros(4, 4, 5).double(), 0
    for _ in range(3):
        gradient = torch.randn(2, 8, 5).double()
        for each in (gradient, gradient * torch.inf):
            weight.grad = turned(each).to(device)
            optimizer.step()
        state, optimizer = copy.deepcopy(optimizer.state_dict()), made()
        optimizer.load_state_dict(state)
        x = torch.stack([polynomial(part) for part in gradient.view(4, 4, 5)])
        average = 0.9 * average + 0.1 * x.square().mean(2, keepdim=True)
        scaled = x / average.sqrt()
        expected -= (
            scaled * x.norm(dim=(1, 2), keepdim=True) / scaled.norm(dim=(1, 2), keepdim=True)
        )
    torch.testing.assert_close(weight.detach().cpu(), turned(expected.view(2, 8, 5)))


def test_normuons_state_stays_float32_beside_bfloat16_weights():
    weight = nn.Parameter(torch.zeros(4, 6, dtype=torch.bfloat16))
    weight.grad, optimizer = torch.randn_like(weight), Muon([weight], normuon_beta=0.9)
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)
