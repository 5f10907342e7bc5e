"""Decay schedules: functions from the number of updates to the decay.

While a CUDA graph is captured, the number is a float64 tensor on the device.
"""

import math
from dataclasses import dataclass
from typing import Any

from torchfast import _checks


@dataclass(frozen=True)
class ExponentialRamp:
    """`decay * (1 - exp(-n / tau))`, or a constant if `tau` is 0."""

    decay: float = 0.9999
    tau: float = 2000

    def __post_init__(self) -> None:
        _checks.real("decay", self.decay, 0, 1)
        _checks.real("tau", self.tau)

    def __call__(self, n: Any) -> Any:
        return self.decay * (1 - math.e ** (-n / self.tau)) if self.tau else self.decay
