"""Tensors as functions of their coordinates, which can be evaluated one block at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# One tensor of coordinates for each axis. They broadcast against each other, like an open grid.
Coordinates = Sequence[Tensor]

_CPU = torch.device("cpu")
_ORIGIN = torch.zeros(1, dtype=torch.int64, device=_CPU)


class Formula(NamedTuple):
    at: Callable[[Coordinates], Tensor]  # the result broadcasts to the shape of the coordinates
    operations: int = 1


class Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)


class Broadcast:
    """A function that returns an operand's elements at coordinates of the broadcast result.

    `formula` computes the operand's elements from its own coordinates, and `shape` is its shape.
    """

    def __init__(self, formula: Formula, shape: Sequence[int]) -> None:
        self._at, self._shape = formula.at, shape

    def __call__(self, at: Coordinates) -> Tensor:
        own = zip(at[len(at) - len(self._shape) :], self._shape, strict=True)
        return self._at([each if size > 1 else _ORIGIN for each, size in own])


def grid(*ranges: range) -> Coordinates:
    return [
        torch.arange(each.start, each.stop, device=_CPU).view(-1, *[1] * (len(ranges) - 1 - axis))
        for axis, each in enumerate(ranges)
    ]


def without_repeats(tensor: Tensor) -> Tensor:
    """The tensor with each expanded axis cut back to one element."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def evaluated(formula: Formula, shape: Sequence[int]) -> Tensor:
    values = formula.at(grid(*map(range, shape)))
    return values.expand(*shape).contiguous() if shape else values.reshape(())


def from_tensor(real: Tensor) -> Formula:
    def at(coordinates: Coordinates) -> Tensor:
        axes = zip(coordinates, real.shape, real.stride(), strict=True)
        return real[tuple(c if size > 1 and stride else _ORIGIN for c, size, stride in axes)].cpu()

    return Formula(at)


def on_first_use(compute: Callable[[], Tensor], operations: int) -> Formula:
    stored = functools.cache(lambda: from_tensor(compute()))
    return Formula(lambda at: stored().at(at), operations)


def through_view(formula: Formula, base: Layout, view: Layout) -> Formula:
    """Returns the `Formula` (a function from coordinates to elements) of a view of a tensor.

    `formula` is that of the viewed tensor. `base` and `view` are the shapes, strides and offsets of
    the two.
    """
    if view == base:
        return formula
    moving = [(axis, stride) for axis, stride in enumerate(view.strides) if view.shape[axis] > 1]

    def base_coordinate(at: Coordinates, size: int, step: int) -> Tensor:
        """Maps the view's coordinates `at` to those on the base's axis of `size` and stride `step`.

        This is (storage position // step) % size, without the view's axes that cannot change it.
        Leaving them out keeps coordinates as small as a row or a column, instead of a block.
        """
        if size == 1 or step == 0:
            return _ORIGIN
        terms = [(axis, stride) for axis, stride in moving if stride % (step * size)]
        finer = [(axis, stride) for axis, stride in terms if stride % step]
        if view.offset % step + sum((view.shape[a] - 1) * stride for a, stride in finer) < step:
            terms = [term for term in terms if term not in finer]
        position = sum((at[axis] * stride for axis, stride in terms), _ORIGIN + view.offset)
        return position // step % size

    def at(coordinates: Coordinates) -> Tensor:
        axes = zip(base.shape, base.strides, strict=True)
        values = formula.at([base_coordinate(coordinates, *axis) for axis in axes])
        return values if view.shape else values.reshape(())

    return Formula(at, formula.operations + 1)


def after_patch(before: Formula, base: Layout, written: Formula, view: Layout) -> Formula | None:
    """Returns a tensor's `Formula` (a function from coordinates to elements) after a slice write.

    `before` and `base` are the tensor's old formula and its layout; `written` and `view` are those
    of the slice. Returns None if `view` is not a rectangular part of the tensor.
    """
    axes = {step: axis for axis, step in enumerate(base.strides) if base.shape[axis] > 1}
    lengths = {step: size for size, step in zip(view.shape, view.strides, strict=True) if size > 1}
    starts = {step: view.offset // step % base.shape[axis] for step, axis in axes.items() if step}
    if len(lengths) < sum(size > 1 for size in view.shape) or not all(
        step in starts and starts[step] + length <= base.shape[axes[step]]
        for step, length in lengths.items()
    ):
        return None

    def at(coordinates: Coordinates) -> Tensor:
        local = {step: coordinates[axes[step]] - start for step, start in starts.items()}
        inside = [(c >= 0) & (c < lengths.get(step, 1)) for step, c in local.items()]
        if not all(each.any() for each in inside):
            return before.at(coordinates)
        own = [
            local[step].clamp(0, size - 1) if size > 1 else _ORIGIN
            for size, step in zip(view.shape, view.strides, strict=True)
        ]
        is_inside = functools.reduce(torch.logical_and, inside)
        return torch.where(is_inside, written.at(own), before.at(coordinates))

    return Formula(at, before.operations + written.operations)
