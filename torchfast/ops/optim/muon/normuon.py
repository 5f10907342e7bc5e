"""NorMuon (Li et al. 2025): each output's row of the orthogonalised update gets the same size.

The state is a moving average of each row's mean square. It is small, so all ranks that share a
matrix keep the whole of it, and no checkpoint depends on which rank owns the matrix.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _sharding
from torchfast.ops.optim.moments import compute_dtype
from torchfast.ops.optim.muon.rounds import Item, Round
from torchfast.ops.optim.muon.spread import part_in
from torchfast.ops.optim.rules.muon import MatrixOptions

KEY = "row_exp_avg_sq"
_FLOOR = 1e-10


def state_shape(shape: torch.Size, options: MatrixOptions) -> torch.Size:
    inputs = options.input_axes(len(shape))
    return torch.Size(1 if axis in inputs else size for axis, size in enumerate(shape))


def new_state(parameter: Any, options: MatrixOptions) -> Tensor:
    weights, first = _sharding.local(parameter), options.stack_axes(parameter.ndim)
    shape = state_shape(parameter.shape, options)
    state = weights.new_zeros(
        (*weights.shape[:first], *shape[first:]), dtype=compute_dtype(weights)
    )
    if not _sharding.is_sharded(parameter):
        return state
    from torch.distributed.tensor import DTensor, Replicate

    placements = [
        p if getattr(p, "dim", first) < first else Replicate() for p in parameter.placements
    ]
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(state, parameter.device_mesh, placements, shape=shape, stride=stride)


class RowNormalizer:
    """Applies NorMuon's normalisation, in place, to the orthogonalised updates of the group `work`.

    Each row is divided by the root of the moving average of its mean square, and each matrix then
    regains its Frobenius norm. `states` has this rank's moving averages by parameter index.
    """

    def __init__(self, work: Round, states: Mapping[int, Tensor]) -> None:
        self._items = [item for item in work.items if item.number in states]
        self._slots, self._states = work.slots, states
        sizes = [states[item.number].numel() for item in self._items]
        self._flat = next(iter(work.slots.values())).new_zeros(sum(sizes))
        self._squares = [
            block.view_as(states[item.number])
            for item, block in zip(
                self._items, self._flat.split(sizes) if sizes else (), strict=True
            )
        ]

    def __call__(self, gradients: list[Any], is_skipped: Tensor) -> None:
        if not self._items:
            return
        self._flat.zero_()
        for item, squares in zip(self._items, self._squares, strict=True):
            slot, axes = self._slots[item.number], item.matrices.options.input_axes(squares.ndim)
            _own_rows(squares, item).copy_(torch.linalg.vector_norm(slot, 2, axes, True).square_())
        if (spread := self._items[0].spread) and spread.device_type:
            _sharding.all_reduce_(self._flat, [(spread.group, spread.device_type)], "SUM")
        for item, squares in zip(self._items, self._squares, strict=True):
            if gradients[item.number] is not None:
                factors = self._factors(item, squares, is_skipped.to(squares.device).bool())
                self._slots[item.number].mul_(_own_rows(factors, item))

    def _factors(self, item: Item, squares: Tensor, is_skipped: Tensor) -> Tensor:
        matrices, state = item.matrices, self._states[item.number]
        options: Any = matrices.options
        means = squares / (matrices.elements // squares.numel())
        state.copy_(torch.where(is_skipped, state, state.lerp(means, 1 - options.normuon_beta)))
        factors = state.clamp(min=_FLOOR).rsqrt_().contiguous()

        # Each matrix, or each part of its outputs, gets its Frobenius norm back.
        sides = (1, -1) if options.transposed else (-1, 1)
        stacks = (each.view(matrices.depth, *sides) for each in (factors, squares))
        splits_outputs = options.split_dim == options.transposed
        parts = (matrices.parts_of(each) if splits_outputs else [each] for each in stacks)
        for own, old in zip(*parts, strict=True):
            axes = list(range(1, own.ndim))
            new = (old * own.square()).sum(axes, keepdim=True).clamp_(min=_FLOOR)
            own.mul_((old.sum(axes, keepdim=True) / new).sqrt_())
        return factors


def _own_rows(rows: Tensor, item: Item) -> Tensor:
    if not (item.spread and item.spread.boxes):
        return rows
    box, inputs = item.spread.boxes[item.spread.rank], item.matrices.options.input_axes(rows.ndim)
    ranges = enumerate(box, rows.ndim - len(box))
    return part_in(rows, tuple(slice(None) if axis in inputs else own for axis, own in ranges))
