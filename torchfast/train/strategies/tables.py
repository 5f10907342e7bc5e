"""Embedding tables that are too large for one GPU: kept on the host, or sharded by row."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from torchfast.common import _ranks
from torchfast.common._internals import leave_out_of_ddp, tree_map_only
from torchfast.train.batches import Batch
from torchfast.train.hooks.tables import TABLES, tables_of
from torchfast.train.optimizers import optimizers_in
from torchfast.train.strategies.base import Backward, Criterion, Share, Stopwatch, Strategy
from torchfast.train.strategies.data_parallel import DataParallel


def _untied_tables(model: nn.Module) -> dict[str, Any]:
    tables = tables_of(model)
    for name, table in tables.items():
        if sum(any(p is table.weight for p in m.parameters(False)) for m in model.modules()) != 1:
            raise ValueError(
                f"the weight of {name} is tied or computed, so it cannot be sharded "
                "or kept on the CPU"
            )
    return tables


class HostTables(Strategy):
    def place(self, example: Batch, costs: dict[str, int]) -> None:
        tables = set(_untied_tables(self.module).values())
        weights = {table: table._parameters.pop("weight") for table in tables}  # `to` skips them
        super().place(example, costs)
        for table, weight in weights.items():
            weight.data, table.weight = weight.data.cpu(), weight
            table.register_forward_pre_hook(_to_host, with_kwargs=True)
            table.register_forward_hook(partial(_to_device, self.device))


def _to_host(table: nn.Module, args: Any, kwargs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, (args, kwargs))


def _to_device(device: torch.device, table: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output.to(device)


class ShardedTables(DataParallel):
    """Data-parallel training in which the embedding tables are sharded by row across the ranks.

    Each rank holds a contiguous range of rows, as with DTensor's `Shard(0)`, and lookups are
    all-to-all exchanges of the rows in use. The weight is a plain tensor, since DTensor's own
    embedding gives every rank a dense gradient of the whole table, and has no EmbeddingBag.
    """

    def place(self, example: Batch, costs: dict[str, int]) -> None:
        tables = _untied_tables(self.module)
        self._tables = (
            {f"{name}.weight".lstrip("."): table for name, table in tables.items()}
            if _ranks.world_size() > 1
            else {}
        )
        for name, table in self._tables.items():
            is_plain = any(type(table).forward is kind.forward for kind in TABLES)
            if not is_plain or table.max_norm or table.scale_grad_by_freq:
                raise ValueError(
                    f"{name} cannot be sharded with max_norm, scale_grad_by_freq or its own forward"
                )
            weight, start = table.weight, _ranks.rank() * _rows_each(table)
            states = (each.state.get(weight, {}) for each in optimizers_in(self.job.optimizer))
            tensors = (value for state in states for value in state.values())
            for tensor in {
                weight,
                *(t for t in tensors if getattr(t, "shape", ()) == weight.shape),
            }:
                tensor.data = tensor.data[start : start + _rows_each(table)].clone()
            table.forward, table.is_idle = partial(_look_up, table), False
        leave_out_of_ddp(self.module, list(self._tables))
        super().place(example, costs)
        if self._tables:
            self.splits_weights = self.hides_gradients = True
            self._mesh = dist.DeviceMesh.from_group(dist.group.WORLD, self.device.type)  # type: ignore[arg-type]

    def is_split(self, parameter: Tensor) -> bool:
        return any(parameter is table.weight for table in self._tables.values())

    def _has_common_weights(self) -> bool:
        return any(
            p.requires_grad for n, p in self.module.named_parameters() if n not in self._tables
        )

    def _sparse_weights(self) -> list[Any]:
        return []

    def run(
        self, share: Share, criterion: Criterion, watch: Stopwatch, backward: Backward | None
    ) -> dict[str, Any]:
        with ExitStack() as stack:
            for name, table in self._tables.items():
                table.is_idle, vars(table)["weight"] = (
                    not share.size,
                    _ShardGuard(name, table.weight),
                )
                stack.callback(vars(table).pop, "weight")
            return super().run(share, criterion, watch, backward)

    def stored(self, name: str, tensor: Tensor) -> tuple[Tensor, bool]:
        from torch.distributed.tensor import DTensor, Shard

        table = self._tables.get(name)
        if table is None or tensor.ndim < 2:
            return super().stored(name, tensor)
        shape = torch.Size([table.num_embeddings, table.embedding_dim])
        return DTensor.from_local(
            tensor, self._mesh, [Shard(0)], shape=shape, stride=(shape[1], 1)
        ), True


class _ShardGuard:
    """Replaces a sharded weight during the forward pass, and raises if the model reads it."""

    def __init__(self, name: str, shard: Tensor) -> None:
        self.name, self.shard, self.dtype, self.device = name, shard, shard.dtype, shard.device

    def _refuse(self, *_: Any) -> Any:
        raise ValueError(
            f"the model reads {self.name}, which is sharded between the workers; look its rows up "
            "instead, by calling the embedding module"
        )

    __getattr__ = __getitem__ = __add__ = __mul__ = _refuse

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tree_map_only(cls, cls._refuse, (args, kwargs))


def _rows_each(table: Any) -> int:
    return -(-table.num_embeddings // _ranks.world_size())


def _exchange(sent: Tensor, sizes_out: list[int], sizes_in: list[int]) -> Tensor:
    device = _ranks.transfer_device(sent.device)
    received = sent.new_empty(sum(sizes_in), *sent.shape[1:], device=device)
    dist.all_to_all_single(received, sent.to(device).contiguous(), sizes_in, sizes_out)
    return received.to(sent.device)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sizes_out: list[int], sizes_in: list[int]) -> Tensor:
        ctx.sizes = sizes_in, sizes_out
        return _exchange(rows, sizes_out, sizes_in)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _exchange(gradient, *ctx.sizes) / _ranks.world_size(), None, None  # a mean, as DDP's


def _look_up(
    table: Any,
    input: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
) -> Tensor:
    ids, places = input.long().unique(return_inverse=True)
    if len(ids) and not 0 <= ids[0] <= ids[-1] < table.num_embeddings:
        raise IndexError(
            f"the ids {int(ids[0])} to {int(ids[-1])} are out of range for a table "
            f"of {table.num_embeddings} rows"
        )
    each, ones = _rows_each(table), [1] * _ranks.world_size()
    wanted = ids[:0] if table.is_idle else ids
    counts = torch.bincount(wanted // each, minlength=len(ones))
    sizes = counts.tolist(), _exchange(counts, ones, ones).tolist()
    asked, padding = _exchange(wanted, *sizes) % each, table.padding_idx
    is_here = padding is not None and padding // each == _ranks.rank()
    found = F.embedding(
        asked, table.weight.shard, padding % each if is_here else None, sparse=table.sparse
    )
    rows = _Exchange.apply(found, *sizes[::-1])
    if table.is_idle:
        rows = F.pad(rows, (0, 0, 0, len(ids)), value=1)
    if isinstance(table, nn.Embedding):
        return F.embedding(places, rows)
    return F.embedding_bag(
        places,
        rows,
        offsets,
        mode=table.mode,
        per_sample_weights=per_sample_weights,
        include_last_offset=table.include_last_offset,
        padding_idx=int(ids.eq(padding).nonzero())
        if padding is not None and padding in ids
        else None,
    )
