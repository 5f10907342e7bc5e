"""Counts an EMA's updates and evaluates its schedules on the device. See csrc/math/schedule.h.

The *progress* is a float64 tensor. It holds the EmaStep that the next update kernel applies, and
the offsets that the device has added to the host's counts.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfast.ops import backends

MAX_AVERAGES = 8

# The positions in the tensor, as in the struct EmaProgress.
ACTIVE, NOISE, WEIGHTS = range(3)
UPDATES, SKIPPED, NONFINITE, BAD_DECAY, _SIZE = range(2 + MAX_AVERAGES, 7 + MAX_AVERAGES)

Kind = IntEnum("Kind", "CONSTANT EXPONENTIAL RATIONAL WARMUP EQUAL POWER", start=0)


class Formula(NamedTuple):
    """A built-in decay schedule, in the form that the kernel evaluates."""

    kind: Kind
    decay: float = 0.0
    scale: float = 0.0
    power: float = 0.0


class Clock(NamedTuple):
    """What a kernel needs to compute an EMA's decays: update count, `start`, `every`, schedules.

    It is made from an `ema.timing.Timing`.
    """

    host_updates: int = 0
    start: int = 0
    every: int = 1
    stochastic: bool = False
    formulas: tuple[Formula, ...] = ()  # empty if the kernel does not know one of the schedules


def new(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(_SIZE, dtype=torch.float64, device=device)


def with_step(weight: Tensor, noise: int | Tensor) -> Tensor:
    """Returns the state tensor from which an EMA kernel reads one update's settings on the device.

    The update moves a single average by `weight`, which is 1 - decay. `noise` seeds the stochastic
    rounding.
    """
    progress = weight.new_ones(_SIZE)
    progress[NOISE].fill_(noise)
    progress[WEIGHTS].copy_(weight.reshape(()))
    return progress


def advance_(
    progress: Tensor, clock: Clock, schedules: Sequence[Callable[[Any], Any]], skip: Tensor | None
) -> None:
    """Counts an EMA update in the state tensor `progress`, and writes its `1 - decay` values there.

    They come from `schedules`, at the step that `clock` gives, without synchronizing. If `skip` is
    nonzero, or `progress` has flagged a non-finite weight, the update is marked inactive instead.
    """
    if clock.formulas and (kernels := backends.kernels(progress.device)):
        return kernels.advance_ema(progress, clock, skip)
    update = progress[UPDATES] + (clock.host_updates + 1)
    n = update - clock.start
    steps = (n + torch.arange(1 - clock.every, 1, device=n.device)).clamp(min=1)
    decays = torch.stack(
        [torch.ones_like(steps) * schedule(steps.clone()) for schedule in schedules]
    )
    moves = (n <= 0) | (n % clock.every == 0)
    is_stepped = torch.ones_like(moves) if skip is None else skip.reshape(()) == 0
    is_bad = is_stepped & moves & (n > 0) & ~((decays >= 0) & (decays <= 1)).all()
    is_nonfinite = is_stepped & moves & (progress[NONFINITE] != 0)
    counts = is_stepped & ~is_nonfinite & ~is_bad

    progress[ACTIVE].copy_(counts & moves)
    progress[NOISE].copy_(update if clock.stochastic else torch.full_like(update, -1))
    progress[WEIGHTS : WEIGHTS + len(decays)].copy_(
        torch.where(counts & moves & (n > 0), 1 - decays.prod(1), 1)
    )
    progress[UPDATES].add_(counts)
    progress[SKIPPED].add_(is_nonfinite)
    progress[BAD_DECAY].add_(is_bad)
    progress[NONFINITE].zero_()
