"""Detects any change to a model that makes a cache stale. See bindings/change_detector.h."""

from collections.abc import Callable, Collection, Mapping
from itertools import compress, pairwise
from operator import attrgetter, contains, is_, ne
from typing import Any, NamedTuple

from torch import Tensor

from torchfast.common._sharding import is_sharded, shard_of
from torchfast.ops import backends
from torchfast.ops.memory import identity, is_plain, require_readable, span

# With the strides, the number of elements tells the shape, and is quicker to read.
_LAYOUT: tuple[Callable[[Tensor], Any], ...] = attrgetter("dtype"), Tensor.stride, Tensor.numel


class ModelSnapshot:
    """Records the dicts and tensors that a cache reads from a model, and keeps them alive.

    The cache is made from the copies and aliases that these methods return, so cache and
    snapshot agree even if another thread is editing the model.
    """

    def __init__(self) -> None:
        # By id: the dict, the items that were seen in it, and whether those were all of them.
        self.dicts: dict[int, tuple[dict[str, Any], dict[str, Any], bool]] = {}
        self.tensors: dict[int, tuple[Tensor, Tensor]] = {}  # by id: the tensor and its alias
        self.sharded: list[Tensor] = []
        self.shards: list[Tensor] = []

    def table(self, owner: object, name: str) -> dict[str, Any]:
        """Returns a copy of the dict `owner.<name>`, and records it for change detection."""
        return self.all_items(self.item(owner.__dict__, name))

    def all_items(self, live: dict[str, Any]) -> dict[str, Any]:
        """Returns a copy of the dict `live`, and records it so that changes are detected.

        A new key counts as a change too.
        """
        self.dicts[id(live)] = live, dict(live), True
        return self.dicts[id(live)][1].copy()

    def item(self, live: dict[Any, Any], key: object) -> Any:
        """Returns `live[key]`, and records it so that its replacement is detected as a change.

        The dict's other items may change freely.
        """
        seen: dict[Any, Any] = self.dicts.setdefault(id(live), (live, {}, False))[1]
        return seen.setdefault(key, live[key])

    def disregard(self, owner: object, name: str, key: str, while_in: set[str]) -> None:
        """Exempts the value of `key` in the recorded dict `owner.<name>` from change detection.

        The exemption lasts as long as `key` is in the set `while_in`.
        """
        live = self.dicts[id(owner.__dict__)][1][name]
        self.dicts[id(live)][1][key] = while_in

    def tensor(self, tensor: Tensor) -> Tensor:
        """Records a tensor for change detection, and returns a detached view of its current memory.

        For a DTensor, the view is of this rank's shard.
        """
        if is_sharded(tensor):
            self.sharded.append(tensor)
            self.shards.append(tensor := shard_of(tensor))
        if id(tensor) not in self.tensors:
            self.tensors[id(tensor)] = tensor, tensor.detach() if is_plain(tensor) else tensor
        return self.tensors[id(tensor)][1]


class ChangeDetector:
    """Detects whether a model's dicts or tensors have changed since a cache was built from them.

    It compares objects, addresses and layouts with those in a `ModelSnapshot`, and reads no values.
    """

    def __init__(self) -> None:
        self._backend = backends.overridden()
        self._sharded: list[Tensor] = []
        self._shards: list[Tensor] = []
        self._native = kernels.change_detector() if (kernels := backends.inspector()) else None
        self._fallback: _PythonDetector | None = None

    def add(
        self,
        snapshot: ModelSnapshot,
        written: Collection[int],
        address_setters: Mapping[int, Callable[[int], None]],
    ) -> None:
        """Adds the dicts and tensors of `snapshot` to those that `check` examines for changes.

        Args:
            snapshot: What a cache has read from a model. It has a detached view of each tensor.
            written: The ids of the views that the cache writes to.
            address_setters: By the id of a view, a function that takes its tensor's new address.
                Such a tensor may be replaced by one of the same dtype, device and layout without
                making the cache stale.
        """
        self._sharded += snapshot.sharded
        self._shards += snapshot.shards
        dicts = list(snapshot.dicts.values())
        tensors = [
            _Tracked(tensor, alias, id(alias) in written, address_setters.get(id(alias)))
            for tensor, alias in snapshot.tensors.values()
        ]
        if self._native:
            dicts, tensors = [], [tensors[i] for i in self._native.add(dicts, tensors)]
        if dicts or tensors:
            self._fallback = self._fallback or _PythonDetector(may_follow=self._native is None)
            self._fallback.add(dicts, tensors)

    def check(self, allow_moves: bool) -> object | None:
        """Returns None if a recorded dict or tensor, or the requested backend, has changed.

        Otherwise it returns an object that keeps the storages alive. With `allow_moves`, a tensor
        that has an address setter may have a new address without counting as changed.
        """
        if backends.overridden() != self._backend or (
            self._fallback and not self._fallback.is_unchanged(allow_moves)
        ):
            return None
        if self._sharded and not all(map(is_, map(shard_of, self._sharded), self._shards)):
            return None
        return self._native.check(allow_moves) if self._native else True


class _Tracked(NamedTuple):
    tensor: Tensor
    alias: Tensor
    is_written: bool
    on_move: Callable[[int], None] | None


class _PythonDetector:
    """The Python fallback of `ChangeDetector`, which finds changes to recorded dicts and tensors.

    With `may_follow`, a tensor whose `.data` was replaced need not count as changed, though one
    replaced in its dict does. That needs an overlap check of all tensors, so it is off if a native
    detector tracks some of them. The checks use `map`, so that their loops run in C.
    """

    def __init__(self, may_follow: bool) -> None:
        self._may_follow, self._size = may_follow, 0
        self._empty: tuple[list[Any], ...] = [], []  # the dicts and keys that hold empty tables
        self._filled: list[dict[Any, Any]] = []
        self._items: tuple[list[Any], ...] = [], [], []  # the dicts, keys and values
        # containers, and the key that each must contain.
        self._free_keys: tuple[list[Any], ...] = [], []
        self._plain: list[_Tracked] = []
        self._tensors: list[Tensor] = []  # this list and the next two parallel `_plain`
        self._addresses: list[int] = []
        self._layouts: list[list[Any]] = [[] for _ in _LAYOUT]
        self._spans: list[tuple[int, int, int]] = []  # made at the first move
        self._others: list[Tensor] = []
        self._other_metadata: list[object] = []

    def add(self, dicts: list[Any], tensors: list[_Tracked]) -> None:
        empty = {id(live) for live, seen, whole in dicts if whole and not seen}
        for live, seen, whole in dicts:
            if whole and seen:
                self._filled.append(live)
                self._size += len(seen)
            for key, value in seen.items():
                if id(value) in empty:  # most tables are empty, and any empty dict is equivalent
                    self._empty[0].append(live)
                    self._empty[1].append(key)
                elif type(value) is set:
                    self._free_keys[0].extend((live, value))
                    self._free_keys[1].extend((key, key))
                else:
                    for column, part in zip(self._items, (live, key, value), strict=True):
                        column.append(part)
        for tracked in tensors:
            tensor, alias = tracked[:2]
            if _can_compare_views(tensor, alias):
                self._plain.append(tracked)
                self._tensors.append(tensor)
                self._addresses.append(alias.data_ptr())
                for column, read in zip(self._layouts, _LAYOUT, strict=True):
                    column.append(read(alias))
            else:
                self._others.append(tensor)
                self._other_metadata.append(_metadata_of(alias))

    def is_unchanged(self, allow_moves: bool) -> bool:
        owners, keys, values = self._items
        if not (
            not any(map(dict.get, *self._empty))
            and sum(map(len, self._filled)) == self._size
            and all(map(is_, map(dict.get, owners, keys), values))
            and all(map(contains, *self._free_keys))
            and list(map(_metadata_of, self._others)) == self._other_metadata
            and [list(map(read, self._tensors)) for read in _LAYOUT] == self._layouts
        ):
            return False
        addresses = list(map(Tensor.data_ptr, self._tensors))
        if addresses == self._addresses:
            return True
        moved = list(compress(range(len(addresses)), map(ne, addresses, self._addresses)))
        return allow_moves and self._may_follow and self._follow(moved)

    def _follow(self, moved: list[int]) -> bool:
        """Updates the cached addresses of the tensors at the indices `moved`, whose `.data` is new.

        Returns False if one has no address setter or has another layout, or if tensors overlap.
        """
        self._spans += (span(tracked.alias) for tracked in self._plain[len(self._spans) :])
        now = [self._tensors[i].detach() for i in moved]
        for i, tensor in zip(moved, now, strict=True):
            if not (self._plain[i].on_move and _are_alike(tensor, self._plain[i].alias)):
                return False
            self._spans[i] = span(tensor)
        ordered = sorted(self._spans)
        if any(a[2] > b[1] and a[0] == b[0] for a, b in pairwise(ordered)):
            return False
        for i, tensor in zip(moved, now, strict=True):
            self._plain[i].alias.data = tensor
            self._addresses[i] = tensor.data_ptr()
            self._plain[i].on_move(self._addresses[i])  # type: ignore[misc]
        return True


def _are_alike(tensor: Tensor, alias: Tensor) -> bool:
    try:
        require_readable(tensor, "the tensor")
    except (TypeError, ValueError):
        return False
    views = [(t.device, t.shape, t.stride(), t.is_neg(), t.is_conj()) for t in (tensor, alias)]
    return is_plain(tensor) and views[0] == views[1]


def _can_compare_views(tensor: Tensor, alias: Tensor) -> bool:
    """True if address and layout suffice to tell whether `tensor` still matches its view `alias`.

    They do not show conjugation, negation or a device. So this is false for complex, negated and
    empty tensors, and for those without plain storage, which are their own `alias`.
    """
    return alias is not tensor and alias.numel() > 0 and not (alias.is_neg() or alias.is_complex())


def _metadata_of(tensor: Tensor) -> object:
    if is_plain(tensor):
        return identity(tensor)
    return type(tensor), tensor.shape, tensor.dtype, tensor.device
