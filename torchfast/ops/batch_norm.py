"""A BatchNorm and its activation as one op, without autograd. See csrc/math/batch_norm.h.

The *coefficients* are a tensor of four rows: each channel's mean, its inverse standard deviation,
gamma times that, and beta. They are float32, or float64 if the input is.

Under a dispatch mode each pass is an operator of `torch.ops.torchfast`, so that the mode sees it.
"""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchfast.common._internals import dispatch_mode_count
from torchfast.ops import backends

_FORWARD, _APPLY, _BACKWARD = range(3)  # NormCall
_PIECEWISE, _SILU, _HARDSWISH, _GELU, _TANH_GELU = range(5)
_aten, _ops = torch.ops.aten, torch.ops.torchfast


class Activation(NamedTuple):
    """An activation function and its parameters. The default is the identity."""

    kind: int = _PIECEWISE
    negative_slope: float = 1.0
    limit: float = math.inf

    def __call__(self, u: Tensor) -> Tensor:
        if self in _SMOOTH:
            return _SMOOTH[self][0](u)
        if self.negative_slope == 0:
            return functional.hardtanh(u, 0, self.limit)
        return u if self == IDENTITY else functional.leaky_relu(u, self.negative_slope)

    def gradient(self, gradient: Tensor, u: Tensor) -> Tensor:
        """Returns the gradient of the input `u`, given the gradient of the output."""
        if self in _SMOOTH:
            return _SMOOTH[self][1](gradient, u)
        if self.negative_slope == 0:
            return _aten.hardtanh_backward(gradient, u, 0, self.limit)
        return _aten.leaky_relu_backward(gradient, u, self.negative_slope, False)


IDENTITY, RELU, RELU6 = Activation(), Activation(_PIECEWISE, 0.0), Activation(_PIECEWISE, 0.0, 6.0)
SILU, HARDSWISH, GELU, TANH_GELU = map(Activation, (_SILU, _HARDSWISH, _GELU, _TANH_GELU))
_SMOOTH: dict[Activation, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    SILU: (functional.silu, _aten.silu_backward),
    HARDSWISH: (functional.hardswish, _aten.hardswish_backward),
    GELU: (functional.gelu, _aten.gelu_backward),
    TANH_GELU: (
        lambda u: functional.gelu(u, approximate="tanh"),
        lambda gradient, u: _aten.gelu_backward(gradient, u, approximate="tanh"),
    ),
}


class Normalisation(NamedTuple):
    """The arguments of `F.batch_norm` after its input. The defaults leave the input unchanged."""

    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 0.0


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


class BatchNormAct:
    """One call of a fused BatchNorm and activation, without autograd.

    `forward` saves each channel's mean, inverse standard deviation, scale and bias as
    `coefficients`, which `apply` and `backward` reuse.
    """

    coefficients: Tensor

    def __init__(self, norm: Normalisation, device: torch.device) -> None:
        self.norm, self._kernels = norm, backends.kernels(device)

    def forward(self, x: Tensor, activation: Activation) -> Tensor:
        """Returns `activation(batch_norm(x))`, and in training updates the running statistics."""
        if dispatch_mode_count() or x.is_meta:
            out, self.coefficients = _ops.batch_norm_act(x, *self.norm, *activation)
        else:
            out, self.coefficients = _forward(self._kernels, x, self.norm, activation)
        return out

    def apply(self, x: Tensor, activation: Activation) -> Tensor:
        """Recomputes `activation(batch_norm(x))` with the statistics that `forward` has saved."""
        if dispatch_mode_count() or x.is_meta:
            return _ops.batch_norm_act_apply(x, self.coefficients, *activation)
        return _apply(self._kernels, x, self.coefficients, activation)

    def backward(
        self, gradient: Tensor, x: Tensor, activation: Activation, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """Returns the gradients of `x` and of the BatchNorm's weight and bias.

        `gradient` is that of the activation's output. `needs` has a flag for each of the three, and
        an unneeded one is None.
        """
        tensors, training = (gradient, x, self.coefficients), self.norm.training
        if not (dispatch_mode_count() or x.is_meta):
            return _backward(self._kernels, *tensors, activation, training, needs)
        found = iter(_ops.batch_norm_act_backward(*tensors, *activation, training, needs))
        return [next(found) if is_needed else None for is_needed in needs]


def _results(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), x.new_empty((4, x.shape[1]), dtype=arithmetic_dtype(x.dtype))


def _gradients(x: Tensor, coefficients: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    return [
        torch.empty_like(x) if needs[0] else None,
        coefficients.new_empty(x.shape[1]) if needs[1] else None,
        coefficients.new_empty(x.shape[1]) if needs[2] else None,
    ]


def _forward(
    kernels: Any, x: Tensor, norm: Normalisation, activation: Activation
) -> tuple[Tensor, Tensor]:
    mean, var, gamma, beta, training, momentum, eps = norm
    if kernels:
        results = _results(x)
        tensors = x, None, *results, gamma, beta, mean, var
        if kernels.batch_norm(_FORWARD, tensors, activation, training, momentum, eps):
            return results

    ones = x.new_ones(x.shape[1], dtype=arithmetic_dtype(x.dtype))
    mean, var, gamma, beta = (
        ones * default if tensor is None else tensor.to(ones.dtype)
        for tensor, default in zip(norm[:4], (0, 1, 1, 0), strict=True)
    )
    if not training:
        invstd = (var + eps).rsqrt()
        coefficients = torch.stack([mean, invstd, gamma * invstd, beta])
        return activation(_normalised(x, coefficients)), coefficients
    u, *statistics = torch.native_batch_norm(x, gamma, beta, mean, var, True, momentum, eps)
    for running, updated in zip(norm[:2], (mean, var), strict=True):
        if running is not None and running is not updated:
            running.data.copy_(updated)
    return activation(u), torch.stack([*statistics, gamma * statistics[1], beta])


def _normalised(x: Tensor, coefficients: Tensor) -> Tensor:
    mean, _, scale, beta = coefficients
    return torch.native_batch_norm(x, scale, beta, mean, torch.zeros_like(mean), False, 0, 1)[0]


def _apply(kernels: Any, x: Tensor, coefficients: Tensor, activation: Activation) -> Tensor:
    if kernels:
        tensors = x, None, (out := torch.empty_like(x)), coefficients, None, None, None, None
        if kernels.batch_norm(_APPLY, tensors, activation, False, 0.0, 0.0):
            return out
    return activation(_normalised(x, coefficients))


def _backward(
    kernels: Any,
    gradient: Tensor,
    x: Tensor,
    coefficients: Tensor,
    activation: Activation,
    training: bool,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    if kernels:
        results = _gradients(x, coefficients, needs)
        tensors = x, gradient, results[0], coefficients, *results[1:], None, None
        if kernels.batch_norm(_BACKWARD, tensors, activation, training, 0.0, 0.0):
            return results
        del results, tensors

    if activation != IDENTITY:
        gradient = activation.gradient(gradient, _normalised(x, coefficients))
    mean, invstd, scale, _ = coefficients
    statistics = mean, invstd**-2, mean, invstd
    found = _aten.native_batch_norm_backward(
        gradient, x, scale / invstd, *statistics, training, 0, needs
    )
    return list(found)


def _backward_op(gradient: Tensor, x: Tensor, coefficients: Tensor, *rest: Any) -> list[Any]:
    *activation, training, needs = rest
    if x.is_meta:
        return list(compress(_gradients(x, coefficients, needs), needs))
    arguments = gradient, x, coefficients, Activation(*activation), training, needs
    return list(compress(_backward(backends.kernels(x.device), *arguments), needs))


_library = torch.library.Library("torchfast", "FRAGMENT")
_ACTIVATION = "int activation, float negative_slope, float limit"
for _schema, _function, _shapes in (
    (
        "batch_norm_act(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
        "Tensor? weight, Tensor? bias, bool training, float momentum, float eps, "
        f"{_ACTIVATION}) -> (Tensor, Tensor)",
        lambda x, *rest: _forward(
            backends.kernels(x.device), x, Normalisation(*rest[:7]), Activation(*rest[7:])
        ),
        lambda x, *_: _results(x),
    ),
    (
        f"batch_norm_act_apply(Tensor x, Tensor coefficients, {_ACTIVATION}) -> Tensor",
        lambda x, coefficients, *activation: _apply(
            backends.kernels(x.device), x, coefficients, Activation(*activation)
        ),
        lambda x, *_: torch.empty_like(x),
    ),
    (
        "batch_norm_act_backward(Tensor gradient, Tensor x, Tensor coefficients, "
        f"{_ACTIVATION}, bool training, bool[] needs) -> Tensor[]",
        _backward_op,
        _backward_op,
    ),
):
    _name = _library.define(_schema)
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    _library.impl(_name, _shapes, "Meta")
