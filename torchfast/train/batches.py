"""Converts the user's data to batches of named values, and splits them between ranks."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from torchfast.common import _random
from torchfast.common._running import Example
from torchfast.data import Loader


class Batch(NamedTuple):
    values: dict[str, Any]  # "input", "target", and whatever else the data has
    size: int

    @classmethod
    def of(cls, item: Any) -> "Batch":
        if isinstance(item, Tensor):
            item = (item,)
        if isinstance(item, list | tuple) and len(item) in (1, 2):
            item = dict(zip(("input", "target"), item, strict=False))
        if not isinstance(item, Mapping) or "input" not in item:
            raise TypeError(
                "a batch must be (input, target), or a dict with the key 'input' and any others; "
                "several arguments of the model go into input as a tuple or a dict"
            )
        values = {"target": None, **item}
        first = next(_columns([values["target"], values["input"]]), None)
        if first is None or not len(first):
            raise ValueError("a batch holds no samples")
        return cls(values, len(first))

    @property
    def example(self) -> Example:
        given = self.values["input"]
        if isinstance(given, Mapping):
            return Example((), dict(given))
        return Example(tuple(given) if type(given) in (list, tuple) else (given,), {})

    def to(self, device: torch.device) -> "Batch":
        def moved(column: Any) -> Any:
            return (
                column.to(device, non_blocking=device.type == "cuda")
                if isinstance(column, Tensor)
                else column
            )

        return Batch(_mapped(moved, self.values), self.size)

    def part(self, rank: int, ranks: int) -> "Batch":
        if any(len(column) != self.size for column in _columns(self.values)):
            raise ValueError(
                "a batch cannot be cut between ranks unless all its tensors have a row for each "
                "sample; give data as a function (rank, ranks) that returns one rank's batches"
            )
        start, stop = (-(-self.size * index // ranks) for index in (rank, rank + 1))
        return Batch(_mapped(lambda column: column[start:stop], self.values), stop - start)


def _is_column(value: Any) -> bool:
    """True for a tensor, an array or a list of ids, which has an entry for each sample."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], str | int | float)
    return getattr(value, "ndim", 0) > 0


def _mapped(function: Any, value: Any) -> Any:
    if _is_column(value):
        return function(value)
    if isinstance(value, Mapping):
        return {key: _mapped(function, item) for key, item in value.items()}
    return [_mapped(function, item) for item in value] if type(value) in (list, tuple) else value


def _columns(value: Any) -> Iterator[Any]:
    if _is_column(value):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _columns(item)


def seed_of(*words: object) -> int:
    return zlib.crc32(repr(words).encode())


class Feed:
    """Iterates over the user's training or validation `data` on one rank, epoch by epoch.

    `is_own` is true if the data gives each rank different batches, as with a DistributedSampler.
    Otherwise all ranks read the same batches.
    """

    def __init__(self, data: Any, rank: int, ranks: int, seed: int) -> None:
        sampler = getattr(data, "sampler", None)
        is_sampled = isinstance(sampler, DistributedSampler)
        if isinstance(sampler, DistributedSampler) and (sampler.rank, sampler.num_replicas) != (
            rank,
            ranks,
        ):
            raise ValueError(
                f"the DistributedSampler does not fit these workers: it has rank={sampler.rank} "
                f"and num_replicas={sampler.num_replicas}, but this worker reads the data as rank "
                f"{rank} of {ranks}; leave it out of the DataLoader"
            )
        self.is_own = callable(data) or is_sampled or isinstance(data, Loader)
        self._data, self._rank, self._ranks, self._seed = data, rank, ranks, seed
        self._begun: Iterator[Batch] | None = None

    def peek(self) -> Batch | None:
        """The first batch, which epoch 0 will still yield."""
        first = next(batches := self._read(0), None)
        self._begun = chain([first] if first else [], batches)
        return first

    def epoch(self, epoch: int) -> Iterator[Batch]:
        begun, self._begun = self._begun, None
        return begun if begun and epoch == 0 else self._read(epoch)

    def _read(self, epoch: int) -> Iterator[Batch]:
        data = self._data
        if isinstance(data, Sequence):
            yield from map(Batch.of, data)
            return
        # Reseeding keeps shuffling and augmentation independent of the model's use of the RNG, and
        # so equal on every rank.
        words = "data", self._seed, self._rank * self.is_own, epoch
        _random.seed(seed_of(words))
        data = data(self._rank, self._ranks) if callable(data) else data
        if isinstance(data, Loader):
            data = data._part(self._rank, self._ranks)
        for holder in (data, getattr(data, "sampler", None)):
            if holder is not None and hasattr(holder, "set_epoch"):
                holder.set_epoch(epoch)
            if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
                generator.manual_seed(seed_of(words))
        items = iter(data)
        for index in count():
            _random.seed(seed_of(words, index))
            if (item := next(items, items)) is items:
                return
            yield Batch.of(item)
