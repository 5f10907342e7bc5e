"""One step of Adam or SGD, with unscaling and clipping. The twin of csrc/math/optim.h."""

import math
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from torchfast.ops import backends
from torchfast.ops.ema.progress import MAX_AVERAGES
from torchfast.ops.rounding import dither, noise_key

Scalar = float | Tensor

# The *record* is a float64 tensor that holds a step's gradient norm, the factor that unscales and
# clips the gradients, and the skip flag. These are its indices, as in the struct StepRecord.
SUM_OF_SQUARES, NORM, FACTOR, _FLAGS = range(4)


class Parameter(NamedTuple):
    """A parameter and its optimizer state. The moments are at least float32."""

    weights: Tensor
    moments: tuple[Tensor, ...]  # Adam's two, and with amsgrad a third; SGD's one, or none
    steps: Tensor | None
    started: Tensor | None  # SGD with dampening: 0 until the buffer has seen a gradient
    group: int
    salt: int  # gives each parameter its own rounding noise


class Hyper(NamedTuple):
    """The hyperparameters of one parameter group."""

    lr: Scalar
    weight_decay: Scalar
    beta1: Scalar  # for SGD, the momentum
    beta2: Scalar  # for SGD, the dampening
    eps: Scalar
    is_adam: bool
    maximize: bool
    decoupled_decay: bool
    nesterov: bool

    def on(self, device: torch.device) -> "Hyper":
        """Moves tensor hyperparameters to `device`. For a GPU, CPU tensors become floats."""
        if not any(map(isinstance, self[:5], repeat(Tensor))):
            return self
        lr, weight_decay, beta1, beta2, eps = (_scalar_on(value, device) for value in self[:5])
        return self._replace(lr=lr, weight_decay=weight_decay, beta1=beta1, beta2=beta2, eps=eps)


def _scalar_on(value: Scalar, device: torch.device) -> Scalar:
    if not isinstance(value, Tensor) or (value.is_cpu and device.type != "cpu"):
        return float(value)
    dtype = value.dtype if value.dtype is torch.float32 else torch.float64
    return value.detach().to(device, dtype).reshape(())


class StepOptions(NamedTuple):
    max_norm: float  # infinite for no clipping
    has_norm: bool  # whether the step computes the gradient norm
    skip_nonfinite: bool
    grad_scale: Tensor | None = None  # these two are a GradScaler's
    found_inf: Tensor | None = None

    @property
    def may_skip(self) -> bool:
        return self.skip_nonfinite or self.found_inf is not None

    @property
    def may_scale(self) -> bool:
        return self.max_norm < math.inf or self.grad_scale is not None

    def on(self, device: torch.device) -> "StepOptions":
        if self.grad_scale is None and self.found_inf is None:
            return self
        scale, found = (None if t is None else t.to(device, torch.float32) for t in self[3:])
        return self._replace(grad_scale=scale, found_inf=found)


def counting_device(weights: Tensor) -> torch.device:
    """The device of a step count and the record. Accelerators other than CUDA may lack float64."""
    return weights.device if weights.is_cuda else backends.CPU


def new_record(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(_FLAGS + 1, dtype=torch.float64, device=device)


def skip_flag(record: Tensor) -> Tensor:
    """A view of the float32 that is 1 if the step is skipped."""
    return record.view(torch.float32)[2 * _FLAGS]


def decide_(record: Tensor, options: StepOptions) -> None:
    """Computes the record's norm, gradient factor and skip flag from its sum of squares."""
    one = record.new_ones(())
    unscale = one if options.grad_scale is None else one / options.grad_scale.reshape(())
    norm = record[SUM_OF_SQUARES].sqrt() * unscale if options.has_norm else one * 0
    clip = (options.max_norm / (norm + 1e-6)).clamp(max=1) if options.max_norm < math.inf else one
    skip = ~norm.isfinite() if options.skip_nonfinite else one == 0
    if options.found_inf is not None:
        skip = skip | (options.found_inf.reshape(()) != 0)
    record[NORM].copy_(norm)
    record[FACTOR].copy_(unscale * clip)
    skip_flag(record).copy_(skip)


def step_(parameter: Parameter, gradient: Tensor, hyper: Hyper, record: Tensor) -> None:
    """Steps one parameter of any layout in pure torch, without synchronising with the device."""
    weights, moments, steps, started, _, salt = parameter
    lr, decay, beta1, beta2, eps = hyper[:5]
    taken = skip_flag(record) == 0
    if not backends.is_asynchronous(record.device) and not taken:
        return
    if steps is not None:
        steps.add_(taken)
    if gradient.is_sparse:
        if not moments and _is_zero(decay) and weights.itemsize >= 4:
            return _step_rows_(weights, gradient, hyper, record)
        gradient = gradient.to_dense()
    if weights.is_complex():
        weights, gradient, *real = (_as_real(t) for t in (weights, gradient, *moments))
        moments = tuple(real)
    wide = torch.promote_types(weights.dtype, torch.float32)

    def rounded(coefficient: Scalar) -> Scalar:
        return coefficient.to(wide) if isinstance(coefficient, Tensor) else coefficient

    def write_(target: Tensor, values: Tensor) -> Tensor:
        is_known = not backends.is_asynchronous(record.device)
        target.copy_(values if is_known else torch.where(taken, values, target))
        return values

    old = weights.to(wide)
    gradient = gradient.to(wide) * rounded(-record[FACTOR] if hyper.maximize else record[FACTOR])
    if not _is_zero(decay) and not hyper.decoupled_decay:
        gradient = gradient + rounded(decay) * old
    direction, step_size = gradient, lr
    if hyper.is_adam:
        assert steps is not None
        first = write_(moments[0], rounded(beta1) * moments[0] + rounded(1 - beta1) * gradient)
        squares = rounded(1 - beta2) * gradient * gradient
        second = write_(moments[1], rounded(beta2) * moments[1] + squares)
        if len(moments) == 3:
            second = write_(moments[2], torch.maximum(moments[2], second))
        correction = 1 / (1 - beta2 ** steps.double()).sqrt()
        direction = first / (second.sqrt() * rounded(correction) + rounded(eps))
        step_size = lr / (1 - beta1 ** steps.double())
        if not _is_zero(decay) and hyper.decoupled_decay:
            old = old - rounded(lr * decay) * old
    elif moments and not _is_zero(beta1):
        take = 1 - (beta2 if started is None else beta2 * started.double())
        direction = write_(moments[0], rounded(beta1) * moments[0] + rounded(take) * gradient)
        if hyper.nesterov:
            direction = gradient + rounded(beta1) * direction
        if started is not None:
            started.add_(taken).clamp_(max=1)

    new = old - rounded(step_size) * direction
    if weights.dtype == torch.bfloat16:
        assert steps is not None
        new = dither(new, noise_key(steps, salt, MAX_AVERAGES), weights)
    write_(weights, new.to(weights.dtype))


def _step_rows_(weights: Tensor, gradient: Tensor, hyper: Hyper, record: Tensor) -> None:
    """Plain SGD touches only the rows that a sparse gradient names."""
    change = gradient.coalesce() * (record[FACTOR] * hyper.lr).to(weights.dtype)
    change.values().masked_fill_(skip_flag(record) != 0, 0)
    weights.add_(change, alpha=1 if hyper.maximize else -1)


def _is_zero(value: Scalar) -> bool:
    return not isinstance(value, Tensor) and value == 0


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj())
