"""The EMA of many tensors in pure torch, in few passes and few calls."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from torchfast.ops import backends
from torchfast.ops.ema.blend import Track, blend_
from torchfast.ops.internals import copy_all_, version_of
from torchfast.ops.memory import is_plain

Pair = tuple[Tensor, Tensor]  # an average and its source

_PIECE_SIZE = 1 << 18
# From a weight that rounds to 0.5 upwards, `lerp` starts from the source, and can give inf - inf.
_SMALL_WEIGHT = 0.499


class ForeachEma:
    """`blend_` for one average of each track.

    `lerp` mishandles infinities and negative zeros, and guarding against that takes several more
    passes. So `lerp` gets only the parameters whose averages hold neither. They are searched again
    after any outside write to an average. Small vectors are packed, and guarded together.
    """

    _PACKED_SIZE = 8192

    def __init__(self, tracks: list[Track], index: int) -> None:
        self._copied = [(t.averages[index], t.source) for t in tracks if t.copy]
        self._pairs = [(t.averages[index], t.source) for t in tracks if not t.copy]
        self._irregular: list[Pair] = []
        self._large: list[Pair] = []
        vectors = defaultdict(list)
        for track in (track for track in tracks if not track.copy):
            pair = average, _ = track.averages[index], track.source
            if not self._alike(*pair) or average.dtype not in (torch.float32, torch.float64):
                self._irregular.append(pair)
            elif average.ndim == 1 and len(average) <= self._PACKED_SIZE:
                vectors[average.device, average.dtype].append(pair)
            else:
                (self._large if track.parameter else self._irregular).append(pair)
        self._packs = [_Pack(pairs) for pairs in vectors.values()]
        self._copies = _columns([pair for pair in self._copied if self._alike(*pair)])
        self._conversions = [pair for pair in self._copied if not self._alike(*pair)]
        self._versions: list[int] | None = None

    @staticmethod
    def _alike(average: Tensor, source: Tensor) -> bool:
        plain = is_plain(average) and is_plain(source) and not average.is_inference()
        return plain and average.dtype == source.dtype and average.device == source.device

    def _current_versions(self) -> list[int]:
        return [version_of(average) for average, _ in self._large]

    def _find_special_values(self) -> None:
        self._guarded, self._unguarded = list(self._irregular), list[Pair]()
        for pair in self._large:
            if _has_special_values(pair[0]):
                self._guarded.append(pair)
            else:
                self._unguarded += _pieces(*pair)

    def update(self, weight: float) -> None:
        if self._copies[0]:
            copy_all_(*self._copies)
        for pair in self._conversions:
            blend_(*pair, 1)
        if weight in (0, 1):
            for pair in self._pairs:
                blend_(*pair, weight)
            return
        if self._current_versions() != self._versions:
            self._find_special_values()
        for pack in self._packs:
            pack.update(weight)
        for pair in self._guarded:
            blend_(*pair, weight)
        stayed_finite = [_lerp_(average, source, weight) for average, source in self._unguarded]
        self._versions = self._current_versions() if all(stayed_finite) else None


def _pieces(average: Tensor, source: Tensor) -> list[Pair]:
    """Cuts a pair on the CPU into vectors that stay in the cache between two passes."""
    order = average.dim_order()
    dense = average.permute(order), source.permute(order)
    if not (average.is_cpu and all(tensor.is_contiguous() for tensor in dense)):
        return [(average, source)]
    return list(zip(*(tensor.view(-1).split(_PIECE_SIZE) for tensor in dense), strict=True))


def _lerp_(average: Tensor, source: Tensor, weight: float) -> bool:
    """Updates an average that has no special values. Returns false if it may have some now."""
    is_safe_for_any_source = weight < _SMALL_WEIGHT
    if backends.is_asynchronous(source.device):  # looking at the values would wait for the device
        if is_safe_for_any_source:
            torch.where(average.isinf(), source, average.lerp(source, weight), out=average)
        else:
            blend_(average, source, weight)
        return True
    if is_safe_for_any_source:
        return _seems_finite(average.lerp_(source, weight))
    if not _seems_finite(source):
        blend_(average, source, weight)
        return False
    average.lerp_(source, weight)
    return True


def _seems_finite(tensor: Tensor) -> bool:
    """False for any inf or NaN, and for huge values. A dot product is torch's fastest reduction."""
    return math.isfinite(tensor.dot(tensor) if tensor.ndim == 1 else tensor.sum())


class _Pack:
    """Vectors of one dtype, updated as one through memory that is kept between updates."""

    def __init__(self, pairs: list[Pair]) -> None:
        self._averages, self._sources = _columns(pairs)
        sizes = [len(average) for average in self._averages]
        with torch.inference_mode(False):
            self._old, self._new = (self._averages[0].new_empty(sum(sizes)) for _ in range(2))
            self._spare = torch.empty_like(self._old)
            self._mask = torch.empty_like(self._old, dtype=torch.bool)
            self._parts = self._new.split(sizes)

    def update(self, weight: float) -> None:
        old, new = torch.cat(self._averages, out=self._old), torch.cat(self._sources, out=self._new)
        torch.eq(torch.abs(old, out=self._spare), math.inf, out=self._mask)
        torch.where(self._mask, new, old, out=old)  # an infinite average takes the source
        torch.eq(old, new, out=self._mask)
        torch.where(self._mask, old, new.sub_(old).mul_(weight).add_(old), out=new)
        copy_all_(self._averages, self._parts)


def _columns(pairs: list[Pair]) -> tuple[list[Tensor], list[Tensor]]:
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _has_special_values(tensor: Tensor) -> bool:
    """Two reductions, which allocate nothing. -0 has the bits of the smallest integer."""
    if tensor.numel() == 0 or tensor.is_neg():
        return True
    bits = tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int64)
    return bool(~tensor.sum().isfinite() | (bits.amin() == torch.iinfo(bits.dtype).min))
