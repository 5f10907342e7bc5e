"""The first stage of an optimizer step: the gradient norm, and the decision to clip or skip.

The *record* is a float64 tensor that holds the results. See StepRecord and StepOptions in
csrc/math/optim.h.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchfast.ops import backends, internals
from torchfast.ops.memory import is_plain
from torchfast.ops.optim.rules.rule import Scalar, moved

# The positions in the record. FACTOR unscales and clips a gradient.
SUM_OF_SQUARES, NORM, FACTOR, _FLAGS = range(4)
_LARGE = 1 << 15
_WITHOUT_TENSORS = {float, bool, type(None)}


@dataclass
class StepOptions:
    max_norm: Scalar  # infinite for no clipping
    has_norm: bool  # whether the step computes the gradient norm
    skip_nonfinite: bool
    grad_scale: Tensor | None = None  # these two are a GradScaler's
    found_inf: Tensor | None = None
    skip_norm: Scalar = math.inf  # if it is given, so is `skip_nonfinite`

    def __post_init__(self) -> None:
        self.has_tensors = not _WITHOUT_TENSORS.issuperset(map(type, vars(self).values()))
        self.may_skip = self.skip_nonfinite or self.found_inf is not None
        clips = isinstance(self.max_norm, Tensor) or self.max_norm < math.inf
        self.may_scale = clips or self.grad_scale is not None

    def on(self, device: torch.device) -> "StepOptions":
        if not self.has_tensors:
            return self
        of_scaler = self.grad_scale, self.found_inf
        scale, found = (None if t is None else t.to(device, torch.float32) for t in of_scaler)
        most, skip = (_limit_on(limit, device) for limit in (self.max_norm, self.skip_norm))
        return StepOptions(most, self.has_norm, self.skip_nonfinite, scale, found, skip)


def _limit_on(limit: Scalar, device: torch.device) -> Scalar:
    limit = moved(limit, device) if isinstance(limit, Tensor) else limit
    return limit.double() if isinstance(limit, Tensor) else limit


def counting_device(weights: Tensor) -> torch.device:
    """Returns the device for the step count and the gradient norm of the parameter `weights`.

    It is the parameter's own for CUDA and meta, and else the CPU: other devices may lack float64.
    """
    return weights.device if weights.device.type in ("cuda", "meta") else backends.CPU


def new_record(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(_FLAGS + 1, dtype=torch.float64, device=device)


def skip_flag(record: Tensor) -> Tensor:
    """Returns a float32 scalar that is 1 if the optimizer step is skipped, and 0 otherwise.

    It is a view of `record`, the tensor that holds the step's gradient norm and decisions.
    """
    return record.view(torch.float32)[2 * _FLAGS]


def unscaling_factor(record: Tensor) -> Tensor:
    """Returns a float32 scalar that is the reciprocal of the GradScaler's loss scale.

    It is a view of `record`, the tensor that holds the step's gradient norm and decisions.
    """
    return record.view(torch.float32)[2 * _FLAGS + 1]


def host_can_read(tensor: Tensor) -> bool:
    """False if reading `tensor` would synchronize, or if it has no data, as with a fake tensor."""
    return not backends.is_asynchronous(tensor.device) and is_plain(tensor)


def decide_(record: Tensor, options: StepOptions) -> None:
    """Decides how an optimizer step scales its gradients, and whether the step is skipped.

    It reads the gradients' sum of squares from the tensor `record`. It writes there their norm, the
    factor that unscales and clips them as `options` asks, and the skip flag.
    """
    one = record.new_ones(())
    unscale = one if options.grad_scale is None else one / options.grad_scale.reshape(())
    norm = record[SUM_OF_SQUARES].sqrt() * unscale if options.has_norm else one * 0
    limit, clip = options.max_norm, one
    if isinstance(limit, Tensor):
        clip = torch.where(limit.isfinite(), (limit.clamp(min=0) / (norm + 1e-6)).clamp(max=1), 1)
    elif limit < math.inf:
        clip = (limit / (norm + 1e-6)).clamp(max=1)
    skip = ~norm.isfinite() | (norm > options.skip_norm) if options.skip_nonfinite else one == 0
    if options.found_inf is not None:
        skip = skip | (options.found_inf.reshape(()) != 0)
    record[NORM].copy_(norm)
    record[FACTOR].copy_(unscale * clip)
    skip_flag(record).copy_(skip)
    unscaling_factor(record).copy_(unscale)


class Squares(NamedTuple):
    """The float64 sums of squares of some gradients, and the indices of those gradients."""

    numbers: list[int]
    sums: Tensor


def sums_of_squares(gradients: Mapping[int, Tensor], record: Tensor, are_scaled: bool) -> Squares:
    """Returns the gradients' indices and sums of squares, on the device of the tensor `record`.

    A loss scale can overflow float32. So a GPU sums in float64 if the gradients `are_scaled`, and
    the CPU does so if the float32 sums are not finite.
    """
    device = record.device
    if not host_can_read(record):
        return _sums_of_squares(gradients, device, torch.float64 if are_scaled else torch.float32)
    found = _sums_of_squares(gradients, device, torch.float32)
    is_finite = found.sums.sum().isfinite()
    return found if is_finite else _sums_of_squares(gradients, device, torch.float64)


def _sums_of_squares(
    gradients: Mapping[int, Tensor], device: torch.device, least: torch.dtype
) -> Squares:
    alike: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    numbers, products = [], []
    for number, gradient in gradients.items():
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        if least == torch.float32 and values.numel() >= _LARGE and _suits_blas(values):
            flat = values.view(-1)
            flat = flat.clone() if flat.data_ptr() % 64 else flat  # the bits depend on alignment
            numbers.append(number)
            products.append(flat.dot(flat))
        else:
            alike[values.device, values.dtype][number] = values
    sums = [torch.stack(products).to(device).double()] if products else []
    for (place, dtype), tensors in alike.items():
        promoted = torch.promote_types(dtype, torch.float32 if place.type == "mps" else least)
        norms = internals.norm_all(list(tensors.values()), 2, dtype=promoted)
        numbers += tensors
        sums.append(torch.stack(norms).to(device).double().square())
    return Squares(numbers, torch.cat(sums or [torch.zeros(0, dtype=torch.float64, device=device)]))


def _suits_blas(values: Tensor) -> bool:
    """True for a contiguous float32 CPU tensor, whose norm is best computed by a dot product.

    That is twice as fast as torch's norm, and more accurate.
    """
    is_float32 = values.is_cpu and values.dtype == torch.float32
    return bool(is_float32 and is_plain(values) and values.is_contiguous())
