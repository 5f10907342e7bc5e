"""Wraps the private torch APIs that several packages need, mostly to intercept operators.

torch documents dispatch modes and pytrees as its extension points, but under private names.
"""

import functools
import gc
import operator
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)
from torch.utils._python_dispatch import _disable_current_modes as unwatched
from torch.utils._pytree import tree_map, tree_map_only

__all__ = ["OperatorMode", "tree_map", "tree_map_only", "unwatched"]


_UPDATE_STATISTICS = {f"aten::{maker}_batch_norm" for maker in ("native", "cudnn", "miopen")}


# Like `unwatched`, this hides operators from dispatch modes. It is cheap enough for a single call.
undispatched = torch._C._DisableTorchDispatch
dispatch_mode_count = torch._C._len_torch_dispatch_stack
schema_of = operator.attrgetter("_schema")  # an operator's name, arguments and mutations


def call_uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` eagerly, even inside `torch.compile`, without importing the compiler.

    Do not inline this function. In a caller that has fallen back to eager mode, `is_compiling` is
    false, although the functions that the caller calls are still compiled.
    """
    return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args)


class _StanceOfThread(threading.local):
    """A thread-local proxy for the compiler's stance (see `torch.compiler.set_stance`)."""

    def __init__(self, shared: Any) -> None:
        self.shared = shared

    def __getattr__(self, name: str) -> Any:
        return getattr(self.shared, name)


@contextmanager
def eager_in_this_thread() -> Iterator[None]:
    """Like `torch.compiler.set_stance("force_eager")`, but only for the calling thread.

    Blocks of different threads must not overlap.
    """
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:  # nothing can have been compiled
        yield
        return
    own = _StanceOfThread(frames._stance)
    vars(own)["stance"] = "force_eager"
    frames._set_stance(own)
    try:
        yield
    finally:
        frames._set_stance(own.shared)


def qualified_name(op: Any, default: Any) -> Any:
    """The "library::name" of an operator, an overload or a `custom_op`, or else `default`."""
    packet = getattr(getattr(op, "_opoverload", op), "overloadpacket", op)
    return getattr(packet, "_qualified_op_name", default)


def leave_out_of_ddp(model: torch.nn.Module, names: list[str]) -> None:
    """Makes DDP ignore the named parameters and buffers, for which it has no public option."""
    vars(model)["_ddp_params_and_buffers_to_ignore"] = names


def hooks_of(modules: list[torch.nn.Module]) -> list[Any]:
    """The modules' forward and backward hooks and pre-hooks, and the global ones."""
    names = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    tables = [getattr(torch.nn.modules.module, f"_global{name}") for name in names]
    tables += filter(None, chain.from_iterable(map(operator.attrgetter(*names), modules)))
    return [hook for table in tables for hook in table.values()]


class OperatorMode(TorchDispatchMode):
    """A dispatch mode, which sees each aten operator that runs, without importing the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wrapper imports torch._dynamo, which takes seconds

    def paused(self) -> AbstractContextManager[Any]:
        """Suspends this mode for a block, unless another mode was entered inside it."""
        return _pop_mode_temporarily() if _get_current_dispatch_mode() is self else nullcontext()


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of an operator changes in place."""
    if not op._schema.is_mutable:
        undeclared = op._schema.name in _UPDATE_STATISTICS and args[5]  # in training
        return [tensor for tensor in args[3:5] if tensor is not None] if undeclared else []
    written: list[Any] = []
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            written += value if isinstance(value, list | tuple) else [value]
    return [tensor for tensor in written if isinstance(tensor, Tensor)]


def out_of_place_name(op: Any) -> str:
    name = op.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def is_pointwise(op: Any) -> bool:
    if op.namespace != "aten":
        return False
    packet = getattr(torch.ops.aten, out_of_place_name(op), op.overloadpacket)
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an operator's call by their names in its schema, with the defaults."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def operands(*values: Any) -> list[Tensor]:
    """The tensors among an operator's arguments or results, which nest at most one deep."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def map_operands(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Returns `value` with each tensor in its tuples, lists and dicts replaced by `function(t)`.

    It is a faster `tree_map_only` for the arguments of an operator.
    """
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_operands(function, item) for item in value])
    if type(value) is dict:
        return {key: map_operands(function, item) for key, item in value.items()}
    return value


def next_autograd_node() -> int:
    """Returns the sequence number of the next autograd node that this thread will create."""
    return torch.autograd._get_sequence_nr()


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


@functools.cache
def transparent(function: Any) -> Callable[..., Any]:
    """Returns a copy of a Python function of torch that skips its `__torch_function__` check.

    A TorchFunctionMode can call the copy to see the calls inside the function.
    `torch.overrides.redispatch_function` does this too, but only in recent versions.
    """
    scope = {**function.__globals__, "has_torch_function": lambda tensors: False}
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def release_groups_of_meshes() -> None:
    """Clears each DeviceMesh's process groups, which DTensor's caches would keep alive."""
    if "torch.distributed.tensor" in sys.modules:
        for each in gc.get_objects():
            if type(each) is torch.distributed.DeviceMesh:
                groups = getattr(each, "_pg_registry", {})
                groups.clear()


def is_called_from(*names: str) -> bool:
    """True if a function or a Python module with one of these names is on the call stack.

    This is a last resort, for callers such as torch's own that do not identify themselves.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(f.f_code.co_name in names or f.f_globals.get("__name__") in names for f in frames)
