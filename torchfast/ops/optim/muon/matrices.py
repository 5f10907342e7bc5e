"""Which matrices a parameter consists of, and which ranks hold them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfast.common import _sharding
from torchfast.ops.optim.muon import iteration
from torchfast.ops.optim.rules.muon import MatrixOptions

# For each `adjust_lr_fn`, the factor of the learning rate for a matrix of that many rows and
# columns.
LR_FACTORS = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


class Matrices(NamedTuple):
    """A parameter as a stack of `depth` matrices. Equal ones are orthogonalised together."""

    depth: int
    rows: int
    columns: int
    parts: tuple[int, ...]  # the lengths into which each is split along `options.split_dim`
    options: MatrixOptions
    product_dtype: torch.dtype

    @property
    def elements(self) -> int:
        return self.depth * self.rows * self.columns

    @property
    def part_shapes(self) -> list[tuple[int, int]]:
        by_rows = self.options.split_dim == 0
        return [(n, self.columns) if by_rows else (self.rows, n) for n in self.parts]

    @property
    def cost(self) -> int:
        return self.depth * sum(iteration.cost(*shape) for shape in self.part_shapes)


class Spread(NamedTuple):
    """The ranks that share the work on a parameter."""

    group: Any
    axis: int | None  # along which each holds a shard; None if each has the whole


def matrices_of(shape: torch.Size, options: MatrixOptions, weights: Tensor, name: str) -> Matrices:
    """A filter's axes after the first are flattened. It raises if the options do not fit."""
    if len(shape) < 2 or not weights.is_floating_point():
        raise ValueError(
            f"Muon needs real matrices, but {name} is {weights.dtype} of shape {tuple(shape)}. Put "
            'it in a group with "rule": "adamw", as muon_groups(model) does'
        )
    first = len(shape) - 2 if options.stacked else 0
    count, sides = shape[:first].numel(), (shape[first], shape[first + 1 :].numel())
    length, split = sides[options.split_dim], options.split
    parts = (length // split,) * split if isinstance(split, int) else split
    if sum(parts) != length:
        what = ("rows", "columns")[options.split_dim]
        raise ValueError(f"{name} has {length} {what}, which cannot be split into {split}")
    return Matrices(count, *sides, parts, options, iteration.product_dtype(options, weights))


def spread_of(parameter: Any, options: MatrixOptions, name: str) -> Spread | None:
    """None if this rank does all work on what it holds, as with its own experts of a stack."""
    stack_axes = parameter.ndim - 2 if options.stacked else 0
    placements = parameter.placements if _sharding.is_sharded(parameter) else ()
    cuts = [
        (mesh_axis, placement)
        for mesh_axis, placement in enumerate(placements)
        if not placement.is_replicate() and getattr(placement, "dim", math.inf) >= stack_axes
    ]
    if len(cuts) == 1 and type(cuts[0][1]).__name__ == "Shard":
        return Spread(parameter.device_mesh.get_group(cuts[0][0]), cuts[0][1].dim)
    if cuts:
        raise ValueError(
            f"Muon takes matrices that are sharded over one axis of a mesh, as FSDP2's are, but "
            f"{name} is placed as {placements}"
        )
    if options.distributed and not placements and torch.distributed.is_initialized():
        return Spread(torch.distributed.group.WORLD, None)
    return None
