"""average -= weight * (average - source), where weight = 1 - decay. See csrc/math/ema.h."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchfast.common import _sharding
from torchfast.ops import backends
from torchfast.ops.ema.progress import ACTIVE, NOISE, WEIGHTS
from torchfast.ops.memory import overlapping
from torchfast.ops.rounding import (
    average_noise,
    noise_key,
    places_in,
    round_stochastically,
    round_to_nearest,
)

LOW_PRECISION = torch.bfloat16, torch.float16


class Track(NamedTuple):
    """One tensor of the model (the source) and its averages, all of one shape."""

    source: Tensor
    averages: tuple[Tensor, ...]
    copy: bool = False  # copy the source instead of averaging it
    salt: int = 0  # gives each tensor its own rounding noise


class EmaStep(NamedTuple):
    """How far one update moves each average."""

    weights: Sequence[float] = ()  # 1 - decay, for each average
    noise: int = -1  # seeds the stochastic rounding of 16-bit averages; negative turns it off
    # If given, the device reads the weights and the noise from this tensor: see progress.py.
    # `noise` then only tells, by its sign, whether the rounding is stochastic.
    progress: Tensor | None = None

    def on(self, device: torch.device) -> "EmaStep":
        return self if self.progress is None else self._replace(progress=self.progress.to(device))


def blend_(
    average: Tensor, source: Tensor, weight: float | Tensor, key: Tensor | None = None
) -> None:
    """Does `average += weight * (source - average)` in pure torch, bit for bit as the kernels do.

    It takes any dtypes, layouts and devices. `key`, if given, seeds the stochastic rounding of a
    16-bit average.
    """
    if _sharding.is_sharded(average):
        average, source = map(_sharding.local, (average, _sharding.placed_like(average, source)))
    source, known = source.to(average.device), not isinstance(weight, Tensor)
    if known and weight == 0:
        return
    if known and weight == 1:
        converted = (
            round_to_nearest(source, average.dtype) if average.is_floating_point() else source
        )
        average.copy_(converted.clone() if any(overlapping([average, converted])) else converted)
        return
    if not (average.is_floating_point() or average.is_complex()):  # integers are only copied
        if isinstance(weight, Tensor):
            average.copy_(torch.where(weight == 1, source.to(average.dtype), average))
        return
    a, s = (t.to(_compute_dtype(average.dtype, source.dtype)) for t in (average, source))
    # As in Blend::moved, an average that is not finite takes the source, unless that is NaN.
    blended = a - (a - s).mul_(weight)
    moved = torch.where(blended.isnan(), torch.where(s.isnan(), a, s), blended)
    if isinstance(weight, Tensor):  # its value stays on the device
        moved = torch.where(weight == 1, s, torch.where(weight == 0, a, moved))
    rounded = (
        round_to_nearest(moved, average.dtype)
        if key is None
        else round_stochastically(moved, average.dtype, average_noise(places_in(average), key))
    )
    if key is not None and isinstance(weight, Tensor):
        rounded = torch.where(weight == 1, round_to_nearest(s, average.dtype), rounded)
    average.copy_(rounded)


def blend_track_(track: Track, step: EmaStep) -> None:
    """Moves each EMA tensor of `track` towards the model's tensor, by its weight in `step`.

    This is the reference implementation of the EMA kernels.
    """
    for index, average in enumerate(track.averages):
        weight: float | Tensor
        noise: int | Tensor
        if step.progress is None:
            weight, noise = 1 if track.copy else step.weights[index], step.noise
        else:
            progress = step.progress.to(average.device)
            weight, noise = progress[ACTIVE], progress[NOISE]
            weight = weight if track.copy else weight * progress[WEIGHTS + index]
        is_stochastic = average.dtype in LOW_PRECISION and step.noise >= 0
        key = noise_key(noise, track.salt, index) if is_stochastic else None
        blend_(average, track.source, weight, key)


def has_nonfinite(track: Track) -> Tensor:
    """Returns a bool tensor that tells whether the model's tensor in `track` has an inf or a NaN.

    An inf that equals its EMA value, as in a constant attention mask, does not count.
    """
    source = track.source
    if not backends.is_asynchronous(source.device) and source.sum().isfinite():
        return torch.tensor(False, device=source.device)
    return ~(source.isfinite() | (source == track.averages[0].to(source.device))).all()


def _compute_dtype(*dtypes: torch.dtype) -> torch.dtype:
    promoted = torch.float32
    for dtype in dtypes:
        promoted = torch.promote_types(promoted, dtype) if dtype.itemsize > 2 else promoted
    return promoted
