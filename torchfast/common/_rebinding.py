"""Rebinds the functions in a copied model to the copy's modules, which deepcopy does not do.

Libraries replace a module's `forward` with a closure over the old one. deepcopy shares functions,
so such a copy would compute with the original's weights.
"""

import copy
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_PLAIN_VALUES = {type(None), bool, int, float, str}
_TABLES = "_parameters", "_buffers", "_modules"
_DEPTH = 24  # a wrapper takes two or three levels


def rebind_(modules: Iterable[nn.Module], copies: Mapping[int, Any]) -> None:
    """Makes the functions and hooks of deep-copied `modules` refer to the copy, not the original.

    deepcopy shares functions, so a closure would still use the original's modules and tensors.
    `copies` is deepcopy's memo. Whatever refers to none of those stays shared with the original.
    """
    rebinder = _Rebinder(copies)
    attributes = [
        (vars(module), name, value)
        for module in modules
        for name, value in vars(module).items()
        if type(value) not in _PLAIN_VALUES and name not in _TABLES
        if (callable(value) or (isinstance(value, dict | list | tuple) and len(value) > 0))
    ]
    for _, _, value in sorted(attributes, key=lambda each: not callable(each[2])):
        if callable(value):
            rebinder.explore(value)
        else:
            rebinder.explore_hooks(value)
    if rebinder.find_holders():
        for state, name, value in attributes:
            state[name] = rebinder.rebound(value)


def globals_used_by(function: FunctionType) -> dict[str, Any]:
    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for inner in code.co_consts:
            yield from names(inner) if isinstance(inner, CodeType) else ()

    scope = function.__globals__
    return {name: scope[name] for name in names(function.__code__) if name in scope}


class _Globals(dict[str, Any]):
    """A function's globals with some names overridden. Other names are looked up in `scope`."""

    def __init__(self, scope: dict[str, Any]) -> None:
        super().__init__({k: scope[k] for k in ("__name__", "__builtins__") if k in scope})
        self._scope = scope

    def __missing__(self, name: str) -> Any:
        return self._scope[name]


class _Rebinder:
    def __init__(self, copies: Mapping[int, Any]) -> None:
        self._copies = copies
        self._seen: dict[int, Any] = {}  # keeps the objects alive, so that no id is reused
        self._holders: dict[int, list[int]] = defaultdict(list)
        self._to_rebind: set[int] = set()
        self._done: dict[int, Any] = {}

    def explore(self, value: Any, may_open_object: bool = True, depth: int = _DEPTH) -> None:
        if depth == 0 or not self._visit(value):
            return
        parts = _parts(value)
        if parts is None and may_open_object and not issubclass(type(value), type | ModuleType):
            parts, may_open_object = list(getattr(value, "__dict__", {}).values()), False
        for part in parts or ():
            if type(part) not in _PLAIN_VALUES:
                self._holders[id(part)].append(id(value))
                self.explore(part, may_open_object, depth - 1)

    def explore_hooks(
        self, value: Any, is_behind_function: bool = False, depth: int = _DEPTH
    ) -> None:
        """Records what the hooks in `value` refer to, to find references to the original model.

        It follows at most `depth` references. It skips the places where hooks store results:
        objects that are not callable, globals, and dicts and lists that were reached through a
        function (`is_behind_function`).
        """
        is_mutable = issubclass(type(value), dict | list)
        if depth == 0 or (is_mutable and is_behind_function) or not self._visit(value):
            return
        for part in _parts(value, with_globals=False) or ():
            if type(part) not in _PLAIN_VALUES:
                self._holders[id(part)].append(id(value))
                self.explore_hooks(
                    part, is_behind_function or type(value) is FunctionType, depth - 1
                )

    def _visit(self, value: Any) -> bool:
        """Marks `value` as seen, and returns whether the objects that it refers to need a search.

        They do not if it was seen before, or is a module or tensor. For a module or tensor that was
        copied, the copy is recorded as its replacement.
        """
        if id(value) in self._seen:
            return False
        self._seen[id(value)] = value
        is_part = issubclass(type(value), nn.Module | Tensor)
        if is_part and self._copies.get(id(value), value) is not value:
            self._done[id(value)] = self._copies[id(value)]
        return not is_part

    def find_holders(self) -> bool:
        """Marks every object that refers to the original model. Returns True if there is any."""
        waiting = list(self._done)
        while waiting:
            if (key := waiting.pop()) not in self._to_rebind:
                self._to_rebind.add(key)
                waiting += self._holders[key]
        return bool(self._to_rebind)

    def rebound(self, value: Any) -> Any:
        if id(value) in self._to_rebind and id(value) not in self._done:
            self._done[id(value)] = value  # a placeholder that ends reference cycles
            with suppress(TypeError, AttributeError, copy.Error):  # it cannot be rebuilt
                self._done[id(value)] = self._rebuilt(value)
        return self._done.get(id(value), value)

    def _rebuilt(self, value: Any) -> Any:
        kind: Any = type(value)
        rebound = self.rebound
        if kind is MethodType:
            return MethodType(rebound(value.__func__), rebound(value.__self__))
        if kind is weakref.ref:
            return weakref.ref(rebound(value()))
        if kind in (list, tuple):
            return kind(map(rebound, value))
        copied: Any
        if kind is FunctionType:
            copied = self._function(value)
        elif kind is partial:
            copied = partial(rebound(value.func), *map(rebound, value.args))
            copied.keywords.update(self._values(value.keywords))
        elif issubclass(kind, dict):
            copied = copy.copy(value)
            copied.update(self._values(value))
            return copied
        else:
            is_plain_class = kind.__new__ is object.__new__  # others need `copy.copy`
            copied = self._done[id(value)] = (
                object.__new__(kind) if is_plain_class else copy.copy(value)
            )
        vars(copied).update(self._values(vars(value)))
        return copied

    def _values(self, table: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: self.rebound(value) for key, value in table.items()}

    def _function(self, old: Any) -> FunctionType:
        def is_stale(cell: CellType) -> bool:
            return any(id(content) in self._to_rebind for content in _contents([cell]))

        cells = tuple(CellType() if is_stale(cell) else cell for cell in old.__closure__ or ())
        names = {k: v for k, v in globals_used_by(old).items() if id(v) in self._to_rebind}
        scope = _Globals(old.__globals__) if names else old.__globals__
        copied = self._done[id(old)] = FunctionType(old.__code__, scope, old.__name__, None, cells)
        scope.update(self._values(names))
        for cell, old_cell in zip(cells, old.__closure__ or (), strict=True):
            if cell is not old_cell:
                cell.cell_contents = self.rebound(old_cell.cell_contents)
        copied.__defaults__ = old.__defaults__ and tuple(map(self.rebound, old.__defaults__))
        copied.__kwdefaults__ = old.__kwdefaults__ and self._values(old.__kwdefaults__)
        for name in ("__qualname__", "__module__", "__doc__", "__annotations__"):
            setattr(copied, name, getattr(old, name))
        return copied


def _parts(value: Any, with_globals: bool = True) -> list[Any] | None:
    """Returns the objects that a callable or a container refers to, or None for other values."""
    kind = type(value)
    if kind is FunctionType:
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        # Of a script's globals, only the model, its parts and their methods are followed.
        used = [
            v for v in globals_used_by(value).values() if with_globals and _is_part_or_method(v)
        ]
        return [*_contents(value.__closure__ or ()), *defaults, *used, *vars(value).values()]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values(), *vars(value).values()]
    if kind is weakref.ref:
        return [value()]
    if kind in (list, tuple):
        return list(value)
    if issubclass(kind, dict):
        return list(value.values())
    is_wrapper = callable(value) and not issubclass(kind, (type, weakref.CallableProxyType))
    return list(getattr(value, "__dict__", {}).values()) if is_wrapper else None


def _is_part_or_method(value: Any) -> bool:
    owner = value.__self__ if type(value) is MethodType else value
    return issubclass(type(owner), nn.Module | Tensor)


def _contents(cells: Iterable[CellType]) -> Iterator[Any]:
    for cell in cells:
        with suppress(ValueError):  # the cell is empty
            yield cell.cell_contents
