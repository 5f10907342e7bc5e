"""`count_flops`, which runs a model once and totals the cost of its operators."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchfast.common import _text
from torchfast.common._contents import all_tensors, require_initialised
from torchfast.common._reach import owner_of, tensors_in
from torchfast.common._running import Example, deliver_signals, protected_run, state_restored
from torchfast.common._wrappers import named_modules
from torchfast.dry_run.base import is_integral
from torchfast.dry_run.meta_kernels import to_meta
from torchfast.dry_run.on_meta import MetaRun
from torchfast.dry_run.running import runnable, unsharded
from torchfast.dry_run.stand_ins import packed_parameters
from torchfast.dry_run.undo import Undo
from torchfast.flops import masks, rules
from torchfast.flops.costs import elements_of
from torchfast.flops.counter import Functions, NeedsGradients, Operators, backward_roots
from torchfast.flops.internals import backward_visible_to_modes
from torchfast.flops.report import FlopReport, Flops
from torchfast.flops.totals import CostTotals


@protected_run()
def count_flops(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool = False,
    strict: bool = False,
    causal: bool = False,
    masked: bool = False,
    method: Literal["auto", "shapes", "real"] = "auto",
) -> FlopReport:
    """Counts the work of `model(*args, **kwargs)`, for a module, its method or any function.

    The model, its inputs and the random state are left as they were. The only side effect is that
    a `functools.lru_cache` is cleared if the run has left a meta tensor in it.

        report = count_flops(model, tokens, backward=True, masked=True)
        print(report.model_flops, report.table())

    Args:
        model: What to count. Its weights may be on the meta device.
        args: A tensor, or a tuple of the positional arguments.
        kwargs: The keyword arguments.
        backward: Also count what autograd would do for all outputs.
        strict: Raise instead of warning if an operator has no rule, or a mask has no known values.
        causal: Count attention with `is_causal` only for the scores that it uses.
        masked: Count all attention only for the scores that its mask lets through.
        method: "shapes" computes nothing, and "real" runs the model. "auto" tries them in turn.

    Returns:
        The totals, and the same figures for each module and each operator.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
    if method not in ("auto", "shapes", "real"):
        raise ValueError(f"method is {method!r}; it must be auto, shapes or real")
    example = Example.of(args, kwargs)
    model = unsharded(model)
    owner = owner_of(model, example)
    require_initialised(owner)
    names = {module: aliases[0] for module, aliases in named_modules(owner).items()}
    has_autograd = backward

    def count(shapes: MetaRun | None) -> CostTotals:
        nonlocal has_autograd
        try:
            return _count(
                model, owner, names, example, shapes, has_autograd, backward, causal, masked
            )
        except NeedsGradients:
            has_autograd = True
        return count(shapes)

    def has_meta_tensors() -> bool:
        return any(tensor.is_meta for tensor in (*all_tensors(owner), *tensors_in(example)))

    def count_on_shapes() -> CostTotals:
        try:
            return count(shapes)
        except Exception:
            if shapes.values or not has_meta_tensors():
                raise
        # The model may branch on a mask, whose values only this slower run tracks.
        shapes.track_values()
        return count(shapes)

    totals, shapes = None, MetaRun()
    if masked:
        shapes.track_values()
    if method != "real":
        try:
            totals = count_on_shapes()
        except Exception as error:
            if method == "shapes":
                raise
            if has_meta_tensors():
                raise ValueError(
                    f"the model cannot run on shapes alone ({error}), and its weights or inputs "
                    "are on the meta device, so it cannot run for real either"
                ) from error
    lacks_values = totals and totals.ignored_masks.keys() & {masks.NO_VALUES, masks.NO_LENGTHS}
    if lacks_values and method == "auto" and not has_meta_tensors():
        totals = None
    report = _report(totals or count(None), names, "shapes" if totals else "real")

    deliver_signals()  # a delayed signal holds a frame, and so the tensors in it
    if shapes.has_leaked():
        warnings.warn(
            "something outside the model has kept a tensor of the count, which has no "
            'values; clear it before the next real run, and count with method="real"',
            stacklevel=3,
        )
    problems = [
        (f"the count may be too high, because {reason}", reason != masks.NOT_ASKED)
        for reason in report.ignored_masks
    ]
    if report.uncounted:
        message = (
            f"no FLOP rule for {_text.some(report.uncounted)}, so the count may be too low; "
            "add one with torchfast.register_flop_rule"
        )
        problems.append((message, True))
    for message, is_unknown in problems:
        if strict and is_unknown:
            raise ValueError(message)
        warnings.warn(message, stacklevel=3)
    return report


def _count(
    model: Callable[..., Any],
    owner: nn.Module,
    names: dict[nn.Module, str],
    example: Example,
    shapes: MetaRun | None,
    has_autograd: bool,
    backward: bool,
    causal: bool,
    masked: bool,
) -> CostTotals:
    values = shapes.values if shapes else None

    def stand_in(tensor: Tensor) -> Tensor:
        """Returns a substitute for `tensor`, so that counting leaves its `.grad` and version alone.

        The substitute is a meta tensor, or shares the tensor's data; `Undo` then reverts writes.
        """
        if shapes and (tensor.is_meta or not is_integral(tensor)):
            made = to_meta(tensor)
            if values and not (tensor.is_meta or isinstance(tensor, nn.Parameter)):
                values.alias(made, tensor)
        else:
            made = tensor.clone().data if tensor.is_inference() else tensor.data
        return made.requires_grad_() if tensor.requires_grad else made

    def argument(tensor: Tensor) -> Tensor:
        if masks.is_causal_bias(tensor):
            return tensor
        made = stand_in(tensor)
        return made.clone() if made.requires_grad else made  # a leaf cannot be changed in place

    totals = CostTotals()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(has_autograd),
        backward_visible_to_modes(),
        state_restored(owner, stand_in, stand_in),
        Undo() as undo,
    ):
        totals.scopes.watch(owner, names, partial(totals.forward_of, rules.user_rules()))
        example = example.map(argument)
        scores = masks.Masks(causal, masked, values, totals.ignored_masks)
        operators = Operators(totals, undo, shapes, scores)
        functions = Functions(totals, shapes, scores)
        with operators, functions:
            output = example.run(runnable(model))
        if backward and not totals.ran_backward:
            roots, gradients = backward_roots(list(tensors_in(output)))
            with operators:
                functions.run_backward(roots, gradients, {})
    return totals


def _report(totals: CostTotals, names: dict[nn.Module, str], method: Any) -> FlopReport:
    # Each row has the four cost columns, and then the parameter count.
    by_module = {name: [0] * 5 for name in names.values()}
    by_operator: dict[str, list[int]] = defaultdict(lambda: [0] * 5)
    for (name, operator), costs in totals.costs.items():
        for column, cost in enumerate(costs):
            by_module[name][column] += cost
            by_operator[operator][column] += cost
    counted = set()
    for module, name in names.items():
        for parameter in module._parameters.values():
            if parameter is not None and id(parameter) not in counted:
                counted.add(id(parameter))
                by_module[name][-1] += elements_of(parameter)
        by_module[name][-1] += sum(tensor.numel() for tensor in packed_parameters(module))
    for name in reversed(list(by_module)[1:]):  # children come after their parents
        parent = by_module[name.rpartition(".")[0]]
        for column, cost in enumerate(by_module[name]):
            parent[column] += cost

    def flops(row: list[int]) -> Flops:
        return Flops(row[0], row[1], row[2], params=row[4], recomputed_macs=row[3])

    ranked = sorted(by_operator.items(), key=lambda item: item[1], reverse=True)
    return FlopReport(
        **vars(flops(by_module[""])),
        method=method,
        uncounted=dict(totals.uncounted),
        ignored_masks=dict(totals.ignored_masks),
        by_module={name: flops(row) for name, row in by_module.items()},
        by_operator={name: flops(row) for name, row in ranked if any(row)},
    )
