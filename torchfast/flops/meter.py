"""FLOP/s and utilisation of a training loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any, Literal

import torch

from torchfast.common import _checks, _clock, _text
from torchfast.flops.peaks import peak_of, share_of_convolutions
from torchfast.flops.report import Flops


@dataclass(frozen=True)
class Throughput:
    """One rank's measured training speed: FLOP/s, MFU, HFU, and tokens and samples a second.

    A field is None if the `FlopMeter` was not given the peak FLOP/s, tokens or samples it needs.
    """

    steps: int
    seconds: float
    flops_per_second: float  # including checkpoint recomputation
    utilisation: float | None  # the same as `hfu`
    _: KW_ONLY
    mfu: float | None = None  # the model's FLOP/s as a share of the peak
    hfu: float | None = None  # the same, including checkpoint recomputation
    tokens_per_second: float | None = None
    samples_per_second: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        cells = {
            "Steps": self.steps,
            "Seconds": self.seconds,
            "Tokens/s": self.tokens_per_second,
            "Samples/s": self.samples_per_second,
            "GFLOP/s": self.flops_per_second / 1e9,
            "MFU": None if self.mfu is None else f"{self.mfu:.1%}",
            "HFU": None if self.hfu is None else f"{self.hfu:.1%}",
        }
        known = {title: cell for title, cell in cells.items() if cell is not None}
        return _text.table(list(known), [list(known.values())])


class FlopMeter:
    """Turns counted steps into FLOP/s, MFU and HFU. The clock starts now, and again at `reset`.

    All figures are per rank: give the work that this process does in a step, and the peak of its
    one device. Nothing is communicated.

        meter = FlopMeter(count_flops(model, batch, backward=True), "auto", tokens=batch.numel())
        for batch in loader:
            ...
            meter.step()
        print(meter.read().mfu)

    Args:
        per_step: A report of `count_flops` with `backward=True`, or a number of FLOPs.
        peak: The device's dense FLOP/s, or "auto" to look them up by the name of the GPU.
        tokens: The number of tokens in a step.
        samples: The number of samples in a step.
        dtype: With "auto", the type in which the matrix products run.
        device: The GPU to synchronize and to look up; by default the current one.
    """

    def __init__(
        self,
        per_step: Flops | float,
        peak: float | Literal["auto"] | None = None,
        *,
        tokens: int | None = None,
        samples: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
    ) -> None:
        self._per_step = _flops_of(per_step)
        self._tokens, self._samples = _count_of("tokens", tokens), _count_of("samples", samples)
        device = torch.device("cuda", device) if isinstance(device, int) else device
        self._device = None if device is None else torch.device(device)
        convolutions = share_of_convolutions(per_step)
        self._peak = peak_of(device, dtype, convolutions) if peak == "auto" else checked_peak(peak)
        self.reset()

    def reset(self) -> None:
        """Forgets all steps, and restarts the clock. Call it after the warm-up."""
        self._steps, self._model_flops, self._hardware_flops = 0, 0.0, 0.0
        self._totals: dict[str, int] = {}
        self._start = _clock.now(self._device)

    def step(
        self,
        cost: Flops | float | None = None,
        *,
        tokens: int | None = None,
        samples: int | None = None,
    ) -> None:
        """Adds one training step to the meter's totals, without synchronizing with the GPU.

        `cost` (a report of `count_flops`, or a number of FLOPs), `tokens` and `samples` override,
        for this step, the values that the meter was made with.
        """
        model, hardware = self._per_step if cost is None else _flops_of(cost)
        sizes = {
            "tokens": self._tokens if tokens is None else _count_of("tokens", tokens),
            "samples": self._samples if samples is None else _count_of("samples", samples),
        }
        self._steps += 1
        self._model_flops += model
        self._hardware_flops += hardware
        for name, size in sizes.items():
            if size is not None:
                self._totals[name] = self._totals.get(name, 0) + size

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Excludes the block's time, such as a validation or a save. Synchronizes at both ends."""
        begin = _clock.now(self._device)
        try:
            yield
        finally:
            self._start += _clock.now(self._device) - max(begin, self._start)

    def read(self) -> Throughput:
        """Synchronizes with the GPU, and returns the rates since the last reset."""
        seconds = _clock.now(self._device) - self._start

        def rate(total: float) -> float:
            return total / seconds if total else 0.0

        hfu = rate(self._hardware_flops) / self._peak if self._peak else None
        return Throughput(
            self._steps,
            seconds,
            rate(self._hardware_flops),
            hfu,
            mfu=rate(self._model_flops) / self._peak if self._peak else None,
            hfu=hfu,
            **{f"{name}_per_second": rate(total) for name, total in self._totals.items()},
        )


def checked_peak(peak: Any) -> float | None:
    if isinstance(peak, str):
        raise ValueError(f'peak must be a number of FLOP/s or "auto", not {peak!r}')
    if peak is not None and _checks.real("peak", peak) == 0:
        raise ValueError("peak must be above 0")
    return peak


def _count_of(name: str, count: int | None) -> int | None:
    return None if count is None else _checks.integer(name, count)


def _flops_of(cost: Flops | float) -> tuple[float, float]:
    """Returns the FLOPs without and with checkpoint recomputation."""
    if isinstance(cost, Flops):
        return cost.model_flops, cost.hardware_flops
    flops = _checks.real("the FLOPs of a step", cost)
    return flops, flops
