"""FLOP/s and utilisation of a training loop."""

from dataclasses import asdict, dataclass
from typing import Any

from torchfast import _checks, _clock, _text
from torchfast.flops.report import Flops


@dataclass(frozen=True)
class Throughput:
    steps: int
    seconds: float
    flops_per_second: float
    utilisation: float | None  # the share of the peak, if that was given

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        share = None if self.utilisation is None else f"{self.utilisation:.1%}"
        row = self.steps, self.seconds, self.flops_per_second / 1e9, share
        return _text.table(("Steps", "Seconds", "GFLOP/s", "Utilisation"), [row])


class FlopMeter:
    """Turns counted steps into FLOP/s. The clock starts when it is made, and at `reset`.

    `per_step` is a number of FLOPs, or a report, whose forward and backward FLOPs are added.
    `peak` is the hardware's FLOP/s.
    """

    def __init__(self, per_step: Flops | float, peak: float | None = None) -> None:
        if peak is not None and _checks.real("peak", peak) == 0:
            raise ValueError("peak must be above 0")
        self._per_step, self._peak = _flops_of(per_step), peak
        self.reset()

    def reset(self) -> None:
        self._steps, self._flops, self._start = 0, 0.0, _clock.now()

    def step(self, cost: Flops | float | None = None) -> None:
        """Counts a step, of the usual cost or of its own. It does not wait for the GPU."""
        self._flops += self._per_step if cost is None else _flops_of(cost)
        self._steps += 1

    def read(self) -> Throughput:
        """Waits for the GPU, so that all counted work is done."""
        seconds = _clock.now() - self._start
        rate = self._flops / seconds if self._flops else 0.0
        return Throughput(self._steps, seconds, rate, rate / self._peak if self._peak else None)


def _flops_of(cost: Flops | float) -> float:
    if isinstance(cost, Flops):
        return 2 * (cost.macs + cost.backward_macs)
    return _checks.real("the FLOPs of a step", cost)
