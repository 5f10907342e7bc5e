"""Follows which axes of a weight lie along which axes of a tensor that is made from it."""

from typing import NamedTuple

from torch import Tensor

from torchfast.optim.grouping.roles import Layout


class Span(NamedTuple):
    """Where one axis of a weight lies in the storage of a tensor that is made from the weight.

    `size` positions along the weight's axis `axis` are `stride` elements apart there.
    """

    stride: int
    size: int
    axis: int


def spans_of(weight: Tensor) -> list[Span]:
    return [Span(weight.stride(axis), size, axis) for axis, size in enumerate(weight.shape)]


def along(spans: list[Span], view: Tensor, dim: int) -> list[Span]:
    """Returns the parts of a weight's axes that run along dimension `dim` of `view`.

    `spans` say where the weight's axes lie in the storage of `view`. The strides in the result are
    counted in steps along `dim`.
    """
    step, found = view.stride(dim), []
    for stride, size, axis in spans if step and view.shape[dim] > 1 else ():
        low, high = max(stride, step), min(stride * size, step * view.shape[dim])
        if high > low:
            found.append(Span(low // step, -(-high // low), axis))
    return found


def after_copy(
    spans: list[Span], source: Tensor, result: Tensor, dims: dict[int, int]
) -> list[Span]:
    """Returns where a weight's axes lie in the storage of `result`, which is copied from `source`.

    `spans` say where they lie in the storage of `source`, and `dims` maps the dimensions of
    `source` to those of `result`.
    """
    return [
        span._replace(stride=span.stride * result.stride(new))
        for old, new in dims.items()
        for span in along(spans, source, old)
    ]


def layout_of(weight: Tensor, inputs: set[int], outputs: set[int]) -> Layout | None:
    """Returns how to view `weight` as a matrix or a stack of matrices, or None if neither fits.

    `inputs` are the weight's axes that a matmul sums over, and `outputs` those that its result
    keeps.
    """
    if not (inputs and outputs) or inputs & outputs:
        return None
    batched = {axis for axis, size in enumerate(weight.shape) if size > 1} - inputs - outputs
    rows, columns = sorted((inputs, outputs), key=min)
    if not batched and max(rows) < min(columns):
        return Layout(False, max(rows) + 1, rows == inputs)
    last = weight.ndim - 1
    for own, other in ((last - 1, last), (last, last - 1)):  # further outputs, as heads, also stack
        if inputs == {own} and other in outputs:
            return Layout(True, 1, own < other)
    return None
