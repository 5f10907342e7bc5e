"""Limits that are tensors, skipping by the norm, each parameter's norm, and cautious decay."""

import copy
import math

import emulation
import pytest
import torch
from optimizers import Pair, everything_in, parameters, widened
from support import same_bits
from torch import nn

import torchfast
from torchfast.optim import SGD, AdamW, Lion, Muon

each_kind = pytest.mark.parametrize("kind", [AdamW, SGD, Lion, Muon])


def with_norm(weights, norm):
    for weight in weights:
        weight.grad = weight.grad if weight.grad is not None else torch.empty_like(weight)
        weight.grad.fill_(norm / sum(each.numel() for each in weights) ** 0.5)


@pytest.mark.parametrize("name", ["AdamW", "AdamW, amsgrad"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_tensor_as_the_limit_is_read_in_each_step_without_a_wait(device, name, dtype):
    limit = torch.tensor([1.0], dtype=dtype, device=device)
    pair = Pair(name, parameters(device), limit)
    pair.max_grad_norm = 1
    pair.step()
    for pair.max_grad_norm in (30, math.inf, 0.5):
        limit.fill_(pair.max_grad_norm)
        pair.draw(), pair.step_reference()
        with emulation.no_waits(device):
            pair.optimizer.step()
            assert pair.optimizer.max_grad_norm is limit
    pair.check()
    pair.optimizer.load_state_dict(pair.optimizer.state_dict())
    pair.optimizer.add_param_group({"params": parameters(device)})
    assert pair.optimizer.max_grad_norm is limit == copy.deepcopy(pair.optimizer).max_grad_norm


@each_kind
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_step_whose_norm_is_too_large_is_skipped(device, kind, as_tensor):
    model = nn.ParameterList(parameters(device, shapes=[(3, 4), (50, 90)]))
    optimizer = kind(model, skip_grad_norm=torch.tensor(2.0, device=device) if as_tensor else 2)
    ema = torchfast.ModelEMA(model).attach(optimizer)
    assert not optimizer.skipped
    with_norm(model, 1), optimizer.step()
    for norm, is_skipped in ((2.1, True), (1.9, False), (math.nan, True), (math.inf, True)):
        before = everything_in(optimizer, ema)
        with_norm(model, norm)
        with emulation.no_waits(device):
            optimizer.step()
            skipped = optimizer.skipped
        assert skipped == is_skipped == all(map(same_bits, everything_in(optimizer, ema), before))
    optimizer.skip_grad_norm = None
    with_norm(model, 3), optimizer.step()
    assert not optimizer.skipped and ema.updates == 3


def test_a_limit_adapts_between_the_replays_of_a_graph(device):
    limit, weights = torch.tensor(5.0, device=device), parameters(device)
    optimizer, (graph, capture) = AdamW(weights, skip_grad_norm=limit), emulation.graph_on(device)
    with_norm(weights, 3), optimizer.step()
    with capture:
        optimizer.step()
    for value in (4, 2, 4):
        limit.fill_(value), graph.replay()
        assert optimizer.skipped == (value < 3)


@each_kind
def test_each_parameters_norm_is_unscaled_and_comes_without_a_wait(device, kind):
    weights = parameters(device, shapes=[(3, 4), (0, 2), (2, 2), (300, 1000), (5, 6)])
    weights += parameters(device, torch.bfloat16, [(70, 70)])
    optimizer, scaler = kind(weights, fused=True), torch.amp.GradScaler(device.type, 64)
    assert optimizer.grad_norms() is None
    optimizer.max_grad_norm = scaler.scale(torch.ones((), device=device)).item()
    for _ in range(2):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        weights[2].grad, weights[4].grad = None, torch.randn(6, 5, device=device).T
        scaler.step(optimizer), scaler.update()
    expected = [0 if w.grad is None else widened(w.grad).norm().item() / 64 for w in weights]
    optimizer.zero_grad()
    with emulation.no_waits(device):
        norms = optimizer.grad_norms()
    assert norms.tolist() == pytest.approx(expected, rel=1e-5)
    assert norms.norm().item() == pytest.approx(optimizer.grad_norm.item(), rel=1e-6)


@pytest.mark.parametrize("kind", [AdamW, Lion, Muon])
def test_cautious_decay_spares_the_weights_that_the_update_moves_away_from_zero(device, kind):
    [weight] = parameters(device, torch.float64, [(20, 30)])
    optimizer = kind([weight], 0.1, weight_decay=0.5, cautious_weight_decay=True)
    without_decay = kind([probe := nn.Parameter(torch.zeros_like(weight))], 1, weight_decay=0)
    for _ in range(3):
        weight.grad = probe.grad = torch.randn_like(weight)
        old = widened(weight)
        probe.data.zero_(), without_decay.step(), optimizer.step()
        update = -widened(probe)
        torch.testing.assert_close(
            widened(weight), old - 0.1 * (update + 0.5 * old * (update * old >= 0))
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip_grad_norm": 0}, "would skip every step"),
        ({"skip_grad_norm": -1}, "skip_grad_norm must be between"),
        ({"max_grad_norm": torch.ones(2)}, "must be one floating-point number"),
        ({"cautious_weight_decay": True, "differentiable": True}, "differentiable=False"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        AdamW(parameters("cpu"), **options)
