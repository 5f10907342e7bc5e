"""Makes a rewritten forward raise if the model is edited in a way that it would ignore."""

import copy
import enum
import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from torchfast.common import _text
from torchfast.fold.merge.tracing import bind, raising_function

_MARK = "is_merged"  # an attribute of each module that a new forward no longer calls
_MISSING = "no such attribute"
_OF_EVERY_MODULE = {*vars(nn.Module()), *dir(nn.Module)} - {"training"}


class Frozen(NamedTuple):
    """What a module's traced `forward` has baked in, so that later edits to it would be ignored.

    These are the attributes read during tracing, and the submodules that are no longer called.
    """

    reads: Collection[tuple[nn.Module, str]]  # the attributes that the traced code has read
    bypassed: Collection[nn.Module]  # the submodules that the graph does not call any more


def add_(block: nn.Module, frozen: Frozen) -> None:
    """Makes the rewritten `forward` of `block` raise if what tracing baked in has been edited.

    `frozen` lists those attributes and submodules. The inserted checks reach submodules through the
    `_modules` dicts, which is faster than `getattr`.
    """
    code: fx.Graph = vars(block)["forward"].func.__self__.graph
    paths = {module: path for path, module in block.named_modules()}
    owner, *inputs = (node for node in code.nodes if node.op == "placeholder")
    with code.inserting_before(owner.next):
        values, outcomes = map(code.placeholder, ("values_", "outcomes_"))

    def call_builtin(function: Any, *args: Any) -> fx.Node:
        node = code.call_function(function, args)
        node.meta["is_wrapped"] = True  # unpickling traces the graph again, and must keep the call
        return node

    @functools.cache
    def node_at(path: str) -> fx.Node:
        parent, _, key = path.rpartition(".")
        return code.call_function(operator.getitem, (children_at(parent), key)) if path else owner

    @functools.cache
    def children_at(path: str) -> fx.Node:
        return code.call_function(getattr, (node_at(path), "_modules"))

    def attribute(node: fx.Node, name: str, default: str | bool = _MISSING) -> fx.Node:
        return call_builtin(getattr, node, name, default)

    conditions, expected = [], {}
    with code.inserting_before((inputs or [outcomes])[-1].next):
        for module in filter(paths.__contains__, frozen.bypassed):
            vars(module)[_MARK] = True
            conditions.append(attribute(node_at(paths[module]), _MARK, False))
        for module, name in frozen.reads:
            if module in paths and name == "_modules":  # its children were counted or iterated
                count = call_builtin(len, children_at(paths[module]))
                conditions.append(code.call_function(operator.eq, (count, len(module._modules))))
            elif module in paths and name not in _OF_EVERY_MODULE:
                for keys, value in _constants(module, name):
                    expected[key := ".".join([paths[module], *keys]).lstrip(".")] = value
                    found = functools.reduce(attribute, keys, node_at(paths[module]))
                    wanted = code.call_function(operator.getitem, (values, key))
                    conditions.append(code.call_function(operator.eq, (found, wanted)))
        if conditions:
            holds = functools.reduce(
                lambda *both: code.call_function(operator.and_, both), conditions
            )
            code.call_function(operator.getitem, (outcomes, holds))
    # A graph has no `if`. Looking False up in this dict calls the function that raises.
    refusal = defaultdict(raising_function(_message(block, expected)), {True: None})
    block.forward = bind(code, block, copy.deepcopy(expected), refusal)


def _message(block: nn.Module, expected: dict[str, Any]) -> str:
    settings = _text.some(
        [f"{k} = {getattr(v, '__name__', v)}" for k, v in expected.items() if v is not _MISSING]
    )
    needs_eval = any(key.rpartition(".")[2] == "training" for key in expected)
    return (
        f"this {type(block).__name__} was edited after fuse_model had merged it. Its forward is "
        "valid only for the submodules that it had then"
        f"{f', and for {settings}' * bool(settings)}. "
        f"{'Call eval(), or edit' if needs_eval else 'Edit'} the original model and merge it again"
    )


def _constants(module: nn.Module, name: str) -> Iterator[tuple[list[str], Any]]:
    """Yields `([name], value)` if the module's attribute `name` is a constant, such as a number.

    For a config object, yields `([name, field], value)` for each constant field whose name appears
    in the module's `forward`.
    """
    if hasattr(getattr(type(module), name, None), "__get__"):  # a property or a method
        return
    if _is_constant(value := getattr(module, name, _MISSING)):
        yield [name], value
    elif name in vars(module) and hasattr(value, "__dict__") and not callable(value):
        named = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
        fields = vars(value).items()
        yield from (([name, k], v) for k, v in fields if k in named and _is_constant(v))


def _is_constant(value: Any) -> bool:
    """True if a copy of the value compares equal to the original."""
    if type(value) in (tuple, list, dict):
        return all(map(_is_constant, value.items() if isinstance(value, dict) else value))
    if inspect.isfunction(value) or inspect.isbuiltin(value):
        return "<" not in value.__qualname__  # copying a model may rebind a local function
    return isinstance(value, Number | str | enum.Enum | torch.dtype | None) and bool(value == value)
