"""Steps of 16-bit weights, with gradients of their own dtype or of float32."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from optimizers import CONFIGURATIONS, NARROW, everything_in, parameters, widened
from support import FLOATS, same_bits
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import torchfast
from torchfast.optim import SGD, AdamW, Lion, Muon

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.mark.parametrize("name", CONFIGURATIONS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_step_equals_the_reference_implementation(device, name, dtype):
    def run(place):
        torch.manual_seed(0)
        model = nn.ParameterList(parameters("cpu", dtype)).to(place)
        kind, options = CONFIGURATIONS[name]
        optimizer = getattr(torchfast.optim, kind)(model, **options, max_grad_norm=40)
        ema = torchfast.ModelEMA(model, 0.9, tau=0).attach(optimizer)
        for step in range(6):
            for i, weight in enumerate(model):
                gradient = torch.randn(weight.shape) / (1 + step % 3 * 7)
                weight.grad = gradient.to(weight) if (step + i) % 5 else None
            optimizer.step()
        return torch.cat([widened(tensor).flatten() for tensor in everything_in(optimizer, ema)])

    found = run(device)
    with torchfast.use_backend("torch"):
        expected = run("cpu")
    tolerance = 1e-13 if dtype == torch.float64 else 1e-6
    is_close = found.isclose(expected, rtol=tolerance, atol=tolerance)
    # The last bit of a float32 result can tip a stochastic rounding.
    assert is_close.double().mean() >= (0.995 if dtype.itemsize == 2 else 1)
    torch.testing.assert_close(found, expected, rtol=4 * torch.finfo(dtype).eps, atol=1e-3)


@each_dtype
@pytest.mark.parametrize("kind", [AdamW, SGD, Lion])
def test_steps_below_the_precision_add_up(device, dtype, kind):
    weight = nn.Parameter(torch.ones(4096, dtype=dtype, device=device))
    weight.grad = torch.ones_like(weight)
    optimizer = kind([weight], lr=1e-4, weight_decay=0)
    for _ in range(200):
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(0.98, abs=1e-3)


def test_the_largest_float16_stays_finite(device):
    weight = nn.Parameter(torch.tensor([65504.0, -65504.0] * 500, device=device).half())
    weight.grad = -weight.detach().sign()
    for lr, expected in ((15, 65504), (40, torch.inf)):
        SGD([weight], lr).step()
        assert set(weight.abs().tolist()) == {expected}


def test_steps_add_up_in_subnormal_float16_weights(device):
    weight = nn.Parameter(torch.zeros(4096, dtype=torch.float16, device=device))
    weight.grad = -torch.ones_like(weight)
    optimizer = SGD([weight], lr=1e-8)
    for _ in range(100):
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(1e-6, rel=0.02)


@each_dtype
@pytest.mark.parametrize("moments", ["float32", *NARROW])
@pytest.mark.parametrize("kind", [AdamW, SGD, Muon])
def test_float32_gradients_take_the_kernels(device, dtype, moments, kind):
    """Gradients that are exact in both dtypes must give the same steps."""

    def run(gradient_dtypes):
        torch.manual_seed(0)
        model = nn.ParameterList(parameters(device, dtype, [(33, 5), (70, 61)]))
        optimizer = kind(model, 0.01, max_grad_norm=1e3, moments=moments)
        ema = torchfast.ModelEMA(model, 0.5, tau=0).attach(optimizer)
        for gradient_dtype in gradient_dtypes:
            for weight in model:
                weight.grad = None
                weight.grad_dtype = gradient_dtype
                weight.grad = torch.randn_like(weight).to(gradient_dtype)
            optimizer.step()
            if kind is not Muon and torchfast.backend(device) == "native":
                assert not optimizer._stepper.cache.kernels.rest
        return everything_in(optimizer, ema)

    assert all(map(same_bits, run([torch.float32, dtype, torch.float32]), run([dtype] * 3)))


def test_a_float32_gradient_keeps_its_precision(device):
    weight = nn.Parameter(torch.ones(100, dtype=torch.bfloat16, device=device))
    weight.grad_dtype = torch.float32
    weight.grad = gradient = torch.randn(100, device=device)
    (optimizer := AdamW([weight], max_grad_norm=1e3)).step()
    torch.testing.assert_close(optimizer.state[weight]["exp_avg"], 0.1 * gradient)
    torch.testing.assert_close(optimizer.grad_norm, gradient.norm())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("is_flat", [False, True])
def test_a_distributed_checkpoint_of_float16_weights_needs_no_step_count(tmp_path, is_flat):
    """torch's SGD has no count either, like ours in version 0.2."""

    def trained(package):
        model = nn.Linear(3, 3, dtype=torch.float16)
        optimizer = package.SGD(model.parameters(), 0.1, 0.9)
        model(torch.randn(3, dtype=torch.float16)).sum().backward()
        optimizer.step()
        return model, optimizer

    options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
    old, new = trained(torch.optim), trained(torchfast.optim)
    dcp.save(dict(enumerate(get_state_dict(*old, options=options))), checkpoint_id=tmp_path)
    dcp.load(
        state := dict(enumerate(get_state_dict(*new, options=options))), checkpoint_id=tmp_path
    )
    set_state_dict(*new, model_state_dict=state[0], optim_state_dict=state[1], options=options)
    found, expected = (run[1].state[run[0].weight]["momentum_buffer"] for run in (new, old))
    assert torch.equal(found, expected.float())
