"""Workers that step one shared model, without locks and without waiting (Niu et al., 2011)."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfast import ModelEMA
from torchfast.common import _ranks
from torchfast.common._contents import all_tensors
from torchfast.train.batches import Batch
from torchfast.train.desc import TrainerDesc
from torchfast.train.strategies.base import Share, Strategy


def tensors_to_share(model: nn.Module, ema: ModelEMA | None, counts: list[Tensor]) -> list[Tensor]:
    return [*all_tensors(model), *(all_tensors(ema.ema) if ema else ()), *counts]


class Shared(NamedTuple):
    tensors: list[Tensor]
    updates: Tensor  # of the one EMA
    lock: Any  # for the EMA and the counters; the weights have none

    @classmethod
    def of(cls, tensors: list[Tensor]) -> "Shared":
        *copies, updates = (
            t.detach().to("cpu", copy=True).share_memory_() for t in (*tensors, torch.tensor(0))
        )
        return cls(copies, updates, torch.multiprocessing.get_context("spawn").Lock())


class Hogwild(Strategy):
    _shared: Shared | None = None

    @staticmethod
    def device_of(desc: TrainerDesc, local_rank: int) -> torch.device:
        return torch.device("cpu")

    def use_shared_memory(self, shared: Shared, own: list[Tensor]) -> None:
        self._shared, self.lock = shared, shared.lock
        for tensor, common in zip(own, shared.tensors, strict=True):
            tensor.data = common

    def shares(self, batches: Iterator[Batch], are_own: bool) -> Iterator[Share]:
        own = batches if are_own else islice(batches, _ranks.rank(), None, _ranks.world_size())
        return super().shares(own, True)

    @contextmanager
    def averaged(self, ema: ModelEMA) -> Iterator[None]:
        """Rank 0 loads the average into the shared weights, while the others wait at a barrier."""
        with ema.applied() if _ranks.rank() == 0 else nullcontext():
            _ranks.total(0)
            yield
        _ranks.total(0)

    def average(self, ema: ModelEMA) -> None:
        if self._shared is None:
            return ema.update()
        with self.lock:  # this worker's own count is ahead only just after a resume
            ema.updates = max(ema.updates, int(self._shared.updates))
            ema.update()
            self._shared.updates.fill_(ema.updates)
