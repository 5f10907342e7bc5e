"""count_flops."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchfast import _text
from torchfast._modules import (
    all_tensors,
    named_modules,
    require_initialised,
    unwrap,
    without_sharding,
)
from torchfast._running import Example, borrowed, tensors_in
from torchfast.flops import rules
from torchfast.flops.counter import Functions, Operators, backward_roots
from torchfast.flops.ledger import Ledger
from torchfast.flops.reach import owner_of
from torchfast.flops.report import FlopReport, Flops
from torchfast.flops.shapes import Shapes, keeps_values, to_meta
from torchfast.flops.undo import Undo


def count_flops(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool = False,
    strict: bool = False,
    causal: bool = False,
    method: Literal["auto", "shapes", "real"] = "auto",
) -> FlopReport:
    """Counts the work of `model(*args, **kwargs)`, for a module, its method or any function.

    Only shapes flow, unless the model needs values; `method` forces one way. `backward` adds what
    autograd would do for all outputs. `causal` charges causal attention only for the scores that
    it uses. An operator without a rule warns, or with `strict` raises. Nothing is changed.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
    if method not in ("auto", "shapes", "real"):
        raise ValueError(f"method is {method!r}; it must be auto, shapes or real")
    example = Example.of(args, kwargs)
    model = without_sharding(model) if isinstance(model, nn.Module) else model
    owner = owner_of(model, example)
    require_initialised(owner)
    names = {module: aliases[0] for module, aliases in named_modules(owner).items()}
    count = partial(_count, model, owner, names, example, backward, causal)

    ledger, shapes = None, Shapes()
    if method != "real":
        try:
            ledger = count(shapes)
        except Exception as error:
            if method == "shapes":
                raise
            if any(tensor.is_meta for tensor in (*all_tensors(owner), *tensors_in(example))):
                raise ValueError(
                    f"the model cannot run on shapes alone ({error}), and its weights or inputs "
                    "are on the meta device, so it cannot run for real either"
                ) from error
    report = _report(ledger or count(None), names, "shapes" if ledger else "real")

    if shapes.left_behind():
        warnings.warn(
            "a hook or a cache outside the model has kept a tensor of the count, which has no "
            'values; clear it before the next real run, and count with method="real"',
            stacklevel=2,
        )
    if report.uncounted:
        message = (
            f"no FLOP rule for {_text.some(report.uncounted)}, so the count may be too low; "
            "add one with torchfast.register_flop_rule"
        )
        if strict:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
    return report


def _count(
    model: Callable[..., Any],
    owner: nn.Module,
    names: dict[nn.Module, str],
    example: Example,
    backward: bool,
    causal: bool,
    shapes: Shapes | None,
) -> Ledger:
    def stand_in(tensor: Tensor) -> Tensor:
        """It takes the gradients and version changes. `Undo` sees to writes into its memory."""
        if shapes and not keeps_values(tensor):
            made = to_meta(tensor)
        else:
            made = tensor.clone().data if tensor.is_inference() else tensor.data
        return made.requires_grad_() if tensor.requires_grad else made

    def argument(tensor: Tensor) -> Tensor:
        made = stand_in(tensor)
        return made.clone() if made.requires_grad else made  # a leaf cannot be changed in place

    ledger = Ledger()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(backward),
        borrowed(owner, stand_in, stand_in),
        Undo() as undo,
    ):
        _watch_modules(ledger, owner, names)
        example = example.map(argument)
        operators = Operators(ledger, undo, shapes)
        functions = Functions(ledger, shapes, causal)
        with operators, functions:
            output = example.run(unwrap(model) if isinstance(model, nn.Module) else model)
        if backward and not ledger.ran_backward:
            roots, gradients = backward_roots(list(tensors_in(output)))
            with operators:
                functions.run_backward(roots, gradients, {})
    return ledger


def _watch_modules(ledger: Ledger, owner: nn.Module, names: dict[nn.Module, str]) -> None:
    user_rules = rules.user_rules()
    for module in owner.modules():
        if module in names:
            rule = next(
                (user_rules[base] for base in type(module).__mro__ if base in user_rules), None
            )
            ledger.watch(module, names[module], rule)
        elif isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            vars(module)["forward"] = module.module  # no scattering, and no communication


def _report(ledger: Ledger, names: dict[nn.Module, str], method: Any) -> FlopReport:
    by_module = {name: [0, 0, 0, 0] for name in names.values()}
    by_operator: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0, 0])
    for (name, operator), costs in ledger.costs.items():
        for column, cost in enumerate(costs):
            by_module[name][column] += cost
            by_operator[operator][column] += cost
    counted = set()
    for module, name in names.items():
        for parameter in module._parameters.values():
            if parameter is not None and id(parameter) not in counted:
                counted.add(id(parameter))
                by_module[name][3] += parameter.numel()
    for name in reversed(list(by_module)[1:]):  # children come after their parents
        for column, cost in enumerate(by_module[name]):
            by_module[name.rpartition(".")[0]][column] += cost

    macs, elementwise, backward_macs, params = by_module[""]
    ranked = sorted(by_operator.items(), key=lambda item: item[1], reverse=True)
    return FlopReport(
        *(macs, elementwise, backward_macs, params, method, dict(ledger.uncounted)),
        by_module={name: Flops(*costs) for name, costs in by_module.items()},
        by_operator={name: Flops(*costs) for name, costs in ranked if any(costs)},
    )
