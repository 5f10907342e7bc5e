"""Finds reshapes, squeezes and concats that keep channels apart only at a length of 0 or 1."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchfast.common._internals import named_arguments
from torchfast.fold.channels import Region
from torchfast.fold.record import RecordedStep, Value

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias"}
_REDUCTIONS = {"mean", "sum", "amax", "amin", "max", "min"}


def singleton_dim_ambiguity(region: Region, labels: Callable[[Value], Tensor]) -> str | None:
    """Returns why a BatchNorm fold may be wrong once an axis of length 0 or 1 grows, or None.

    `region` holds the recorded operations that the fold crosses, such as reshapes and `cat`.
    `labels` gives the channel of each element of a recorded tensor.
    """
    for step in region.passed:
        if step.name == "cat" and _has_empty_outside_input(step, region, labels):
            return "a concat has an input that is empty in the example"
        if step.name in _RESHAPES and _moves_singleton_across_channels(step, labels):
            return "a reshape keeps the channels apart only while an axis has length 1"
        if step.name == "squeeze" and _drops_an_axis_before_the_channels(step, labels):
            return "squeeze moves the channels only while an axis has length 1"
    return None


def _drops_an_axis_before_the_channels(
    step: RecordedStep, labels: Callable[[Value], Tensor]
) -> bool:
    source, given = step.inputs[0], named_arguments(*step.call).get("dim")
    rank = len(source.shape)
    axes = range(rank) if given is None else [given] if isinstance(given, int) else given
    first = min(_channel_axes(labels(source)), default=0)
    dropped = (axis % rank for axis in axes if source.shape[axis] == 1)
    return any(0 < axis < first and _can_grow(source, axis) for axis in dropped)


def _channel_axes(labels: Tensor) -> list[int]:
    """Returns the axes along which `labels`, a tensor of each element's channel index, varies."""
    long = (axis for axis, length in enumerate(labels.shape) if length > 1)
    return [axis for axis in long if (labels != labels.narrow(axis, 0, 1)).any()]


def _has_empty_outside_input(
    step: RecordedStep, region: Region, labels: Callable[[Value], Tensor]
) -> bool:
    """True if the recorded `cat` joins a non-channel axis, with an empty input not in `region`.

    `region` holds the tensors that a BatchNorm fold changes, and on other inputs the empty one may
    have elements. Along the channel axis it stays empty, since the next layer fixes the channel
    count.
    """
    if not any(0 in value.shape and value not in region.values for value in step.inputs):
        return False
    result = step.outputs[0]
    axis = named_arguments(*step.call).get("dim", 0) % len(result.shape)
    return axis not in _channel_axes(labels(result))


def _moves_singleton_across_channels(step: RecordedStep, labels: Callable[[Value], Tensor]) -> bool:
    """True if a reshape moves an axis of length 1 from one side of the channels to the other."""
    source, result = step.inputs[0], step.outputs[0]
    if 1 not in source.shape:
        return False
    old, new = _channel_axes(labels(source)), _channel_axes(labels(result))
    if not old or not new:
        return False
    old_sides = range(old[0]), range(old[-1] + 1, len(source.shape))
    new_sides = range(new[0]), range(new[-1] + 1, len(result.shape))
    requested = step.call[1][1]
    for here, there in ((0, 1), (1, 0)):
        can_grow = [a for a in old_sides[here] if source.shape[a] == 1 and _can_grow(source, a)]
        is_inferred_there = any(requested[axis] == -1 for axis in new_sides[there])
        leaves = len(new_sides[here]) < len(old_sides[here])
        arrives = len(new_sides[there]) > len(old_sides[there]) or is_inferred_there
        has_room_here = any(requested[axis] == -1 for axis in new_sides[here])
        if can_grow and leaves and arrives and not has_room_here:
            return True
    return False


def _can_grow(value: Value, axis: int) -> bool:
    """Whether an axis of length 1 of the recorded tensor `value` may be longer for other inputs.

    False if a reduction, a slice or `unsqueeze` has fixed its length, or the tensor is a constant.
    """
    pending, seen = [(value, axis)], set()
    while pending:
        value, axis = place = pending.pop()
        if place in seen or value.is_constant:
            continue
        seen.add(place)
        step, rank = value.source, len(value.shape)
        if step is None or not step.inputs:
            return True
        given = named_arguments(*step.call) if step.call else {}
        if step.name == "unsqueeze":
            if (added := given["dim"] % rank) != axis:
                pending.append((step.inputs[0], axis - (added < axis)))
        elif step.name == "slice" and given["dim"] % rank == axis and _is_one_index(given):
            continue
        elif step.is_move or any(len(each.shape) != rank for each in step.inputs[:1]):
            return True
        elif axis not in _reduced_axes(step, given, rank):
            pending += [(each, axis) for each in step.inputs if len(each.shape) == rank]
    return False


def _is_one_index(bounds: dict[str, Any]) -> bool:
    start, end = bounds["start"] or 0, bounds["end"]
    return start == -1 or end == start + 1


def _reduced_axes(step: RecordedStep, given: dict[str, object], rank: int) -> list[int]:
    if "adaptive" in step.name and isinstance(size := given.get("output_size"), list):
        return list(range(rank - len(size), rank))
    axes = given.get("dim") if step.name in _REDUCTIONS else None
    listed = [axes] if isinstance(axes, int) else axes
    return [axis % rank for axis in listed] if isinstance(listed, list) else []
