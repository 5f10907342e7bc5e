"""The speed of a run, and its progress bar."""

import time
from contextlib import suppress
from typing import Any

from torchfast.common import _clock, _ranks
from torchfast.common._progress import progress_bar
from torchfast.train.assembly import Parts
from torchfast.train.job import speed
from torchfast.train.strategies.base import Share


class Meter:
    """Times the training epochs, without validation and the checkpoints between them."""

    def __init__(self, parts: Parts) -> None:
        self._parts, data = parts, parts.strategy.job.data
        self._bar = progress_bar(parts.desc.progress and _ranks.rank() == 0)
        # Under hogwild, each worker counts alone.
        self._async_workers = _ranks.world_size() if parts.strategy.lock else 1
        self._batches = None
        with suppress(TypeError):  # the data has no length
            self._batches = None if parts.data.is_own else -(-len(data) // self._async_workers)
        self._task = self._bar.add_task("")
        self._samples, self._in_epoch, self._seconds = 0.0, 0, 0.0

    def __enter__(self) -> "Meter":
        self._bar.start()
        return self

    def __exit__(self, *error: Any) -> None:
        self._bar.stop()

    def begin_epoch(self, epoch: int, done: int) -> None:
        self._title = f"epoch {epoch + 1} of {self._parts.desc.epochs}"
        self._bar.reset(self._task, total=self._batches, completed=done, description=self._title)
        self._start, self._in_epoch = _clock.now(), 0

    def add(self, share: Share) -> None:
        self._in_epoch += share.total
        if not self._bar.disable:
            rate = self._in_epoch * self._async_workers / (time.perf_counter() - self._start)
            self._bar.update(
                self._task,
                advance=1,
                description=f"{self._title}, {speed(*self._with_flops(rate))}",
            )

    def end_epoch(self) -> None:
        self._samples += (
            _ranks.total(self._in_epoch)[0] if self._async_workers > 1 else self._in_epoch
        )
        self._seconds += _clock.now() - self._start

    def rates(self) -> tuple[float, float | None]:
        return self._with_flops(self._samples / self._seconds if self._seconds else 0.0)

    def _with_flops(self, rate: float) -> tuple[float, float | None]:
        each = self._parts.flops_per_sample
        return rate, None if each is None else rate * each
