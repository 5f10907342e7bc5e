"""Runs a model on an example input, and restores the model's state afterwards."""

import copy
import functools
import gc
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchfast.common import _random, _sharding
from torchfast.common._containers import (
    TABLES,
    nested_tables,
    restore_tables,
    variables_of_hooks_restored,
)
from torchfast.common._internals import eager_in_this_thread, tree_map_only
from torchfast.common._reach import leaves_in, tensors_within
from torchfast.common._signals import SignalsHeld

_NOT_INTERRUPTED = "torch", "torchfast", "contextlib"  # packages that switch modes on and off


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
        """Returns a copy of these call arguments in which each tensor is `function(tensor)`.

        Argument objects with attributes are deep-copied where possible, since a model may write to
        them, as it does to a KV cache.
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
    """Empties each `functools.lru_cache` that holds a tensor for which `is_stale` is true.

    This removes the fake or meta tensors that a forward pass without data has left behind.
    """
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


class _Runs(threading.local):
    signals: SignalsHeld | None = None  # of the outermost run of this thread


_runs, _lock = _Runs(), [threading.RLock()]
if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in a child
    os.register_at_fork(after_in_child=lambda: _lock.__setitem__(0, threading.RLock()))


@contextmanager
def protected_run() -> Iterator[None]:
    """Holds a global lock and delays signals, so that a block can always undo its changes.

    It is for blocks that change a model or torch's modes; without the lock, one thread would
    restore what another has swapped in. Ctrl-C is raised only where any exception could be: in the
    model's own code, at `deliver_signals`, or after the block.
    """
    if _runs.signals is not None:
        yield
        return
    with (signals := SignalsHeld(_is_in_the_models_code)), _lock[0]:
        _runs.signals = signals
        try:
            yield
        finally:
            _runs.signals = None


def deliver_signals() -> None:
    """Runs the handlers of the signals, such as Ctrl-C, that a `protected_run` block has delayed.

    A handler may raise, so call this only where an operator may raise too.
    """
    if _runs.signals is not None:
        _runs.signals.deliver()


def _is_in_the_models_code(frame: Any) -> bool:
    if frame is None or frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_INTERRUPTED:
        return False
    return any(each.f_code is Example.run.__code__ for each, _ in traceback.walk_stack(frame))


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
    with protected_run(), ExitStack() as stack:
        deliver_signals()
        stack.callback(_random.set_state, _random.get_state())
        if eager:
            stack.enter_context(eager_in_this_thread())

        saved: list[tuple[Any, Any]] = []
        empty: list[Any] = []  # most dicts of hooks are empty, and need no copy
        stack.callback(restore_tables, saved, empty)
        substitutes: dict[int, Any] = {}
        modules = list(model.modules())
        stack.callback(
            restore_tables, [(table, table.copy()) for table in nested_tables(modules)], []
        )
        if parameter:  # the run has no values, so what a hook keeps of it is worthless
            stack.enter_context(variables_of_hooks_restored(modules))
        for module in modules:
            state = vars(module)
            saved.append((state, state.copy()))
            tables = [value for value in state.values() if type(value) in TABLES]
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
