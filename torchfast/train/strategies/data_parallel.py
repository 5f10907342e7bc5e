"""DDP, with each rank's gradient weighted by its share of the samples."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from torchfast import _ranks
from torchfast.loop import data_parallel
from torchfast.train.batches import Batch
from torchfast.train.strategies.base import Criterion, Share, Stopwatch, Strategy


class DataParallel(Strategy):
    """A rank without samples runs a stand-in at weight 0. Unlike DDP's `join`, that keeps its
    optimizer and its average equal to the others'."""

    def place(self, example: Batch, costs: dict[str, int]) -> None:
        super().place(example, costs)
        if _ranks.world_size() > 1 and self._has_common_weights():
            self._runner = data_parallel(
                self.module, find_unused_parameters=self.desc.find_unused_parameters
            )

    def _has_common_weights(self) -> bool:
        return any(parameter.requires_grad for parameter in self.module.parameters())

    def shares(self, batches: Iterator[Batch], are_own: bool) -> Iterator[Share]:
        if _ranks.world_size() == 1:
            yield from super().shares(batches, are_own)
        elif not are_own:
            for batch in batches:
                part = batch.part(_ranks.rank(), _ranks.world_size())
                yield Share(part if part.size else self._example, part.size, batch.size)
        else:
            while True:
                own = next(batches, None)
                size = own.size if own else 0
                if not (total := int(_ranks.total(size)[0])):
                    return
                yield Share(own or self._example, size, total)

    def run(self, share: Share, criterion: Criterion, watch: Stopwatch) -> dict[str, Any]:
        if share.size:
            return super().run(share, criterion, watch)
        with ExitStack() as stack:
            for buffer in self.module.buffers():
                stack.callback(buffer.data.copy_, buffer.clone())
            for parameter in self._sparse_weights():  # rows with a gradient of 0 would be stepped
                stack.enter_context(parameter.register_hook(torch.zeros_like))
            return super().run(share, criterion, watch)

    def _sparse_weights(self) -> list[Any]:
        modules: list[Any] = list(self.module.modules())
        return [
            m.weight
            for m in modules
            if getattr(m, "sparse", False) is True and m.weight.requires_grad
        ]

    def _backward(self, loss: Tensor, share: Share) -> None:
        weight = share.size * _ranks.world_size() / share.total  # DDP then takes the mean
        (loss if weight == 1 else loss * weight).backward()
