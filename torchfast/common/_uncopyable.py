"""Decides which objects the copy of a model shares with the original, after deepcopy has failed.

An object that cannot be copied is shared, and so is an unrelated object that holds one, such as a
queue with its locks. Containers, and objects that refer back to the model, are still copied, and
only the uncopyable objects inside them are shared.
"""

import copy
import copyreg
import gc
import inspect
import pickle
import warnings
import weakref
from collections import UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_PLAIN_VALUES = {type(None), bool, int, float, complex, str, bytes, range}
# deepcopy returns these as they are.
_ATOMS = type, FunctionType, BuiltinFunctionType, CodeType, property, weakref.ref
_SEQUENCES = list, tuple, set, frozenset, deque
_CONTAINERS = *_SEQUENCES, dict, UserDict, UserList, SimpleNamespace, nn.Module, Tensor
_REFUSALS = TypeError, ValueError, RuntimeError, pickle.PicklingError, copy.Error
_FAILURES = torch.OutOfMemoryError, torch.AcceleratorError, RecursionError


def is_refusal(error: BaseException) -> bool:
    """True if the error may mean that an object is uncopyable, and is not a lack of memory."""
    # The CPU's allocator has no error class of its own.
    is_failure = isinstance(error, _FAILURES) or "DefaultCPUAllocator" in str(error)
    return isinstance(error, _REFUSALS) and not is_failure


class Exceptions(NamedTuple):
    """The objects in a model that deepcopy cannot copy, by how the model's copy handles them.

    The copy refers to the `shared` ones as they are. The `rebuilt` ones are copied attribute by
    attribute.
    """

    shared: list[Any]
    # These are uncopyable but refer to the model, so their attributes are copied one by one.
    rebuilt: list[Any]


def find_exceptions(
    states: Mapping[nn.Module, dict[str, Any]], tensors: list[Tensor], copies: dict[int, Any]
) -> Exceptions:
    """Finds the objects that a copy of the model must share or rebuild.

    `states` has the attributes of each of the model's modules, and `tensors` all its tensors.
    `copies` has the tensors' existing copies by id, so that trial copies do not make them again.
    """
    graph = _ObjectGraph(states, copies)
    memory = set(map(_address, tensors)) - {0}
    own = {*map(id, states), *map(id, tensors)}
    own |= {key for key, value in graph.objects.items() if _address(value) in memory}
    leads_to_model = graph.holders_of(own & graph.objects.keys())

    outside = graph.holders_of(graph.refusing, graph.self_copying) - leads_to_model
    shared = [
        value
        for key, value in graph.objects.items()
        if key in outside and (key in graph.refusing or not issubclass(type(value), _CONTAINERS))
    ]
    rebuilt = []
    known = copies | {id(value): value for value in shared}
    for value in (graph.objects[key] for key in graph.refusing & leads_to_model):
        if hasattr(value, "__deepcopy__") and not _refuses(copy.deepcopy, value, dict(known)):
            continue  # it can be copied once its uncopyable parts are shared
        if _is_only_attributes(value):
            rebuilt.append(value)
        else:
            shared.append(value)
            warnings.warn(
                f"a {type(value).__name__} in the model cannot be copied, so in the copy it "
                "still refers to the original's modules or tensors",
                stacklevel=2,
            )
    return Exceptions(shared, rebuilt)


class _ObjectGraph:
    """The objects that deepcopy would reach from some modules, by id, and what holds each."""

    def __init__(self, states: Mapping[nn.Module, dict[str, Any]], copies: dict[int, Any]) -> None:
        self._states = {id(module): state for module, state in states.items()}
        self._copies = copies
        self._holders: dict[int, list[int]] = defaultdict(list)
        self.objects: dict[int, Any] = {id(module): module for module in states}
        self.refusing: set[int] = set()
        self.self_copying: set[int] = set()  # objects whose own __deepcopy__ succeeds
        waiting = list(self.objects.values())
        while waiting:
            holder, parts = waiting.pop(), []
            # Any other error is raised again by the copy itself, if that needs the object.
            with suppress(Exception):
                parts = self._parts(holder)
            for part in parts:
                if type(part) not in _PLAIN_VALUES and not issubclass(type(part), _ATOMS):
                    self._holders[id(part)].append(id(holder))
                    if id(part) not in self.objects:
                        self.objects[id(part)] = part
                        waiting.append(part)

    def holders_of(self, keys: Iterable[int], barriers: Collection[int] = ()) -> set[int]:
        """Returns `keys` and the ids of all objects that refer to them, stopping at `barriers`."""
        found = set(keys)
        waiting = list(found)
        while waiting:
            for holder in self._holders[waiting.pop()]:
                if holder not in found and holder not in barriers:
                    found.add(holder)
                    waiting.append(holder)
        return found

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if id(value) in self._states:
            return list(self._states[id(value)].values())
        if kind is dict:
            return [*value, *value.values()]
        if kind in _SEQUENCES:
            return list(value)
        if kind is MethodType:
            return [value.__self__]
        if issubclass(kind, Tensor):
            return list(vars(value).values()) if kind in (Tensor, nn.Parameter) else []
        if hasattr(value, "__deepcopy__"):
            refuses = _refuses(copy.deepcopy, value, dict(self._copies))
            (self.refusing if refuses else self.self_copying).add(id(value))
            return _referents(value)
        try:
            return _pickled_parts(value)
        except Exception as error:
            if is_refusal(error):
                self.refusing.add(id(value))
            return _referents(value)


def _refuses(function: Callable[..., object], *args: Any) -> bool:
    try:
        function(*args)
    except Exception as error:
        return is_refusal(error)
    return False


def _pickled_parts(value: Any) -> list[Any]:
    reduce = copyreg.dispatch_table.get(type(value))
    reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # the name of a global
        return []
    _, args, *rest = reduced
    state, items, pairs = [*rest, None, None, None][:3]
    return [*args, state, *(items or ()), *(pairs or ())]


def _referents(value: Any) -> list[Any]:
    """The objects that `value` holds, except globals, through which everything is reachable."""
    if type(value) is GeneratorType:
        return list(inspect.getgeneratorlocals(value).values())
    return [] if issubclass(type(value), ModuleType | FrameType) else gc.get_referents(value)


def _is_only_attributes(value: Any) -> bool:
    """True if `__dict__` is the object's whole state, so that it can be rebuilt from that."""
    kind: Any = type(value)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_native = kind.__new__ is not object.__new__
    return hasattr(value, "__dict__") and not has_slots and not is_native


def _address(value: Any) -> int:
    """The address of a dense tensor's storage, which its views share, or 0 for anything else."""
    is_dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_dense else 0
