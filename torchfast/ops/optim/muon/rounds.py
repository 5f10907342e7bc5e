"""Divides Muon's parameters into rounds that fit the scratch memory, and among the ranks.

In a round, each parameter's direction is written into its *slot*. One rank, its owner, gets the
whole of it and orthogonalises it, and the result comes back into the slots.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchfast.ops.optim.moments import compute_dtype
from torchfast.ops.optim.muon import batches
from torchfast.ops.optim.muon.exchange import all_to_all_calls, cut
from torchfast.ops.optim.muon.iteration import Call
from torchfast.ops.optim.muon.matrices import Matrices, matrices_of
from torchfast.ops.optim.muon.spread import Spread
from torchfast.ops.optim.rules.muon import MatrixOptions

# A device, a dtype, and a purpose for which one tensor of scratch memory is kept.
ScratchKey = tuple[torch.device, torch.dtype, str]


class Item(NamedTuple):
    number: int  # among the step's parameters
    weights: Tensor  # as far as this rank holds them
    shape: torch.Size  # of what its owner gets
    matrices: Matrices
    spread: Spread | None


def item_of(
    number: int, weights: Tensor, options: MatrixOptions, spread: Spread | None, name: str
) -> Item:
    sizes = spread.sizes if spread else ()
    shape = torch.Size([*weights.shape[: weights.ndim - len(sizes)], *sizes])
    return Item(number, weights, shape, matrices_of(shape, options, weights, name), spread)


def divide(items: list[Item]) -> Iterator["Round"]:
    """Groups Muon's parameters into rounds that fit the scratch memory, and assigns them to ranks.

    The costliest remaining parameter goes to the rank with the least work. When that rank has no
    more room, a new round begins.
    """
    alike = defaultdict(list)
    for item in sorted(items, key=lambda item: -item.matrices.cost):
        spread, dtype = item.spread, compute_dtype(item.weights)
        sent = item.matrices.product_dtype if spread and spread.boxes else None
        alike[item.weights.device, dtype, spread and spread[:3], sent].append(item)
    for (_, dtype, group, _), members in alike.items():
        ranks = range(group[2] if group else 1)
        owned: list[list[Item]] = [[] for _ in ranks]
        work, elements = [0 for _ in ranks], [0 for _ in ranks]
        for item in members:
            rank, room = work.index(min(work)), item.matrices.options.scratch_bytes // 2
            if owned[rank] and (elements[rank] + item.matrices.elements) * dtype.itemsize > room:
                yield Round(owned)
                owned, work, elements = [[] for _ in ranks], [0 for _ in ranks], [0 for _ in ranks]
            owned[rank].append(item)
            work[rank] += item.matrices.cost
            elements[rank] += item.matrices.elements
        yield Round(owned)


def scratch_sizes(rounds: list["Round"]) -> dict[ScratchKey, int]:
    """Returns the number of elements of each of Muon's scratch tensors, by device, dtype and use.

    The `rounds`, groups of parameters, run one after the other, so each size is their maximum.
    """
    sizes: dict[ScratchKey, int] = defaultdict(int)
    for key, size in (need for each in rounds for need in each.needs()):
        sizes[key] = max(sizes[key], size)
    return sizes


class Round:
    """A group of Muon's parameters whose updates are in the scratch memory at the same time.

    `owned` lists, for each rank, the parameters that it orthogonalises. `needs` tells how much
    scratch memory the group takes, and `bind` then sets up its views and calls in that memory.

    Attributes:
        items: The parameters.
        slots: By parameter index, the view of the scratch memory that holds this rank's update.
        before, after: The calls that move the updates to the ranks that orthogonalise them, and
            back.
        products: For each batch on this rank, its parameter indices and its Newton-Schulz calls.
    """

    def __init__(self, owned: list[list[Item]]) -> None:
        self._owned = [sorted(each, key=lambda item: str(item.matrices)) for each in owned]
        self.items = [item for each in self._owned for item in each]
        first = self.items[0]
        self._spread, self._device = first.spread, first.weights.device
        self._rank = first.spread.rank if first.spread else 0
        self._is_sharded = first.spread is not None and bool(first.spread.boxes)
        self._key = self._device, compute_dtype(first.weights), "directions"
        product_dtype = first.matrices.product_dtype
        sent = product_dtype if product_dtype.itemsize == 2 else self._key[1]
        self._exchange_key = self._device, sent, "exchange"
        self._mine = self._owned[self._rank]
        self._whole = sum(item.matrices.elements for item in self._mine)
        self._sizes = [sum(item.weights.numel() for item in each) for each in self._owned]
        self._batches = list(batches.divide([(item.number, item.matrices) for item in self._mine]))
        if not self._is_sharded:  # an all-gather takes as much from each rank
            self._sizes = [max(self._sizes)] * len(owned)

    def needs(self) -> Iterator[tuple[ScratchKey, int]]:
        yield self._key, sum(self._sizes) + self._whole * self._is_sharded
        if self._is_sharded:
            is_cast = self._exchange_key[1] != self._key[1]
            yield self._exchange_key, self._whole + sum(self._sizes) * is_cast
        for batch in self._batches:
            yield self._workspace_key(batch), sum(piece.workspace_elements for piece in batch)

    def bind(self, scratch: Mapping[ScratchKey, Tensor]) -> None:
        local, rest = scratch[self._key].tensor_split([sum(self._sizes)])
        segments = local.split(self._sizes)
        self.slots = {
            item.number: self._slot(item, block)
            for items, segment in zip(self._owned, segments, strict=True)
            for item, block in zip(
                items, cut(segment, [i.weights.numel() for i in items]), strict=True
            )
        }
        self.before: list[Call] = []
        self.after: list[Call] = []
        whole = segments[self._rank]
        if self._spread and self._is_sharded:
            blocks = cut(whole := rest[: self._whole], [i.matrices.elements for i in self._mine])
            wholes: Any = [
                (b.view(i.shape), i.spread) for b, i in zip(blocks, self._mine, strict=True)
            ]
            slots = [[self.slots[item.number] for item in items] for items in self._owned]
            self.before, self.after = all_to_all_calls(
                local, slots, wholes, self._spread, scratch[self._exchange_key]
            )
        elif self._spread:
            self.after.append(partial(dist.all_gather, list(segments), whole, self._spread.group))

        self.products = [
            (
                [n for piece in batch for n in piece.numbers],
                batches.calls(batch, whole, scratch[self._workspace_key(batch)]),
            )
            for batch in self._batches
        ]

    def _workspace_key(self, batch: list[batches.Piece]) -> ScratchKey:
        return self._device, batch[0].matrices.product_dtype, "workspace"

    def _slot(self, item: Item, block: Tensor) -> Tensor:
        """Returns the flat scratch memory `block` viewed in the shape of the parameter `item`.

        An unsharded channels-last convolution weight keeps its strides, since the order of a
        matrix's columns does not matter to Muon.
        """
        weights, options = item.weights, item.matrices.options
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(weights.ndim)
        is_filter = not (options.stacked or options.split_dim) and options.row_axes == 1
        may_reorder = is_filter and not self._is_sharded
        if layout and may_reorder and weights.is_contiguous(memory_format=layout):
            return block.as_strided(weights.shape, weights.stride())
        return block.view(weights.shape)
