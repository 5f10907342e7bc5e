"""A BatchNorm and its activation as one autograd node, which saves only its input."""

from typing import Any

import torch
from torch import Tensor

from torchfast.fold.training import activations
from torchfast.fold.training.deferred import Deferred, require_unmodified
from torchfast.fold.training.internals import apply_function
from torchfast.fold.training.saving import Recomputing
from torchfast.ops.batch_norm import (
    IDENTITY,
    Activation,
    BatchNormAct,
    Normalisation,
    arithmetic_dtype,
)
from torchfast.ops.internals import version_of

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def normalise(
    x: Tensor, norm: Normalisation, activation: Activation, hooks: Recomputing | None
) -> Tensor:
    """Runs a BatchNorm on `x`, fused with the `activation` that is expected to follow it.

    Unless that is the identity, the result is a lazy tensor, and applying the activation to it
    returns the values already computed. With `hooks`, backward recomputes those values from `x`
    instead of saving them.
    """
    layout = _CHANNELS_LAST.get(x.ndim)
    if not (x.is_contiguous() or (layout and x.is_contiguous(memory_format=layout))):
        x = x.contiguous(
            memory_format=layout if layout and x.stride(1) == 1 else torch.contiguous_format
        )
    source = _Normalised(x, BatchNormAct(norm, x.device), activation)
    activated, *deferred = apply_function(_NormAndActivation, x, norm.weight, norm.bias, source)
    if hooks and activated.requires_grad:
        hooks.recompute_on_backward(activated, source.op.apply, x, activation)
    source.activated = activated
    return deferred[0] if deferred else activated


class _Normalised:
    """Backs the lazy output of a BatchNorm whose fused kernel has already applied the activation.

    `fuse` returns the activated values when the model calls that activation. For any other use,
    `compute` computes the values before the activation.
    """

    def __init__(self, x: Tensor, op: BatchNormAct, activation: Activation) -> None:
        self.x, self.op, self.activation, self._version = x, op, activation, version_of(x)
        self.activated: Tensor | None = None
        self.was_in_place = [False]  # a list, so that the autograd node sees later changes

    def compute(self) -> Tensor:
        require_unmodified(self.x, self._version)
        self.activated = None
        return self.op.apply(self.x, IDENTITY)

    def fuse(self, deferred: Deferred, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        found, is_in_place = activations.of_function(function, args, kwargs)
        if found != self.activation or self.activated is None:
            return None
        activated, self.activated = self.activated, None
        if is_in_place:
            deferred.ordinary = deferred.computed = activated
            deferred.history, self.was_in_place[0] = activated.grad_fn, True
        return activated


class _NormAndActivation(torch.autograd.Function):
    """An autograd Function for a BatchNorm and its activation, which saves only `x` and gamma.

    Returns the activated values and, unless the activation is the identity, a lazy tensor of the
    values before it.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Any, beta: Any, source: _Normalised
    ) -> tuple[Tensor, ...]:
        activated = source.op.forward(x, source.activation)
        ctx.save_for_backward(x, gamma)
        ctx.set_materialize_grads(False)
        ctx.kept = source.op, source.activation, source.was_in_place
        if source.activation == IDENTITY:
            return (activated,)
        return activated, Deferred.of(source, x.shape, x.dtype, x.device)

    @staticmethod
    def backward(ctx: Any, after: Tensor | None, before: Tensor | None = None) -> tuple[Any, ...]:
        (x, gamma), (op, activation, was_in_place) = ctx.saved_tensors, ctx.kept
        needs = ctx.needs_input_grad[:3]

        def gradients(gradient: Tensor | None, applied: Activation) -> list[Any]:
            if gradient is None:
                return [None] * 3
            if not torch.is_grad_enabled():
                return op.backward(_with_layout_of(x, gradient), x, applied, needs)
            norm = op.norm._replace(weight=gamma)
            found = _differentiable_backward(gradient, x, norm, op.coefficients, applied)
            return [each if need else None for each, need in zip(found, needs, strict=True)]

        found = gradients(after, activation)
        if before is not None:  # a second reader has taken the values before the activation
            more = gradients(before, activation if was_in_place[0] else IDENTITY)
            found = [b if a is None else a + b for a, b in zip(found, more, strict=True)]
        return *found, None


def _with_layout_of(x: Tensor, gradient: Tensor) -> Tensor:
    if gradient.stride() == x.stride():
        return gradient
    layout = torch.contiguous_format if x.is_contiguous() else _CHANNELS_LAST[x.ndim]
    return gradient.contiguous(memory_format=layout)


def _differentiable_backward(
    gradient: Tensor, x: Tensor, norm: Normalisation, coefficients: Tensor, activation: Activation
) -> list[Any]:
    """Returns the gradients of x, gamma and beta for a BatchNorm and its activation.

    It uses the formulas of csrc/math/batch_norm.h in torch operators, so that double backward
    works. The first two rows of `coefficients` are the mean and the inverse standard deviation.
    """
    axes, dtype = [0, *range(2, x.ndim)], arithmetic_dtype(x.dtype)
    per_channel = (-1, *[1] * (x.ndim - 2))
    mean, invstd = (row.view(per_channel) for row in coefficients[:2])
    if norm.training:
        var, mean = torch.var_mean(x.to(dtype), axes, correction=0, keepdim=True)
        invstd = (var + norm.eps).rsqrt()
    gamma, beta = (
        default if tensor is None else tensor.view(per_channel)
        for tensor, default in ((norm.weight, 1), (norm.bias, 0))
    )
    standardised = (x - mean) * invstd
    u = standardised * gamma + beta
    [g] = torch.autograd.grad(activation(u), u, gradient.to(dtype), create_graph=True)
    inner = g
    if norm.training:
        inner = g - g.mean(axes, True) - standardised * (g * standardised).mean(axes, True)
    return [inner * (gamma * invstd), (g * standardised).sum(axes), g.sum(axes)]
