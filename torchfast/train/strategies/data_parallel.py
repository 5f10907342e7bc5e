"""DDP, with each rank's gradient weighted by its share of the samples."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchfast.common import _ranks
from torchfast.common._contents import sparse_tables
from torchfast.loop import data_parallel
from torchfast.train.batches import Batch
from torchfast.train.strategies.base import Backward, Criterion, Share, Stopwatch, Strategy


class DataParallel(Strategy):
    """Trains with DistributedDataParallel, weighting each rank's gradient by its number of samples.

    A rank without samples runs a dummy batch at weight 0. Unlike DDP's `join`, that keeps its
    optimizer and its EMA equal to the other ranks'.
    """

    def _distribute(self) -> nn.Module:
        module = super()._distribute()
        if _ranks.world_size() == 1 or not self._has_common_weights():
            return module
        return data_parallel(module, find_unused_parameters=self.desc.find_unused_parameters)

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

    def run(
        self, share: Share, criterion: Criterion, watch: Stopwatch, backward: Backward | None
    ) -> dict[str, Any]:
        with ExitStack() as stack:
            if backward and not backward.is_last:
                stack.enter_context(self._without_exchange())
            if not share.size:  # the dummy batch must leave no trace
                for buffer in self.module.buffers():
                    stack.callback(buffer.data.copy_, buffer.clone())
                for weight in self._sparse_weights():  # rows with a gradient of 0 would be stepped
                    stack.enter_context(weight.register_hook(torch.zeros_like))
            return super().run(share, criterion, watch, backward)

    def _without_exchange(self) -> AbstractContextManager[Any]:
        ddp = self._runner
        return ddp.no_sync() if isinstance(ddp, DistributedDataParallel) else nullcontext()

    def _sparse_weights(self) -> list[Any]:
        return [table.weight for table in sparse_tables(self.module)]

    def _replicas(self) -> int:
        return _ranks.world_size()
