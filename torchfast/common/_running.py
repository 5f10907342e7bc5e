"""Runs a model on an example input, and restores the model's state afterwards."""

import copy
import functools
import gc
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import is_dataclass
from itertools import filterfalse
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchfast.common import _random, _sharding
from torchfast.common._internals import eager_in_this_thread, tree_map_only
from torchfast.common._reach import Parts, leaves_in, parts_of, reachable, tensors_within

_TABLES = {dict, OrderedDict, defaultdict, Counter, list, deque, set}
_ATOMS = {type(None), bool, int, float, str, Tensor}
_OF_EVERY_MODULE = set(vars(nn.Module()))
_RUN_LOCK = threading.RLock()


class Example(NamedTuple):
    """The positional and keyword arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, args: Any, kwargs: Mapping[str, Any] | None = None) -> "Example":
        if isinstance(args, Tensor | PackedSequence):
            args = (args,)
        if not isinstance(args, tuple):
            raise TypeError(
                f"args must be a tensor or a tuple, not a {type(args).__name__}; "
                "write (value,) for a single argument, or () and kwargs for named ones"
            )
        if len(args) > 1 and not kwargs and all(type(size) is int for size in args):
            raise TypeError(f"args is the shape {args}; give a tensor, as in torch.zeros{args}")
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs must be a dict, not a {type(kwargs).__name__}")
        return cls(args, dict(kwargs or {}))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Example":
        """Applies `function` to each tensor.

        Other objects are copied, since a model may write to them, as it does to a KV cache.
        """

        def mapped(value: Any) -> Any:
            if isinstance(value, Tensor):
                return function(value)
            if callable(value) or not hasattr(value, "__dict__"):
                return value
            held = {id(x): x for x in leaves_in(value) if isinstance(x, Tensor | nn.Module)}
            memo = {key: function(x) if isinstance(x, Tensor) else x for key, x in held.items()}
            with suppress(TypeError, RuntimeError):  # it holds a lock or a file
                return copy.deepcopy(value, memo)
            return value

        return Example(*tree_map_only(object, mapped, (self.args, self.kwargs)))

    def run(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)


def clear_caches(is_stale: Callable[[Tensor], bool]) -> None:
    """Empties each `functools.lru_cache` in which a run has left a tensor without values."""
    kind = type(functools.cache(id))
    cache: Any
    for cache in [each for each in gc.get_objects() if type(each) is kind]:
        if cache.cache_info().currsize and any(
            map(is_stale, tensors_within(gc.get_referents(cache), 3))
        ):
            cache.cache_clear()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, whose scans of a run's many objects can double its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def one_run_at_a_time() -> Iterator[None]:
    """Makes threads take turns, since one would save and restore what another has swapped in."""
    with _RUN_LOCK:
        yield


@contextmanager
def state_restored(
    model: nn.Module,
    buffer: Callable[[Tensor], Tensor] = Tensor.clone,
    parameter: Callable[[Tensor], Tensor] | None = None,
    eager: bool = True,
) -> Iterator[None]:
    """Restores the attributes and hooks of `model`, and the random state, when the block ends.

    Inside the block, each buffer is replaced by `buffer(tensor)`, and each parameter by
    `parameter(tensor)` if that is given. With `eager`, compiled code runs uncompiled.
    """
    if _sharding.fsdp_modules(model):  # FSDP2 would keep using the replaced tensors
        raise TypeError("a model under fully_shard cannot be run here; use it before sharding")
    with ExitStack() as stack:
        stack.enter_context(one_run_at_a_time())
        stack.callback(_random.set_state, _random.get_state())
        if eager:
            stack.enter_context(eager_in_this_thread())

        saved: list[tuple[Any, Any]] = []
        empty: list[Any] = []  # most dicts of hooks are empty, and need no copy
        stack.callback(_restore, saved, empty)
        substitutes: dict[int, Any] = {}
        modules = list(model.modules())
        stack.callback(_restore, [(table, table.copy()) for table in _nested_tables(modules)], [])
        for module in modules:
            state = vars(module)
            saved.append((state, state.copy()))
            tables = [value for value in state.values() if type(value) in _TABLES]
            saved += [(table, table.copy()) for table in tables if table]
            empty += filterfalse(None, tables)
            table: Any
            for table, substitute in ((module._buffers, buffer), (module._parameters, parameter)):
                for key, tensor in table.items() if substitute else ():
                    if substitute and tensor is not None:
                        if id(tensor) not in substitutes:
                            substitutes[id(tensor)] = substitute(tensor)
                        table[key] = substitutes[id(tensor)]
                        if isinstance(module, torch.jit.ScriptModule):  # its tables are no dicts
                            stack.callback(table.__setitem__, key, tensor)
        yield


def _nested_tables(modules: list[nn.Module]) -> Iterator[Any]:
    """The containers inside the modules' attributes, and the attributes of their helper objects.

    A helper is a namespace, a dataclass, or of a class that is defined beside one of the modules.
    Anything else, such as a trainer, may be in use by other threads.
    """
    homes = {type(module).__module__ for module in modules}

    def parts(value: Any) -> Parts:
        kind = type(value)
        if kind in _TABLES or kind is tuple:
            items = value.values() if isinstance(value, dict) else value
            return () if _ATOMS.issuperset(map(type, items)) else parts_of(value)
        is_helper = kind is SimpleNamespace or is_dataclass(kind) or kind.__module__ in homes
        if is_helper and hasattr(value, "__dict__") and not isinstance(value, nn.Module):
            return [("__dict__", vars(value))]
        return ()

    roots = (
        (name, state[name])
        for state in map(vars, modules)
        for name in state.keys() - _OF_EVERY_MODULE
        if type(state[name]) not in _ATOMS
    )
    return (value for _, _, value in reachable(roots, parts, 6) if type(value) in _TABLES)


def _restore(saved: list[tuple[Any, Any]], empty: list[Any]) -> None:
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
