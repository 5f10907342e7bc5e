"""Decay schedules: functions from the number of an update, 1 for the first, to its decay.

If the update count is kept on a GPU, the number is a float64 tensor on that GPU.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from torchfast.common import _checks

Schedule = Callable[[Any], Any]


def _capped(value: Any, cap: float) -> Any:
    return value.clamp(max=cap) if isinstance(value, Tensor) else min(value, cap)


def _check_field(schedule: object, name: str, maximum: float = math.inf, zero: bool = True) -> None:
    """Raises unless the field `name` of a decay schedule is a number from 0 to `maximum`.

    `zero` tells whether 0 itself is allowed. The field becomes a plain float, so it can be saved.
    """
    value = _checks.real(name, getattr(schedule, name), 0, maximum)
    if value == 0 and not zero:
        raise ValueError(f"{name} must be greater than 0")
    object.__setattr__(schedule, name, value)


@dataclass(frozen=True)
class Constant:
    """The same decay at every update.

        ema = ModelEMA(model, Constant(0.999))

    Args:
        decay: The share of the old average that each update keeps, from 0 to 1.
    """

    decay: float = 0.9999

    def __post_init__(self) -> None:
        _check_field(self, "decay", 1)

    def __call__(self, n: Any) -> Any:
        """Returns the decay of update `n`, counted from 1."""
        return self.decay


@dataclass(frozen=True)
class ExponentialRamp:
    """`decay * (1 - exp(-n / tau))`, which `ModelEMA` uses when its decay is a number.

        ema = ModelEMA(model, ExponentialRamp(0.999, tau=100))

    Args:
        decay: The limit that the decay approaches.
        tau: The time constant of the ramp, in updates. 0 makes the decay constant.
    """

    decay: float = 0.9999
    tau: float = 2000

    def __post_init__(self) -> None:
        _check_field(self, "decay", 1)
        _check_field(self, "tau")

    def __call__(self, n: Any) -> Any:
        """Returns the decay of update `n`, counted from 1."""
        return self.decay * (1 - math.e ** (-n / self.tau)) if self.tau else self.decay


@dataclass(frozen=True)
class RationalRamp:
    """`min(decay, (1 + n) / (10 + n))`.

        ema = ModelEMA(model, RationalRamp(0.999))

    Args:
        decay: The largest decay.
    """

    decay: float = 0.9999

    def __post_init__(self) -> None:
        _check_field(self, "decay", 1)

    def __call__(self, n: Any) -> Any:
        """Returns the decay of update `n`, counted from 1."""
        return _capped((1 + n) / (10 + n), self.decay)


@dataclass(frozen=True)
class PowerWarmup:
    """`min(decay, 1 - (1 + n / gamma) ** -power)`.

        ema = ModelEMA(model, PowerWarmup(0.9999, power=0.75))

    Args:
        decay: The largest decay.
        gamma: The time scale of the warm-up, in updates.
        power: The exponent. A larger one raises the decay sooner.
    """

    decay: float = 0.9999
    gamma: float = 1.0
    power: float = 2 / 3

    def __post_init__(self) -> None:
        _check_field(self, "decay", 1)
        _check_field(self, "gamma", zero=False)
        _check_field(self, "power")

    def __call__(self, n: Any) -> Any:
        """Returns the decay of update `n`, counted from 1."""
        return _capped(1 - (1 + n / self.gamma) ** -self.power, self.decay)


@dataclass(frozen=True)
class CosineRamp:
    """Half a cosine from `first` to `last`, as for the teachers of BYOL and DINO.

        ema = ModelEMA(model, CosineRamp(steps=100_000, first=0.996))

    Args:
        steps: The number of updates in the run. After them the decay stays at `last`.
        first: The decay of the first update.
        last: The decay that the schedule approaches.
    """

    steps: float
    first: float = 0.996
    last: float = 1.0

    def __post_init__(self) -> None:
        _check_field(self, "steps", zero=False)
        _check_field(self, "first", 1)
        _check_field(self, "last", 1)

    def __call__(self, n: Any) -> Any:
        """Returns the decay of update `n`, counted from 1."""
        angle = math.pi * _capped((n - 1) / self.steps, 1)
        cosine = angle.cos() if isinstance(angle, Tensor) else math.cos(angle)
        return self.last + (self.first - self.last) * (1 + cosine) / 2


@dataclass(frozen=True)
class HalfLife:
    """A constant decay, given by its half-life.

        ema = ModelEMA(model, HalfLife(1000))

    Args:
        steps: The number of updates in which a step's share of the average halves.
    """

    steps: float

    def __post_init__(self) -> None:
        _check_field(self, "steps", zero=False)

    def __call__(self, n: Any) -> Any:
        """Returns the decay of update `n`, counted from 1."""
        return 0.5 ** (1 / self.steps)


@dataclass(frozen=True)
class EqualAverage:
    """`1 - 1 / n`: the plain mean of all steps, as in stochastic weight averaging.

        ema = ModelEMA(model, EqualAverage(), start=1000)

    It takes no arguments.
    """

    def __call__(self, n: Any) -> Any:
        """Returns the decay of update `n`, counted from 1."""
        return 1 - 1 / n


@dataclass(frozen=True)
class PowerFunction:
    """`(1 - 1 / n) ** (gamma + 1)`, from Karras et al. 2024 (arXiv:2312.02696).

        ema = ModelEMA(model, PowerFunction(0.05))

    Args:
        width: The standard deviation of the averaging window, relative to the length of the run. It
            is above 0 and at most `12 ** -0.5`, the width of `EqualAverage`.
    """

    width: float = 0.1

    def __post_init__(self) -> None:
        _check_field(self, "width", 12**-0.5, zero=False)

    @cached_property
    def gamma(self) -> float:
        """Solves `width**2 = (gamma + 1) / ((gamma + 2)**2 * (gamma + 3))`, by bisection."""
        low, high = 0.0, 1 / self.width
        while low < (middle := (low + high) / 2) < high:
            too_wide = math.sqrt((middle + 1) / (middle + 3)) / (middle + 2) > self.width
            low, high = (middle, high) if too_wide else (low, middle)
        return low

    def __call__(self, n: Any) -> Any:
        """Returns the decay of update `n`, counted from 1."""
        return (1 - 1 / n) ** (self.gamma + 1)


BUILT_IN = (
    Constant,
    ExponentialRamp,
    RationalRamp,
    PowerWarmup,
    CosineRamp,
    HalfLife,
    EqualAverage,
    PowerFunction,
)
