"""Finds the parameters that a model's forward pass writes, as one that masks its weights does.

Inside `applied()` such a write is harmless, since the next pass repeats it on the live weights. A
write through `.data` leaves no trace, so checksums are taken around each module's first call.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common import _sharding
from torchfast.common._wrappers import is_compiled
from torchfast.ema.internals import (
    add_forward_hooks,
    hook_tables,
    is_traced,
    remove_forward_hooks,
    runs_while_compiling,
)
from torchfast.ema.slots import Slot
from torchfast.ops import memory

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The hooks are plain functions that look their observer up, so that the model still pickles.
_observers: "weakref.WeakKeyDictionary[nn.Module, ForwardWrites]" = weakref.WeakKeyDictionary()
_compiled_classes: "weakref.WeakSet[type]" = weakref.WeakSet()


class ForwardWrites:
    """Observes the modules that have code of their own, for a `with` block."""

    def __init__(self, model: nn.Module, slots: Sequence[Slot]) -> None:
        self._slots = [slot for slot in slots if slot.table == "_parameters"]
        self._is_blind = is_compiled(model)
        self._modules = [
            module
            for module in (() if self._is_blind else model.modules())
            if not type(module).__module__.startswith("torch.")
            or "forward" in vars(module)
            or any(hook_tables(module).values())
        ]
        self._outermost: nn.Module | None = None
        self._checksums: dict[Tensor, list[tuple[int, Tensor]]] = {}  # before and after each call
        self._observed: list[Tensor] = []

    def __enter__(self) -> "ForwardWrites":
        for module in self._modules:
            _observers[module] = self
            add_forward_hooks(module, _before_forward, _after_forward)
        return self

    def __exit__(self, *_: object) -> None:
        for module in self._modules:
            _remove_hooks(module)

    @property
    def is_blind(self) -> bool:
        """Whether a forward pass may have run unobserved, since it was compiled or traced."""
        return self._is_blind or any(type(module) in _compiled_classes for module in self._modules)

    def has_written(self, slot: Slot) -> bool:
        marks = self._checksums.get(slot.tensor, [])
        return (
            getattr(slot.owner, "max_norm", None) is not None
            or any(  # that of an Embedding
                before[0] != after[0] or bool(before[1] != after[1])
                for before, after in zip(marks[::2], marks[1::2], strict=False)
            )
        )

    def begin(self, module: nn.Module) -> bool:
        """Returns whether the call is observed, which one inside an observed call need not be."""
        if self._outermost is not None:
            return self._outermost is module
        inside = set(module.modules())
        self._observed = list({slot.tensor: None for slot in self._slots if slot.owner in inside})
        self._outermost = module
        self._take_checksums()
        return True

    def end(self, module: nn.Module) -> None:
        if self._outermost is module:
            self._outermost = None
            self._take_checksums()

    def _take_checksums(self) -> None:
        self._is_blind |= is_traced()
        for tensor in () if is_traced() else self._observed:
            values, kind = _sharding.local(tensor).detach(), _INTEGERS.get(tensor.itemsize)
            if kind and memory.is_plain(values) and not values.is_complex():
                mark = values.data_ptr(), values.view(kind).sum(dtype=kind)
                self._checksums.setdefault(tensor, []).append(mark)


@runs_while_compiling
def _note_compiled(kind: type) -> None:
    _compiled_classes.add(kind)


def _before_forward(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        _note_compiled(type(module))
    elif not (module in _observers and _observers[module].begin(module)):
        _remove_hooks(module)


def _after_forward(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and module in _observers:
        _observers[module].end(module)
        _remove_hooks(module)


def _remove_hooks(module: nn.Module) -> None:
    _observers.pop(module, None)
    remove_forward_hooks(module)
