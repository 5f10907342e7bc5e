"""Notices any change to a model that would make a plan stale. The twin of bindings/watch.cpp."""

from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor

from torchfast._sharding import is_sharded, shard_of
from torchfast.ops import backends
from torchfast.ops.memory import is_plain

_dtype = attrgetter("dtype")


class Seen:
    """A record of what a plan read from a model.

    The plan is made from the copies and aliases that these methods return, so plan and record
    agree even if another thread is editing the model.
    """

    def __init__(self) -> None:
        self.slots: list[tuple[dict[str, Any], str, Any]] = []
        self.dicts: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self.sharded: list[Tensor] = []
        self.shards: list[Tensor] = []

    def table(self, owner: object, name: str) -> dict[str, Any]:
        """A copy of the dict that `owner` keeps under `name`."""
        live = owner.__dict__[name]
        self.slots.append((owner.__dict__, name, live))
        self.dicts.append((live, live.copy()))
        return self.dicts[-1][1]

    def tensor(self, tensor: Tensor) -> Tensor:
        """An alias that assignments to `tensor.data` do not reach; of a DTensor, its shard."""
        if is_sharded(tensor):
            self.sharded.append(tensor)
            self.shards.append(tensor := shard_of(tensor))
        if id(tensor) not in self.tensors:
            self.tensors[id(tensor)] = tensor, tensor.detach() if is_plain(tensor) else tensor
        return self.tensors[id(tensor)][1]


class Watch:
    def __init__(self, seen: Seen) -> None:
        self._backend = backends.requested()
        slots, dicts, tensors = seen.slots, seen.dicts, list(seen.tensors.values())
        self._sharded, self._shards = seen.sharded, seen.shards
        self._native = None
        if kernels := backends.inspector():
            self._native = kernels.watch(slots, dicts, tensors)
            slots, dicts, tensors = [], [], [tensors[i] for i in self._native.rest]
        self._twin = _PythonWatch(slots, dicts, tensors) if slots or tensors else None

    def pin(self) -> object | None:
        """None if anything has changed; otherwise an object to hold while the plan runs."""
        if backends.requested() != self._backend or (self._twin and not self._twin.holds()):
            return None
        if self._sharded and not all(map(is_, map(shard_of, self._sharded), self._shards)):
            return None
        return self._native.pin() if self._native else True


class _PythonWatch:
    """Written with `map`, so that its loops run in C."""

    def __init__(self, slots: list[Any], dicts: list[Any], tensors: list[Any]) -> None:
        self._empty = [live for live, copy in dicts if not copy]
        self._filled = [live for live, copy in dicts if copy]
        self._size = sum(len(copy) for _, copy in dicts)
        slots = slots + [(live, *item) for live, copy in dicts for item in copy.items()]
        self._owners, self._keys, self._values = ([slot[i] for slot in slots] for i in range(3))

        self._plain = [tensor for tensor, alias in tensors if alias is not tensor]
        self._aliases = [alias for tensor, alias in tensors if alias is not tensor]
        self._memory = self._memory_of(self._aliases)
        self._others = [tensor for tensor, alias in tensors if alias is tensor]
        self._outlines = list(map(_outline, self._others))

    @staticmethod
    def _memory_of(tensors: list[Tensor]) -> list[Any]:
        return list(chain(map(Tensor.data_ptr, tensors), map(_dtype, tensors)))

    def holds(self) -> bool:
        return (
            not any(self._empty)
            and sum(map(len, self._filled)) == self._size
            and all(map(is_, map(dict.get, self._owners, self._keys), self._values))
            and list(map(_outline, self._others)) == self._outlines
            and all(map(Tensor.is_set_to, self._plain, self._aliases))
            and self._memory_of(self._plain) == self._memory
        )


def _outline(tensor: Tensor) -> object:
    return type(tensor), tensor.shape, tensor.dtype, tensor.device
