"""Which matrices a parameter consists of."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchfast.ops.optim.muon import iteration
from torchfast.ops.optim.rules.muon import MatrixOptions

# For each `adjust_lr_fn`, the factor of the learning rate for a matrix with that many outputs
# and inputs.
LR_FACTORS = {
    None: lambda outputs, inputs: math.sqrt(max(1, outputs / inputs)),
    "original": lambda outputs, inputs: math.sqrt(max(1, outputs / inputs)),
    "match_rms_adamw": lambda outputs, inputs: 0.2 * math.sqrt(max(outputs, inputs)),
    "spectral_unclamped": lambda outputs, inputs: math.sqrt(outputs / inputs),
}


class Matrices(NamedTuple):
    """How Muon views a parameter: as `depth` matrices of `rows` x `columns`, possibly split.

    Parameters with equal descriptions are orthogonalised together.
    """

    depth: int
    rows: int
    columns: int
    parts: tuple[int, ...]  # the lengths into which each is split along `options.split_dim`
    repeats: int  # how often the parts take turns; more than once if they are interleaved
    options: MatrixOptions
    product_dtype: torch.dtype

    @property
    def elements(self) -> int:
        return self.depth * self.rows * self.columns

    @property
    def part_shapes(self) -> list[tuple[int, int]]:
        by_rows, lengths = self.options.split_dim == 0, (n * self.repeats for n in self.parts)
        return [(n, self.columns) if by_rows else (self.rows, n) for n in lengths]

    def parts_of(self, stack: Tensor) -> tuple[Tensor, ...]:
        """Splits a [matrices, rows, columns] tensor into the views that Muon orthogonalises apart.

        Examples are the Q, K and V of a fused weight. Interleaved parts get one more axis.
        """
        axis = 1 + self.options.split_dim
        if self.repeats > 1:
            stack, axis = stack.unflatten(axis, (self.repeats, -1)), axis + 1
        return stack.split_with_sizes(self.parts, axis)

    def lr_factor(self, part: int) -> float:
        rows, columns = self.part_shapes[part]
        sides = (columns, rows) if self.options.transposed else (rows, columns)
        return LR_FACTORS[self.options.adjust_lr_fn](*sides)

    @property
    def cost(self) -> int:
        return self.depth * sum(iteration.cost(*shape) for shape in self.part_shapes)


def matrices_of(shape: torch.Size, options: MatrixOptions, weights: Tensor, name: str) -> Matrices:
    """Describes the matrices that Muon orthogonalises in a parameter of the given `shape`.

    By default, a convolution weight's axes after the first are flattened. `weights` gives the dtype
    and device. If the parameter does not fit `options`, a ValueError cites it by `name`.
    """
    if len(shape) < 2 or not weights.is_floating_point():
        raise ValueError(
            f"Muon needs real matrices, but {name} is {weights.dtype} of shape {tuple(shape)}. Put "
            'it in a group with "rule": "adamw", as muon_groups(model) does'
        )
    middle = (first := options.stack_axes(len(shape))) + options.row_axes
    if middle >= len(shape):
        raise ValueError(f"row_axes={options.row_axes} leaves {name} no axis for its columns")
    count, sides = shape[:first].numel(), (shape[first:middle].numel(), shape[middle:].numel())
    length, split = sides[options.split_dim], options.split
    if isinstance(split, int):
        parts = (1 if options.interleaved else length // split,) * split
    else:
        parts = split
    repeats = length // sum(parts) if options.interleaved else 1
    if sum(parts) * repeats != length:
        what = ("rows", "columns")[options.split_dim]
        raise ValueError(f"{name} has {length} {what}, which cannot be split into {split}")
    dtype = iteration.product_dtype(options, weights)
    return Matrices(count, *sides, parts, repeats, options, dtype)
