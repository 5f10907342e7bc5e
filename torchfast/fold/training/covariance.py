"""Folds a BatchNorm with batch statistics into the 1x1 conv before it.

If the input's channels have the mean m and the covariance C, the output channel with the weights w
has the mean w . m and the variance w C w. So the statistics are known before the conv has run.

The backward pass adds small terms to large ones. A 16-bit sum would lose the small terms, which
biases the result. So the conv gets x - m, and the input's gradient is summed in float32.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import grad

from torchfast.fold.training.internals import apply_function
from torchfast.ops.batch_norm import Normalisation, arithmetic_dtype

# By the number of the input's axes.
_CONVS: dict[int, Any] = {3: torch.conv1d, 4: torch.conv2d, 5: torch.conv3d}
_WEIGHT_GRADIENTS = {3: grad.conv1d_weight, 4: grad.conv2d_weight, 5: grad.conv3d_weight}


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    is_on = not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
    return torch.autocast(tensor.device.type, enabled=False) if is_on else nullcontext()


def conv_and_norm(x: Tensor, weight: Tensor, bias: Tensor | None, norm: Normalisation) -> Tensor:
    """Returns `batch_norm(conv(x))` in x's dtype, and updates the running statistics."""
    with without_autocast(x):
        return apply_function(_ConvAndNorm, x, weight, bias, norm.weight, norm.bias, norm)


class _Fold(NamedTuple):
    mean: Tensor  # of the input
    products: Tensor  # w C for each output channel
    var: Tensor
    invstd: Tensor
    scale: Tensor


def _forward(x: Tensor, weight: Tensor, gamma: Any, beta: Any, eps: float) -> tuple[Tensor, _Fold]:
    mean = _channel_means(x)
    samples = (centred := _centred(x, mean)).movedim(1, -1).flatten(0, -2)
    rows = weight.flatten(1).to(mean.dtype)
    products = rows @ _product(samples.T, samples) / len(samples)
    var = (products * rows).sum(1).clamp(min=0)
    invstd = (var + eps).rsqrt()
    scale = invstd if gamma is None else invstd * gamma
    scaled = (weight * scale.view(-1, *[1] * (weight.ndim - 1))).to(x.dtype)
    out = _CONVS[x.ndim](centred, scaled, None if beta is None else beta.to(x.dtype))
    return out, _Fold(mean, products, var, invstd, scale)


class _ConvAndNorm(torch.autograd.Function):
    """An autograd Function that runs a 1x1 conv and a training-mode BatchNorm as one conv.

    The batch statistics come from the input's mean and covariance, so the only large tensor saved
    for backward is the input.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, gamma: Any, beta: Any, norm: Normalisation
    ) -> Tensor:
        out, ctx.fold = _forward(x, weight, gamma, beta, norm.eps)
        ctx.save_for_backward(x, weight, gamma)
        ctx.eps, count = norm.eps, x.numel() // x.shape[1]
        if norm.running_mean is not None and norm.running_var is not None:
            mean = weight.flatten(1).to(ctx.fold.mean.dtype) @ ctx.fold.mean.flatten()
            statistics = mean if bias is None else mean + bias, ctx.fold.var * (count / (count - 1))
            for running, new in zip((norm.running_mean, norm.running_var), statistics, strict=True):
                # As with torch's BatchNorm, `.data` leaves the version counters alone.
                running.data.copy_(running.to(new.dtype).lerp(new, norm.momentum))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        (x, weight, gamma), needs = ctx.saved_tensors, ctx.needs_input_grad
        with without_autocast(x):
            of_beta = gradient.sum([0, *range(2, x.ndim)], dtype=ctx.fold.mean.dtype)
            if torch.is_grad_enabled():
                # Through views, a weight that x also depends on gets only this use's gradient.
                gamma = weight.new_ones(len(weight)) if gamma is None else gamma
                inputs = [each.view_as(each).requires_grad_() for each in (x, weight, gamma)]
                out = _forward(inputs[0], inputs[1], inputs[2], None, ctx.eps)[0]
                found: Any = torch.autograd.grad(out, inputs, gradient, create_graph=True)
            else:
                found = _backward(gradient, of_beta, x, weight, ctx.fold, needs[0])
        of_bias = torch.zeros_like(of_beta) if needs[2] else None  # BatchNorm cancels the bias
        every = *found[:2], of_bias, found[2], of_beta, None
        return tuple(each if need else None for each, need in zip(every, needs, strict=True))


def _backward(
    gradient: Tensor, of_beta: Tensor, x: Tensor, weight: Tensor, fold: _Fold, needs_x: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Returns the gradients of `x`, `weight` and gamma for a fused 1x1 conv and BatchNorm.

    `gradient` is that of the output, `of_beta` that of the BatchNorm's bias, and `fold` holds the
    forward pass's statistics. The gradient of `x` is None unless `needs_x`.
    """
    centred, rows = _centred(x, fold.mean), weight.flatten(1).to(fold.mean.dtype)
    of_scaled = _WEIGHT_GRADIENTS[x.ndim](centred, weight.shape, gradient).reshape(rows.shape)
    left_over = _channel_means(centred).view(1, -1)  # the mean that remains after rounding
    of_scaled = of_scaled - of_beta.unsqueeze(1) * left_over
    of_gamma = (of_scaled * rows).sum(1) * fold.invstd
    of_var = (of_gamma * fold.scale * fold.invstd).unsqueeze(1)  # times -2
    scale = fold.scale.unsqueeze(1)
    of_weight = (of_scaled * scale - of_var * fold.products).view(weight.shape)
    if not needs_x:
        return None, of_weight, of_gamma
    through_variance = (rows * of_var).t() @ rows / -(x.numel() // x.shape[1])
    of_x = _mix_channels(gradient, (rows * scale).t()).add_(
        _mix_channels(centred, through_variance)
    )
    return of_x.sub_(_channel_means(of_x)).to(x.dtype), of_weight, of_gamma


def _channel_means(x: Tensor) -> Tensor:
    return x.mean([0, *range(2, x.ndim)], keepdim=True, dtype=arithmetic_dtype(x.dtype))


def _centred(x: Tensor, mean: Tensor) -> Tensor:
    if torch.is_grad_enabled() or x.dtype is mean.dtype:
        return (x - mean).to(x.dtype)
    return torch.sub(x, mean, out=torch.empty_like(x))


def _mix_channels(x: Tensor, matrix: Tensor) -> Tensor:
    """A 1x1 conv of `x` by the matrix, whose result has the matrix's dtype."""
    if x.dtype is matrix.dtype:
        return _CONVS[x.ndim](x, matrix.reshape(*matrix.shape, *[1] * (x.ndim - 2)))
    matrix, (count, _, *sizes) = matrix.to(x.dtype), x.shape
    if x.stride(1) == 1:
        samples = x.movedim(1, -1).flatten(0, -2)
        return _product(samples, matrix.t()).view(count, *sizes, -1).movedim(-1, 1)
    return _product(matrix.expand(count, -1, -1), x.flatten(2)).view(count, -1, *sizes)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies matrices, with a result in float32 or float64.

    On a GPU the operands stay in 16 bits, since a float32 matmul would take longer than the conv.
    """
    dtype = arithmetic_dtype(a.dtype)
    if a.is_cuda and a.dtype is not dtype and not torch.is_grad_enabled():
        return (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype=dtype)
    return a.to(dtype) @ b.to(dtype)
