"""Finds the containers that a forward pass may write to, and restores their contents."""

import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from torchfast.common._internals import hooks_of
from torchfast.common._reach import Parts, parts_of, reachable
from torchfast.common._rebinding import globals_used_by

TABLES = {dict, OrderedDict, defaultdict, Counter, list, deque, set}
_ATOMS = {type(None), bool, int, float, str, Tensor}
_OF_EVERY_MODULE = set(vars(nn.Module()))


def nested_tables(modules: list[nn.Module], roots: Parts | None = None) -> Iterator[Any]:
    """Yields the dicts, lists, deques and sets that are nested in the attributes of `modules`.

    It also yields and searches the `__dict__` of namespaces, dataclasses and objects whose class is
    defined in the same file as a module's; other objects, such as a trainer, may be in use by other
    threads. If `roots` is given, the search starts from these (name, value) pairs instead.
    """
    homes = {type(module).__module__ for module in modules}

    def parts(value: Any) -> Parts:
        kind = type(value)
        if kind in TABLES or kind is tuple:
            items = value.values() if isinstance(value, dict) else value
            return () if _ATOMS.issuperset(map(type, items)) else parts_of(value)
        is_helper = kind is SimpleNamespace or is_dataclass(kind) or kind.__module__ in homes
        if is_helper and hasattr(value, "__dict__") and not isinstance(value, nn.Module):
            return [("__dict__", vars(value))]
        return ()

    attributes = (
        (name, state[name])
        for state in map(vars, modules)
        for name in state.keys() - _OF_EVERY_MODULE
        if type(state[name]) not in _ATOMS
    )
    found = reachable(attributes if roots is None else roots, parts, 6)
    return (value for _, _, value in found if type(value) in TABLES)


@contextmanager
def variables_of_hooks_restored(modules: list[nn.Module]) -> Iterator[None]:
    """On exit, undoes what the modules' forward and backward hooks stored during the block.

    It restores the hooks' closure variables, the globals that they use, and the containers and
    attributes of the objects that they refer to.
    """
    functions, values = [], []
    waiting = list(hooks_of(modules))
    for hook in waiting:  # grows on the way
        if isinstance(hook, functools.partial):
            waiting.append(hook.func)
            values += [*hook.args, *hook.keywords.values()]
        elif isinstance(hook, FunctionType):
            functions.append(hook)
        else:
            values.append(getattr(hook, "__self__", hook))
            waiting += [hook.__func__] if isinstance(hook, MethodType) else []
    variables: list[tuple[Callable[[Any], None], Any]] = []  # a setter, and the value
    for function in functions:
        values += function.__defaults__ or ()
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                variables.append(
                    (functools.partial(setattr, cell, "cell_contents"), cell.cell_contents)
                )
        for name, value in globals_used_by(function).items():
            variables.append((functools.partial(function.__globals__.__setitem__, name), value))
    values += [value for _, value in variables]
    opaque = Tensor, type, ModuleType, FunctionType
    values += [vars(v) for v in values if hasattr(v, "__dict__") and not isinstance(v, opaque)]
    saved = [(table, table.copy()) for table in nested_tables([], enumerate(values))]
    try:
        yield
    finally:
        restore_tables(saved, [])
        for assign, value in variables:
            assign(value)


def restore_tables(saved: list[tuple[Any, Any]], empty: list[Any]) -> None:
    for live in filter(None, empty):
        live.clear()
    for live, before in saved:
        if isinstance(live, list):
            live[:] = before
        elif isinstance(live, deque | set):
            live.clear()
            (live.extend if isinstance(live, deque) else live.update)(before)
        else:
            if list(live) != list(before):
                live.clear()
            (dict if type(live) is Counter else type(live)).update(live, before)
