"""When the averages move, and how far."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from torchfast import _checks
from torchfast.ema.schedules import BUILT_IN, ExponentialRamp, Schedule
from torchfast.ops.ema import MAX_AVERAGES

_BY_NAME = {kind.__name__: kind for kind in BUILT_IN}


def as_schedule(decay: Any, tau: float = 0) -> Schedule:
    if isinstance(decay, type):
        raise TypeError(f"decay is the class {decay.__name__}; write {decay.__name__}(...)")
    return decay if callable(decay) else ExponentialRamp(decay, tau)


def decay_at(schedule: Schedule, step: int) -> float:
    return _checks.real("the decay", schedule(step), 0, 1)


@dataclass
class Cadence:
    """Update n is step `n - start` of the schedules. Up to step 0 the decay is 0."""

    decays: list[Schedule]
    start: int
    every: int

    @classmethod
    def of(cls, decay: Any, tau: float, start: int, every: int) -> "Cadence":
        decays = decay if isinstance(decay, list | tuple) else [decay]
        if not 1 <= len(decays) <= MAX_AVERAGES:
            raise ValueError(f"decay must list 1 to {MAX_AVERAGES} averages, not {len(decays)}")
        schedules = [as_schedule(each, tau) for each in decays]
        return cls(schedules, _checks.integer("start", start), _checks.integer("every", every, 1))

    def weights(self, n: int) -> Sequence[float]:
        """`1 - decay` for each average, or nothing if they do not move at update n."""
        step = n - self.start
        if step <= 0:
            return [1.0] * len(self.decays)
        if step % self.every:
            return ()
        if self.every == 1:
            return [1 - decay_at(schedule, step) for schedule in self.decays]
        steps = range(step - self.every + 1, step + 1)
        return [1 - math.prod(decay_at(schedule, s) for s in steps) for schedule in self.decays]

    def weights_in_graph(self, n: Tensor) -> Tensor:
        """The same on the device, with weights of 0 where the averages do not move."""
        step = n - self.start
        steps = (step - torch.arange(self.every, device=n.device)).clamp(min=1)
        ones = torch.ones_like(steps)
        decays = torch.stack([ones * schedule(steps) for schedule in self.decays]).prod(1)
        return torch.where(step > 0, (1 - decays) * (step % self.every == 0), 1)

    def to_json(self) -> str:
        """As one string, since torch.distributed.checkpoint loads only keys that it expects."""
        decays = [_describe(schedule) for schedule in self.decays]
        return json.dumps({"decays": decays, "start": self.start, "every": self.every})

    def restored(self, text: str) -> "Cadence":
        """A schedule that is not built in could not be saved, and is taken from `self`."""
        saved = json.loads(text)
        for own, entry in zip(self.decays, saved["decays"], strict=True):
            if entry is None and type(own) in BUILT_IN:
                raise ValueError("it ran with a schedule of your own; give ModelEMA that one")
        decays = [
            own if entry is None else _BY_NAME[entry["kind"]](**entry["options"])
            for own, entry in zip(self.decays, saved["decays"], strict=True)
        ]
        return Cadence.of(decays, 0, saved["start"], saved["every"])


def _describe(schedule: Any) -> dict[str, Any] | None:
    if type(schedule) not in BUILT_IN:
        return None
    return {"kind": type(schedule).__name__, "options": asdict(schedule)}
