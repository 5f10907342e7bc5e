"""FSDP2: each rank holds a shard of every parameter, of its optimizer state and of its average."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from torchfast.common import _ranks, _sharding
from torchfast.common._contents import sparse_tables
from torchfast.train.optimizers import replace_parameters
from torchfast.train.strategies.data_parallel import DataParallel


class FullySharded(DataParallel):
    def _distribute(self) -> nn.Module:
        """Shards the model block by block, so that it never has to fit on one device whole."""
        if sparse_tables(self.module):
            raise ValueError("fully_sharded cannot honour sparse gradients; use sharded_tables")
        if _ranks.world_size() == 1:
            return super()._distribute()
        from torch.distributed.fsdp import fully_shard

        mesh = dist.DeviceMesh.from_group(dist.group.WORLD, self.device.type)  # type: ignore[arg-type]
        unsharded = dict(self.module.named_parameters())
        uses = Counter(p for _, p in self.module.named_parameters(remove_duplicate=False))
        for block in (*_blocks_of(self.module, uses), self.module):
            fully_shard(block, mesh=mesh)
        shards = {unsharded[name]: shard for name, shard in self.module.named_parameters()}
        replace_parameters(self.job.optimizer, shards, _sharding.placed_like)
        self.splits_weights = True
        return self.module

    def is_split(self, parameter: Tensor) -> bool:
        return self.splits_weights

    @contextmanager
    def _without_exchange(self) -> Iterator[None]:
        root: Any = self.module
        if self.splits_weights:
            root.set_requires_gradient_sync(False)
        yield
        if self.splits_weights:
            root.set_requires_gradient_sync(True)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A context for validation that first broadcasts rank 0's buffers, and reshards on exit.

        DDP broadcasts the buffers too, and only those of rank 0 are saved.
        """
        for buffer in self.module.buffers() if self.splits_weights else ():
            dist.broadcast(sent := buffer.to(_ranks.transfer_device(buffer.device)).contiguous(), 0)
            buffer.copy_(sent)
        yield
        _sharding.reshard(self.module)

    def stored(self, name: str, tensor: Tensor) -> tuple[Tensor, bool]:
        return tensor, _sharding.is_sharded(tensor) or _ranks.rank() == 0


def _blocks_of(module: nn.Module, uses: Counter[Any]) -> Iterator[nn.Module]:
    """Yields the submodules to wrap in `fully_shard`: the non-leaf items of lists and Sequentials.

    An item is left out if it has no parameters, or shares one with a module outside it. `uses`
    counts how often each parameter occurs in the whole model.
    """
    for child in module.children():
        own = Counter(p for _, p in child.named_parameters(remove_duplicate=False))
        is_item = isinstance(module, nn.ModuleList | nn.Sequential)
        is_block = child._modules and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_item and is_block and own and all(uses[p] == count for p, count in own.items()):
            if isinstance(child, nn.Sequential):  # it may be a whole stage of blocks
                yield from _blocks_of(child, uses)
            yield child
        else:
            yield from _blocks_of(child, uses)
