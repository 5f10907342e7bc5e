"""Finds what an object holds: a batch's tensors, a function's modules, a cache's entries."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

_DEPTH, _BREADTH = 4, 1000
Parts = Iterable[tuple[Any, Any]]


def parts_of(value: Any) -> Parts:
    """The items of a container or the attributes of an object, with their names.

    Tensors, modules and classes have none.
    """
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if isinstance(value, Tensor | nn.Module | type | ModuleType):
        return ()
    slots = [
        (name, getattr(value, name, None)) for name in getattr(type(value), "__slots__", None) or ()
    ]
    return [*(getattr(value, "__dict__", None) or {}).items(), *slots]


def _parts_with_code(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yields (name, object) for what `value` directly refers to, even if it is a callable.

    For a function these are its closure variables, globals and defaults; for a partial or a method,
    its function and bound arguments. Other values give at most `_BREADTH` items or attributes, and
    mappings other than dicts give none, as they may be lazy.
    """
    if isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                yield name, cell.cell_contents
        yield from ((name, value.__globals__.get(name)) for name in _names_in(value.__code__))
        yield from enumerate(value.__defaults__ or ())
    elif isinstance(value, partial):
        yield from (("function", value.func), *enumerate(value.args), *value.keywords.items())
    elif inspect.ismethod(value):
        yield from (("self", value.__self__), ("function", value.__func__))
    elif isinstance(value, dict) or not isinstance(value, Mapping):  # others may be lazy
        yield from islice(parts_of(value), _BREADTH)


def _names_in(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def reachable(
    roots: Parts, parts: Callable[[Any], Parts] = _parts_with_code, depth: int = _DEPTH
) -> Iterator[tuple[int, Any, Any]]:
    """Yields (distance, name, object) once for each object within `depth` references of `roots`.

    `roots` holds (name, object) pairs, and `parts(object)` returns such pairs for what an object
    refers to. The search is breadth-first.
    """
    seen: dict[int, Any] = {}
    for distance in range(depth + 1):
        level = []
        for name, value in roots:
            if id(value) not in seen:
                seen[id(value)] = value
                level.append(value)
                yield distance, name, value
        roots = [part for value in level for part in parts(value)] if distance < depth else []


def leaves_in(value: Any, _open: frozenset[int] = frozenset()) -> Iterator[Any]:
    """Yields the leaves of nested containers and object attributes in order, including repeats.

    Tensors and modules are leaves. `_open` holds the ids of the enclosing objects, to stop cycles.
    """
    if not (parts := list(parts_of(value))):
        yield value
    elif id(value) not in _open:
        for _, part in parts:
            yield from leaves_in(part, _open | {id(value)})


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves_in(value) if isinstance(leaf, Tensor))


def plain_items(value: Any) -> Parts:
    """Returns the items of a built-in container, which can be read without running user code."""
    return parts_of(value) if issubclass(type(value), dict | list | tuple | deque) else ()


def tensors_within(values: Iterable[Any], depth: int) -> Iterator[Tensor]:
    """Yields the tensors in `values`, and in dicts, lists, tuples and deques up to `depth` deep.

    It opens no other object, and so is safe to use on another library's cache.
    """
    found = reachable(enumerate(values), plain_items, depth)
    return (value for _, _, value in found if issubclass(type(value), Tensor))


def owner_of(function: Any, arguments: Any = ()) -> nn.Module:
    """Returns the module that `function` is or is bound to, or else a new parent module of all
    modules that `function` and `arguments` refer to."""
    for candidate in (function, getattr(function, "__self__", None)):
        if isinstance(candidate, nn.Module):
            return candidate
    holder = nn.Module()
    for distance, name, value in reachable([("function", function), ("argument", arguments)]):
        if isinstance(value, Optimizer) and distance == 1:
            raise ValueError(
                f"the function uses the optimizer {name}; leave the step out of it, and run only "
                "the model and the loss there"
            )
        if isinstance(value, nn.Module):
            key = str(name).replace(".", "_")
            holder._modules[key + f"_{len(holder._modules)}" * (key in holder._modules)] = value
    return holder


def refers_to(function: Any, objects: Iterable[object]) -> bool:
    """True if `function` refers to one of `objects`, such as through its closure or globals."""
    wanted = set(map(id, objects))
    return any(id(value) in wanted for _, _, value in reachable([("function", function)]))
