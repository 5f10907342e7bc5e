"""Decides at which updates the averages move, and with which decays."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch

from torchfast.common import _checks
from torchfast.ema import schedules
from torchfast.ema.schedules import BUILT_IN, ExponentialRamp, Schedule
from torchfast.ops.ema.progress import MAX_AVERAGES, Clock, Formula, Kind

# The built-in schedules as the kernel evaluates them.
_FORMULAS: dict[type, Callable[[Any], Formula]] = {
    schedules.Constant: lambda s: Formula(Kind.CONSTANT, s.decay),
    schedules.HalfLife: lambda s: Formula(Kind.CONSTANT, s(1)),
    ExponentialRamp: lambda s: Formula(
        Kind.EXPONENTIAL if s.tau else Kind.CONSTANT, s.decay, s.tau
    ),
    schedules.RationalRamp: lambda s: Formula(Kind.RATIONAL, s.decay),
    schedules.PowerWarmup: lambda s: Formula(Kind.WARMUP, s.decay, s.gamma, s.power),
    schedules.EqualAverage: lambda s: Formula(Kind.EQUAL),
    schedules.PowerFunction: lambda s: Formula(Kind.POWER, power=s.gamma + 1),
}
_BY_NAME = {kind.__name__: kind for kind in BUILT_IN}


def as_schedule(decay: Any, tau: float = 0) -> Schedule:
    if isinstance(decay, type):
        raise TypeError(f"decay is the class {decay.__name__}; write {decay.__name__}(...)")
    return decay if callable(decay) else ExponentialRamp(decay, tau)


def decay_at(schedule: Schedule, step: int) -> float:
    if type(decay := schedule(step)) is float and 0 <= decay <= 1:
        return decay
    is_scalar_tensor = isinstance(decay, torch.Tensor) and decay.numel() == 1
    return _checks.real("the decay", decay.item() if is_scalar_tensor else decay, 0, 1)


@dataclass(frozen=True)
class Timing:
    """The decay schedules of an EMA, and the updates at which they apply.

    The first `start` updates copy the model (decay 0), and update n after them is step `n - start`
    of the schedules. The averages then move at each `every`-th step, by the product of the decays
    since they last moved.
    """

    decays: tuple[Schedule, ...]
    start: int
    every: int

    @classmethod
    def of(cls, decay: Any, tau: float, start: int, every: int) -> "Timing":
        decays = decay if isinstance(decay, list | tuple) else [decay]
        if not 1 <= len(decays) <= MAX_AVERAGES:
            raise ValueError(f"decay must list 1 to {MAX_AVERAGES} averages, not {len(decays)}")
        decays = tuple(as_schedule(each, tau) for each in decays)
        return cls(decays, _checks.integer("start", start), _checks.integer("every", every, 1))

    def weights(self, n: int) -> Sequence[float]:
        """Returns `1 - decay` for each average, or () if the averages do not move at update n."""
        step = n - self.start
        if step <= 0:
            return [1.0] * len(self.decays)
        if step % self.every:
            return ()
        if self.every == 1:
            return [1 - decay_at(schedule, step) for schedule in self.decays]
        steps = range(step - self.every + 1, step + 1)
        return [1 - math.prod(decay_at(schedule, s) for s in steps) for schedule in self.decays]

    def clock(self, host_updates: int, stochastic: bool) -> Clock:
        """Returns these EMA schedules as a `Clock`, from which a kernel computes the decays.

        `host_updates` is the part of the update count that the host holds, and `stochastic` turns
        on the stochastic rounding of 16-bit averages.
        """
        return Clock(host_updates, self.start, self.every, stochastic, self._formulas)

    @cached_property
    def _formulas(self) -> tuple[Formula, ...]:
        known = [_FORMULAS[type(each)](each) for each in self.decays if type(each) in _FORMULAS]
        return tuple(known) if len(known) == len(self.decays) else ()

    @cached_property
    def takes_tensors(self) -> bool:
        """Whether the schedules accept the update count as a tensor, without reading its value."""
        try:
            for schedule in () if self._formulas else self.decays:
                steps = torch.ones(self.every, dtype=torch.float64, device="meta")
                if (steps * schedule(steps)).shape != steps.shape:
                    return False
        except Exception:  # whatever a user's function raises for a tensor
            return False
        return True

    def to_json(self) -> str:
        """Returns the EMA's decay schedules, `start` and `every` as a JSON string.

        It is a single string because torch.distributed.checkpoint loads only keys that it expects.
        """
        decays = [_describe(schedule) for schedule in self.decays]
        return json.dumps({"decays": decays, "start": self.start, "every": self.every})

    def restored(self, text: str) -> "Timing":
        """Returns a new Timing with the decay schedules, `start` and `every` of the JSON `text`.

        `to_json` does not save custom schedules, so those are taken from `self`.
        """
        saved = json.loads(text)
        for own, entry in zip(self.decays, saved["decays"], strict=True):
            if entry is None and type(own) in BUILT_IN:
                raise ValueError("it was saved with a schedule of your own; pass that to ModelEMA")
        decays = [
            own if entry is None else _BY_NAME[entry["kind"]](**entry["options"])
            for own, entry in zip(self.decays, saved["decays"], strict=True)
        ]
        return Timing.of(decays, 0, saved["start"], saved["every"])


def _describe(schedule: Any) -> dict[str, Any] | None:
    if type(schedule) not in BUILT_IN:
        return None
    return {"kind": type(schedule).__name__, "options": asdict(schedule)}
