"""Defers a conv until its BatchNorm is called, to run both as one conv with scaled weights."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfast.fold.training import covariance
from torchfast.fold.training.deferred import Deferred, require_unmodified
from torchfast.fold.training.internals import apply_function, is_any_autocast_on
from torchfast.fold.training.saving import Recomputing
from torchfast.ops.batch_norm import IDENTITY, BatchNormAct, Normalisation, arithmetic_dtype
from torchfast.ops.internals import version_of

_WORTH_RECOMPUTING = 1 << 16  # elements of a scaled weight


class Geometry(NamedTuple):
    """The arguments of `torch.convolution` after its tensors."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    def output_shape(self, x: torch.Size, weight: torch.Size) -> tuple[int, ...]:
        axes = zip(x[2:], weight[2:], *self[:3], strict=True)
        return x[0], weight[0], *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)


def geometry_of(
    x: Tensor, weight: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Geometry | None:
    """Expands the settings of an `F.conv1d/2d/3d` call into the arguments of `torch.convolution`.

    Returns None if the call cannot be fused, as with string padding or an unbatched input.
    """
    axes = weight.ndim - 2
    sizes = [(n,) * axes if isinstance(n, int) else tuple(n) for n in (stride, padding, dilation)]
    if isinstance(padding, str) or x.ndim != weight.ndim or set(map(len, sizes)) != {axes}:
        return None
    return Geometry(sizes[0], sizes[1], sizes[2], False, (0,) * axes, groups)


def why_not_folded(
    output: Any, weight: Any, geometry: Geometry, uses_batch_statistics: bool
) -> str:
    """Returns why folding a BatchNorm into a conv in training does not pay, or "" if it does.

    `output` and `weight` are the shapes of the conv's output and weight.
    """
    if not uses_batch_statistics:
        is_small = math.prod(output) < math.prod(weight)
        return "no fold: the conv's output is smaller than its weight" if is_small else ""
    is_pointwise = {*weight[2:], *geometry.stride, geometry.groups} == {1} and not any(
        geometry.padding
    )
    if not is_pointwise or weight[0] < 2 * weight[1]:
        return "no fold: batch statistics need a 1x1 conv that at least doubles the channels"
    has_few_samples = math.prod(output) < 8 * math.prod(weight)
    return "no fold: fewer than 8 positions for each input channel" if has_few_samples else ""


def dtype_of_conv(x: Tensor) -> torch.dtype:
    if not (is_any_autocast_on() or x.is_mps) or x.is_meta or x.dtype is torch.float64:
        return x.dtype
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


class Conv:
    """A convolution call that is postponed, so that the BatchNorm after it can be folded into it.

    It holds the arguments, and computes the plain output only if something else needs the values.
    """

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        self.x, self.weight, self.bias, self.geometry = x, weight, bias, geometry
        self.shape, self.dtype = geometry.output_shape(x.shape, weight.shape), dtype_of_conv(x)
        self._versions = version_of(x), version_of(weight)

    def deferred(self) -> Deferred:
        return apply_function(_DeferredConv, self.x, self.weight, self.bias, self)

    def compute(self) -> Tensor:
        with covariance.without_autocast(self.x):
            bias = None if self.bias is None else self.bias.to(self.dtype)
            return self._run(self.x, self.weight.to(self.dtype), bias)

    def fuse(self, deferred: Deferred, function: Any, args: Any, kwargs: Any) -> None:
        """Returns None, so that `function` runs unfused on the postponed conv's output.

        Only a BatchNorm is fused with the conv, and its call does that through `with_batch_norm`.
        """

    def with_batch_norm(self, norm: Normalisation, hooks: Recomputing | None) -> Tensor:
        if norm.training:
            self.require_unmodified()
            return covariance.conv_and_norm(self.x.to(self.dtype), self.weight, self.bias, norm)
        tensors = self.weight, self.bias, norm.weight, norm.bias
        factors: list[Tensor] = []
        weight, bias = apply_function(_Folded, *tensors, norm, self.dtype, factors)
        if hooks and weight.numel() >= _WORTH_RECOMPUTING:
            hooks.recompute_on_backward(weight, _scaled, self.weight, *factors, self.dtype)
        return self._run(self.x, weight, bias)

    def require_unmodified(self) -> None:
        require_unmodified(self.x, self._versions[0])
        require_unmodified(self.weight, self._versions[1])

    def _run(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.require_unmodified()
        return torch.convolution(
            x if x.dtype is self.dtype else x.to(self.dtype), weight, bias, *self.geometry
        )


class ScaledConv:
    """The postponed product `conv(x) * scale` in a FrozenBatchNorm's `conv(x) * scale + shift`.

    When the shift is added, the per-channel scale and shift are both folded into the conv.
    """

    def __init__(self, output: Deferred, scale: Tensor) -> None:
        self.output, self.scale = output, scale

    def deferred(self) -> Deferred:
        return apply_function(_DeferredProduct, self.output, self)

    def compute(self) -> Tensor:
        return (values := self.output.compute()) * self.scale.to(values.dtype)

    def fuse(self, deferred: Deferred, function: Any, args: Any, kwargs: Any) -> None:
        """Returns None, so that `function` runs unfused on the postponed `conv(x) * scale`.

        Only the addition of a FrozenBatchNorm's shift is fused, and that module's call does it.
        """


class _DeferredProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Deferred, product: ScaledConv) -> Deferred:
        ctx.scale, conv = product.scale, output.source
        return Deferred.of(product, conv.shape, conv.dtype, conv.x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.scale, None


def _scaled(weight: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    if factors.dtype is dtype:
        return weight * factors
    return torch.mul(weight, factors, out=torch.empty_like(weight, dtype=dtype))


class _Folded(torch.autograd.Function):
    """An autograd Function that folds an eval-mode BatchNorm into a conv's weight and bias.

    It appends the per-channel scale to the list `factors`, so that the caller can recompute the
    folded weight in backward.
    """

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        bias: Any,
        gamma: Any,
        beta: Any,
        norm: Normalisation,
        dtype: torch.dtype,
        factors: list[Tensor],
    ) -> tuple[Tensor, Tensor]:
        # The new bias is the BatchNorm applied to the old bias.
        old = weight.new_zeros(1, weight.shape[0], dtype=arithmetic_dtype(dtype))
        shift = (op := BatchNormAct(norm, weight.device)).forward(
            old if bias is None else old.add_(bias), IDENTITY
        )
        ctx.coefficients, ctx.per_channel = op.coefficients, (-1, *[1] * (weight.ndim - 1))
        ctx.save_for_backward(weight, bias, gamma)
        factors.append(op.coefficients[2].view(ctx.per_channel))
        shift = shift.squeeze_(0) if shift.dtype is dtype else shift[0].to(dtype)
        return _scaled(weight, factors[0], dtype), shift

    @staticmethod
    def backward(ctx: Any, of_weight: Tensor, of_bias: Tensor) -> tuple[Any, ...]:
        (weight, bias, gamma), needs = ctx.saved_tensors, ctx.needs_input_grad
        mean, invstd, scale, _ = ctx.coefficients.unbind()
        if gamma is not None and torch.is_grad_enabled():
            scale = gamma * invstd
        of_gamma = None
        if needs[2]:
            exact = of_weight if of_weight.dtype is scale.dtype else of_weight.to(scale.dtype)
            products = (exact * weight).sum(list(range(1, weight.ndim)))
            of_gamma = (
                products.addcmul(of_bias, mean if bias is None else mean - bias, value=-1) * invstd
            )
        found = (
            of_weight * scale.view(ctx.per_channel) if needs[0] else None,
            of_bias * scale if needs[1] else None,
        )
        return *found, of_gamma, of_bias if needs[3] else None, None, None, None


class _DeferredConv(torch.autograd.Function):
    """An autograd Function that returns a conv's output as a lazy tensor, without computing it.

    Its backward runs only if an operation that was not fused with the conv reads that output.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, conv: Conv) -> Deferred:
        ctx.conv = conv  # usually this node is freed at once, so saving would only take time
        return Deferred.of(conv, conv.shape, conv.dtype, x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        (conv := ctx.conv).require_unmodified()
        x, weight = conv.x.to(gradient.dtype), conv.weight.to(gradient.dtype)
        needs = ctx.needs_input_grad[:3]
        found = torch.ops.aten.convolution_backward(
            gradient, x, weight, [len(weight)], *conv.geometry, needs
        )
        return *(each if need else None for each, need in zip(found, needs, strict=True)), None
