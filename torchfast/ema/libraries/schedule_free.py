"""Lets optimizers go on working on the live weights while the model holds the average.

A schedule-free optimizer's `eval()` moves the weights, and its `train()` moves them back.
Frameworks call these during an evaluation.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def _with_inner(optimizers: Iterable[Any]) -> list[Any]:
    """Returns the optimizers and, recursively, the optimizers that they wrap."""
    found = [each for each in optimizers if hasattr(each, "param_groups")]
    for each in found:
        held = (value for value in vars(each).values() if isinstance(value, Optimizer))
        found += [value for value in held if not any(value is other for other in found)]
    return found


def is_schedule_free(optimizer: Any) -> bool:
    """True if the optimizer, inside any wrappers, has an `eval` method, as schedule-free ones do.

    That method moves the trained weights, so their backup must stay on the model's device.
    """
    return any(hasattr(each, "eval") for each in _with_inner([optimizer])[-1:])


@contextmanager
def redirected_to_copies(
    optimizers: Iterable[Any], copies: Mapping[Tensor, Tensor]
) -> Iterator[None]:
    """For a block, makes schedule-free optimizers' `eval()` and `train()` act on parameter copies.

    `copies` maps each parameter to its copy. Other methods, and other optimizers, are unaffected.
    """
    every = _with_inner(filter(is_schedule_free, optimizers))
    with ExitStack() as stack:
        for optimizer, name in product(every, ("eval", "train")):
            if method := getattr(optimizer, name, None):
                attributes = vars(optimizer)
                if name in attributes:
                    stack.callback(attributes.__setitem__, name, method)
                else:
                    stack.callback(attributes.pop, name, None)
                attributes[name] = _with_copies(every, copies)(method)
        yield


@contextmanager
def _with_copies(every: list[Any], copies: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """For a block, replaces the parameters of the optimizers `every` by `copies[parameter]`.

    Each copy takes over its parameter's optimizer state.
    """
    lists = {id(g["params"]): g["params"] for each in every for g in each.param_groups}.values()
    states = {
        id(state): state for each in every if (state := getattr(each, "state", None))
    }.values()
    stand_ins = {p: copies[p] for parameters in lists for p in parameters if p in copies}
    had_gradient = [p for p, copy in stand_ins.items() if p.grad is not None and _fits(p, copy)]
    for parameter, copy in stand_ins.items():
        copy.requires_grad_(parameter.requires_grad)
    for parameter in had_gradient:
        stand_ins[parameter].grad = parameter.grad

    def replace(replacements: Mapping[Any, Tensor]) -> None:
        for parameters in lists:
            parameters[:] = [replacements.get(p, p) for p in parameters]
        for state in states:
            if isinstance(state, dict) and not replacements.keys().isdisjoint(state):
                items = [(replacements.get(key, key), value) for key, value in state.items()]
                state.clear()
                state.update(items)

    replace(stand_ins)
    try:
        yield
    finally:
        # A state that was empty may have entries now.
        states = [getattr(each, "state", None) for each in every]  # type: ignore[assignment]
        replace({copy: parameter for parameter, copy in stand_ins.items()})
        for parameter in had_gradient:
            parameter.grad = stand_ins[parameter].grad  # `zero_grad` may have removed it


def _fits(parameter: Tensor, copy: Tensor) -> bool:
    assert parameter.grad is not None
    return (parameter.grad.device, parameter.grad.dtype) == (copy.device, copy.dtype)
