"""Follows which axes of a weight lie along which axes of a tensor that is made from it."""

from typing import NamedTuple

from torch import Tensor

from torchfast.optim.grouping.roles import Layout


class Span(NamedTuple):
    """`size` positions along an axis of the weight, which lie `stride` apart in a storage."""

    stride: int
    size: int
    axis: int


def spans_of(weight: Tensor) -> list[Span]:
    return [Span(weight.stride(axis), size, axis) for axis, size in enumerate(weight.shape)]


def along(spans: list[Span], view: Tensor, dim: int) -> list[Span]:
    """The spans along one dimension of a view, with their strides in that dimension's steps."""
    step, found = view.stride(dim), []
    for stride, size, axis in spans if step and view.shape[dim] > 1 else ():
        low, high = max(stride, step), min(stride * size, step * view.shape[dim])
        if high > low:
            found.append(Span(low // step, -(-high // low), axis))
    return found


def after_copy(
    spans: list[Span], source: Tensor, result: Tensor, dims: dict[int, int]
) -> list[Span]:
    """The spans in the result's storage. `dims` maps dimensions of the source to the result's."""
    return [
        span._replace(stride=span.stride * result.stride(new))
        for old, new in dims.items()
        for span in along(spans, source, old)
    ]


def layout_of(weight: Tensor, inputs: set[int], outputs: set[int]) -> Layout | None:
    """The matrix, given the axes that a product sums over and those that its result keeps."""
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
