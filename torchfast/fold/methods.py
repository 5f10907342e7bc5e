"""Finds the methods besides `forward` whose results a fold has changed.

A BatchNorm may move into a layer that such a method does not call, as from `embed` into the
classifier behind it.
"""

import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common import _text
from torchfast.common._running import Example, state_restored
from torchfast.common._wrappers import named_modules
from torchfast.fold.calls import python_calls_watched
from torchfast.fold.report import FoldReport, Skipped
from torchfast.fold.verify import run_in_eval_mode, same_results, to_eval_mode


def changed_methods(
    original: nn.Module, folded: nn.Module, example: Example, report: FoldReport
) -> Iterator[Skipped]:
    """Yields each method that returns other numbers or fails, and says what to exclude."""
    groups = [(each.name, *each.into) for each in report.folded]
    groups += [each.parts for each in report.merged]
    for name, call in _calls_to_try(original, example).items():
        try:
            expected, called = _run_method(original, name, call)
        except Exception:  # it takes other inputs
            continue
        try:
            if same_results(folded, expected, _run_method(folded, name, call)[0]):
                continue
            change = "returns other numbers"
        except Exception as error:
            change = f"fails ({_text.brief(error)})"
        yield Skipped(name, change + _advice(groups, called, original))


def _advice(groups: list[tuple[str, ...]], called: set[str], original: nn.Module) -> str:
    """Names the folds and merges of which the method runs only a part."""
    known = {names[0] for names in named_modules(original).values()}
    modules = ([name for name in group if name in known] for group in groups)
    cut = [group[0] for group in modules if 0 < len(called.intersection(group)) < len(group)]
    if not cut:
        return "; to keep it, name the modules that it calls in exclude="
    return f"; to keep it, pass exclude={list(dict.fromkeys(cut))}"


def _own_methods(model: nn.Module) -> dict[str, Callable[..., Any]]:
    """The public methods of the classes that define a `forward`, or derive from one that does.

    That leaves out the methods of a framework's base class, which save, log and train.
    """
    found: dict[str, Callable[..., Any]] = {}
    kinds = [kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch.")]
    last = max((i for i, kind in enumerate(kinds) if "forward" in vars(kind)), default=-1)
    for kind in reversed(kinds[: last + 1]):
        for name, value in vars(kind).items():
            is_public = not name.startswith("_") and name != "forward"
            if is_public and inspect.isfunction(value) and not name.endswith("_step"):
                found[name] = inspect.unwrap(value)
    return found


def _calls_to_try(model: nn.Module, example: Example) -> dict[str, Example]:
    """A method gets the arguments that `forward` gives it.

    One that `forward` does not call gets the example, if it names its first parameter as
    `forward` does. No other method is run.
    """
    methods = _own_methods(model)
    if not methods:
        return {}
    names = {function.__code__: name for name, function in methods.items()}
    calls: dict[str, Example] = {}

    def keep(frame: FrameType) -> None:
        if (name := names.get(frame.f_code)) and name not in calls:
            parameters, _, _, values = inspect.getargvalues(frame)
            if parameters[1:] and values[parameters[0]] is model:
                calls[name] = Example((), {p: values[p] for p in parameters[1:]}).map(Tensor.clone)

    with python_calls_watched(keep):
        run_in_eval_mode(model, example)
    first = list(inspect.signature(model.forward).parameters)[:1]
    for name, function in methods.items():
        if first and list(inspect.signature(function).parameters)[1:2] == first:
            calls.setdefault(name, example)
    return calls


def _run_method(model: nn.Module, name: str, call: Example) -> tuple[Any, set[str]]:
    """The result and the names of the modules that ran. The method works on copied weights."""
    called: set[str] = set()
    with torch.no_grad(), state_restored(model, parameter=_copy_of_parameter):
        to_eval_mode(model)
        for module, (path, *_) in named_modules(model).items():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(lambda *_, path=path: called.add(path))
        return call.map(Tensor.clone).run(getattr(model, name)), called


def _copy_of_parameter(parameter: Tensor) -> Tensor:
    return nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
