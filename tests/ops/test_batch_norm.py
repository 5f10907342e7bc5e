"""The BatchNorm-and-activation op, against torch's autograd in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import same_bits
from torch.nn import functional as F

import torchfast
from torchfast.ops import backends
from torchfast.ops import batch_norm as op
from torchfast.ops.loader import load_cpu

ACTIVATIONS = {
    op.IDENTITY: lambda u: u,
    op.RELU: F.relu,
    op.RELU6: F.relu6,
    op.RELU._replace(negative_slope=0.1): lambda u: F.leaky_relu(u, 0.1),
    op.SILU: F.silu,
    op.HARDSWISH: F.hardswish,
    op.GELU: F.gelu,
    op.TANH_GELU: lambda u: F.gelu(u, approximate="tanh"),
}
DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.float16


def problem(shape, dtype, device, channels_last=False, mean=0.0):
    x, gradient = (torch.randn(shape, dtype=torch.float64) for _ in range(2))
    x = x * 2 + mean
    if channels_last:
        x, gradient = (each.movedim(1, -1).contiguous().movedim(-1, 1) for each in (x, gradient))
    vectors = torch.rand(4, shape[1], dtype=torch.float64) * 3 + 0.5
    vectors[2, 0] = 0  # a gamma of zero
    return (
        x.to(device, dtype),
        gradient.to(device, dtype),
        vectors.to(device, op.arithmetic_dtype(dtype)),
    )


def ours(x, gradient, vectors, activation, training):
    vectors = vectors.clone()
    call = op.BatchNormAct(op.Normalisation(*vectors, training, 0.3, 1e-5), x.device)
    out = call.forward(x, activation)
    torch.testing.assert_close(
        call.apply(x, activation), out, atol=1e-4 * float(x.abs().max()), rtol=1e-2
    )
    return [out, *call.backward(gradient, x, activation, [True] * 3), *vectors[:2]]


def torchs(x, gradient, vectors, activation, training):
    mean, var, *affine = (each.clone() for each in vectors)
    inputs = [each.requires_grad_() for each in (x.clone(), *affine)]
    out = ACTIVATIONS[activation](F.batch_norm(inputs[0], mean, var, *affine, training, 0.3))
    return [out.detach(), *torch.autograd.grad(out, inputs, gradient), mean, var]


def check(x, gradient, vectors, activation, training):
    """No further from float64 than twice torch's own error, or than a few roundings."""
    exact = torchs(x.double(), gradient.double(), vectors.double(), activation, training)
    plain, found = (each(x, gradient, vectors, activation, training) for each in (torchs, ours))
    assert found[0].stride() == x.stride() or found[0].is_contiguous()
    floor = 1e-12 if x.dtype == torch.float64 else 4 * torch.finfo(torch.float32).eps
    for ours_, theirs, right in zip(found, plain, exact, strict=True):
        rounding = (right.to(ours_.dtype) - right).norm() + floor * (
            right.norm() + gradient.double().norm()
        )
        assert (ours_ - right).norm() <= 2 * (theirs - right).norm() + rounding


@given(
    shape=st.tuples(st.integers(2, 5), st.sampled_from([1, 3, 8, 24, 130])).flatmap(
        lambda head: st.lists(st.sampled_from([1, 3, 8]), max_size=3).map(
            lambda rest: (head[0] * 4, head[1], *rest)
        )
    ),
    channels_last=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    activation=st.sampled_from(list(ACTIVATIONS)),
    training=st.booleans(),
)
def test_any_shape_layout_dtype_and_activation(
    device, shape, channels_last, dtype, activation, training
):
    torch.manual_seed(0)
    check(*problem(shape, dtype, device, channels_last), activation, training)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_mean_far_above_the_deviation_a_dead_channel_and_an_outlier(device, channels_last):
    x, gradient, vectors = problem((8, 8, 40, 40), torch.float32, device, channels_last, mean=1e4)
    x[:, 1], x[0, 2, 0, 0] = 7, 0
    check(x, gradient, vectors, op.SILU, True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(device, activation):
    values = torch.cat(
        [torch.linspace(-12, 12, 4801), torch.logspace(-30, 10, 81), -torch.logspace(-30, 10, 81)]
    )
    x, call = values.view(-1, 1).to(device), op.BatchNormAct(op.Normalisation(), device)
    # The reference calls torch's activations, whose float32 error depends on the processor.
    exact = x.to(torch.float64 if backends.kernels(device) else x.dtype, copy=True).requires_grad_()
    (expected := ACTIVATIONS[activation](exact)).sum().backward()
    torch.testing.assert_close(
        call.forward(x, activation).to(exact), expected, atol=5e-7, rtol=1e-6
    )
    slope = call.backward(torch.ones_like(x), x, activation, [True, False, False])[0]
    torch.testing.assert_close(slope.to(exact), exact.grad, atol=2e-6, rtol=0)
    assert call.forward(x * torch.nan, activation).isnan().all()


@pytest.mark.parametrize("channels_last", [False, True])
@torchfast.use_backend("native")
def test_the_bits_depend_on_neither_the_threads_nor_the_instruction_set(channels_last):
    arguments = *problem((16, 24, 31, 31), torch.float32, "cpu", channels_last), op.SILU, True
    module, threads, results = load_cpu().module, torch.get_num_threads(), []
    best = module.isa()
    try:
        for count, isa in enumerate(module.available_isas(), 1):
            torch.set_num_threads(count), module.set_isa(isa)
            results.append(ours(*arguments))
    finally:
        torch.set_num_threads(threads), module.set_isa(best)
    assert all(all(map(same_bits, each, results[0])) for each in results)
