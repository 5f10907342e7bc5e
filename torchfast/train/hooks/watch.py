"""Hooks that log values, and that stop the run at a NaN."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common import _checks, _ranks
from torchfast.common._reach import leaves_in
from torchfast.train.hooks.base import ReadingHook, Step

log = logging.getLogger("torchfast.train")


class FetchHook(ReadingHook):
    """A training hook that logs named values, such as the loss, every `period` batches.

    `labels` maps each value's name to the text it is logged under. The line also has the mean time
    of each phase in `step.seconds`.
    """

    def __init__(self, model: nn.Module, labels: Mapping[str, str], period: int = 100) -> None:
        self._labels, self._period = labels, _checks.integer("period", period, 1)
        self._seconds, self._steps = Counter[str](), 0
        super().__init__(model, labels)

    def after_accumulation(self, step: Step) -> None:
        self.after_step(step)

    def _wants(self, step: Step) -> bool:
        return step.number % self._period == 0

    def after_step(self, step: Step) -> None:
        self._seconds.update(step.seconds)
        self._steps += 1
        if not self._wants(step):
            return
        parts = [
            f"{self._labels[name]} {_summary(value)}" for name, value in self._read(step).items()
        ]
        parts += [
            f"{name} {1e3 * total / self._steps:.2f} ms" for name, total in self._seconds.items()
        ]
        self._seconds, self._steps = Counter(), 0
        if parts:
            log.info("batch %d, rank %d: %s", step.number, _ranks.rank(), ", ".join(parts))


def _stored(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def _summary(value: Any) -> str:
    if not isinstance(value, Tensor):
        return str(value)[:80]
    mean = f"{_stored(value).detach().float().mean().item():.6g}"
    return mean if value.numel() == 1 else f"{mean} (mean of {tuple(value.shape)})"


class NanHook(ReadingHook):
    """Raises FloatingPointError before the step, on all ranks, if a value is NaN or infinite."""

    def after_accumulation(self, step: Step) -> None:
        self.before_step(step)

    def before_step(self, step: Step) -> None:
        bad = [
            name
            for name, value in self._read(step).items()
            if not all(map(_is_finite, leaves_in(value)))
        ]
        faults = [(_ranks.rank(), bad)]
        if step.lock is None and _ranks.total(len(bad))[0]:
            faults = list(enumerate(_ranks.gather(bad)))
        # A gradient is bad on every rank, so the rank with the most bad values is the source.
        rank, names = max(faults, key=lambda fault: len(fault[1]))
        if names:
            raise FloatingPointError(
                f"NaN or infinity in {', '.join(names)} at batch {step.number} on rank {rank}"
            )


def _is_finite(value: Any) -> bool:
    return not isinstance(value, Tensor | float) or bool(
        _stored(torch.as_tensor(value)).isfinite().all()
    )
