"""Linear operations that only `reparameterize="all"` merges: padding, stacked sums, matmuls."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchfast.common._internals import named_arguments, tree_map_only
from torchfast.fold.merge.convolution import Axis, Geometry
from torchfast.fold.merge.steps import (
    LAYER,
    PADDING,
    Context,
    LinearStep,
    Rule,
    Sum,
    in_float64,
    is_constant,
)
from torchfast.fold.record import RecordedStep, Value

_VIEWS = {"slice", "select", "alias"}
_LONGEST_REPLAY = 32
_FILLS = {"copy_", "fill_"}


def _padding(step: RecordedStep, context: Context, mode: str) -> LinearStep | None:
    source, amounts, *value = step.call[1]
    before, after = (list(amounts[side::2]) + [0] * context.spatial for side in (0, 1))
    if min(amounts, default=0) < 0 or any(before[context.spatial :] + after[context.spatial :]):
        return None
    axes = tuple(
        Axis(padding=before[axis], overhang=after[axis] - before[axis])
        for axis in reversed(range(context.spatial))
    )
    channels = source.shape[-1 - context.spatial]
    geometry = Geometry(axes, channels, channels, channels, False, mode)
    padding = LinearStep(PADDING, source, geometry, lambda: (1, 0))
    helpers = _steps_that_fill(step.outputs[0])
    if not helpers and not any(value):
        return padding
    if mode != "zeros" or (border := _border(step, helpers, geometry)) is None:
        return None
    return padding._replace(helpers=frozenset(helpers), border=border)


def _steps_that_fill(padded: Value) -> list[RecordedStep]:
    """Returns the recorded slicing and assignment operations that write constants into `padded`.

    The result is empty unless there are such writes, and all precede every other use of `padded`.
    """
    helpers, uses, views = [], [], [padded]
    for view in views:  # the loop appends to this list
        for step in view.readers:
            is_fill = step.name in _FILLS and is_constant(*step.inputs[1:])
            if step.call and step.inputs[0] is view and (is_fill or step.name in _VIEWS):
                helpers.append(step)
                views += step.outputs
            else:
                uses.append(step)
    first_use = min((step.time for step in uses), default=0)
    fills = [step.time for step in helpers if step.in_place]
    return sorted(helpers, key=lambda s: s.time) if fills and max(fills) < first_use else []


def _border(step: RecordedStep, helpers: list[RecordedStep], geometry: Geometry) -> Tensor | None:
    """Returns the value per channel with which a padding and later assignments fill the border.

    `step` is the recorded padding, and `helpers` are the slice assignments after it; the result is
    None unless they fill exactly the border, with one value per channel. They are replayed on an
    input of NaN: at the recorded size, and at a size larger than all their indices.
    """
    spatial, borders = len(geometry.axes), []
    shape = step.inputs[0].shape
    indices = [i for each in helpers if each.name in _VIEWS for i in each.call[1][2:]]
    length = 2 * max((abs(i) for i in indices if i and i != sys.maxsize), default=0) + 3
    if length > _LONGEST_REPLAY:
        return None
    beyond = [n if axis == len(shape) - 1 - spatial else length for axis, n in enumerate(shape)]
    for sizes in (shape, beyond):
        source = torch.full(sizes, torch.nan, dtype=torch.float64, device="cpu")
        known = {step.inputs[0]: source}
        try:
            for each in (step, *helpers):
                find = partial(_replayed, known)
                op, args, kwargs = tree_map_only(Value, find, each.call)
                known[each.outputs[0]] = op(*args, **kwargs)
        except (RuntimeError, IndexError):  # the assignments fit the recorded size only
            return None
        padded = known[step.outputs[0]]
        is_inside = torch.constant_pad_nd(source, step.call[1][1]).isnan()
        if not torch.equal(padded.isnan(), is_inside):
            return None
        rows = padded.movedim(-1 - spatial, 0).flatten(1)
        borders.append(rows[:, ~rows[0].isnan()])
    border = torch.cat(borders, 1)
    return border[:, 0] if border.numel() and (border == border[:, :1]).all() else None


def _replayed(known: dict[Value, Tensor], value: Value) -> Any:
    if value in known:
        return known[value]
    is_expanded = value.source is not None and value.source.name == "expand"  # to the recorded size
    return in_float64(value.source.inputs[0] if value.source and is_expanded else value)


def _stacked_sum(step: RecordedStep, context: Context, is_mean: bool) -> Sum | None:
    given, stacked = named_arguments(*step.call), step.inputs[0]
    stack, axes = stacked.source, given.get("dim")
    if not (stack and stack.name == "stack" and stack.call and axes) or given["keepdim"]:
        return None
    rank, terms = len(stacked.shape), stack.call[1][0]
    if [axis % rank for axis in axes] != [named_arguments(*stack.call)["dim"] % rank]:
        return None
    if len(terms) < 2 or any(term.dtype != stacked.dtype for term in terms):
        return None
    factor = 1 / len(terms) if is_mean else 1
    return Sum(tuple((factor, term) for term in terms), frozenset({stack}))


def _product(step: RecordedStep, context: Context) -> LinearStep | None:
    """Describes a recorded `mm` or `addmm` with a constant weight as a Linear, or returns None.

    These operators come from `x @ weight`, or from `F.linear` of a 2-D input.
    """
    *biases, source, weight = step.call[1]
    bias = biases[0] if biases else None
    if context.spatial or step.call[2] or not is_constant(weight, bias):
        return None
    if bias is not None and bias.shape != weight.shape[1:]:
        return None
    geometry = Geometry((), weight.shape[0], weight.shape[1], 1, bias is not None)
    return LinearStep(
        LAYER,
        source,
        geometry,
        lambda: (in_float64(weight).T, in_float64(bias or 0)),
        weight=weight,
    )


def _product_with_more_axes(step: RecordedStep, context: Context) -> LinearStep | None:
    """Describes a recorded matmul of an input with over two axes as a Linear, or returns None.

    torch runs it as a flattening view, `mm` or `addmm`, and a view back. `step` is the last view.
    """
    product = step.inputs[0].source
    if not (product and product.call and product.name in ("mm", "addmm")):
        return None
    linear = _product(product, context)
    flattening = linear.input.source if linear else None
    if not (linear and flattening and flattening.call and flattening.name == "view"):
        return None
    source = flattening.inputs[0]
    if source.shape != (*step.outputs[0].shape[:-1], linear.input.shape[-1]):
        return None
    return linear._replace(input=source, helpers=frozenset({flattening, product}))


RULES: dict[str, Rule] = {
    "constant_pad_nd": partial(_padding, mode="zeros"),
    **{f"reflection_pad{n}d": partial(_padding, mode="reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d": partial(_padding, mode="replicate") for n in (1, 2, 3)},
    "sum": partial(_stacked_sum, is_mean=False),
    "mean": partial(_stacked_sum, is_mean=True),
    "mm": _product,
    "addmm": _product,
    "view": _product_with_more_axes,
    "_unsafe_view": _product_with_more_axes,
}
