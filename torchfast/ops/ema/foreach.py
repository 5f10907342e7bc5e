"""The EMA of many tensors in pure torch, in one pass and few calls."""

import math
import warnings
from collections.abc import Sequence
from itertools import compress
from operator import ne

import torch
from torch import Tensor

from torchfast.ops.ema.blend import Track, blend_
from torchfast.ops.internals import copy_all_, lerp_all_, norm_all, version_of
from torchfast.ops.memory import is_plain

Pair = tuple[Tensor, Tensor]  # an average and its source


class ForeachEma:
    """`blend_` for one average of each track.

    `lerp` mishandles infinities and negative zeros, and guarding against that takes several more
    passes. So only the pairs that hold such values are guarded. They are looked for at the first
    update, and after an average was read and then written. `repair` finds those that come later.
    """

    def __init__(self, tracks: list[Track], index: int) -> None:
        copied = [(t.averages[index], t.source) for t in tracks if t.copy]
        self._copies = _columns([pair for pair in copied if _are_alike(*pair)])
        self._conversions = [pair for pair in copied if not _are_alike(*pair)]
        self._pairs = [(t.averages[index], t.source) for t in tracks if not t.copy]
        self._regular = [pair for pair in self._pairs if _suits_lerp(*pair)]
        self._irregular = [pair for pair in self._pairs if not _suits_lerp(*pair)]
        self._averages = [average for average, _ in self._regular]
        # The averages' versions when they were last handed out, or None after an update.
        self._versions: list[int] | None = [-1] * len(self._regular)
        self._is_special = [False] * len(self._regular)
        self._guarded, self._unguarded = self._irregular, _columns([])

    @property
    def may_need_repair(self) -> bool:
        return self._versions is None

    def update(self, weight: float) -> None:
        if self._copies[0]:
            copy_all_(*self._copies)
        for pair in self._conversions:
            blend_(*pair, 1)
        if weight in (0, 1):
            for pair in self._pairs:
                blend_(*pair, weight)
            return
        if self._versions is not None:
            are_written = map(ne, map(version_of, self._averages), self._versions)
            self._classify(list(compress(range(len(self._averages)), are_written)))
            self._versions = None
        for pair in self._guarded:
            blend_(*pair, weight)
        if self._unguarded[0]:
            lerp_all_(*self._unguarded, weight)

    def repair(self) -> None:
        """Mends the averages whose source has been infinite since they were last looked at.

        `lerp` has made NaN of those elements. They take the source, as an infinite average does.
        """
        self._versions = list(map(version_of, self._averages))
        averages, sources = self._unguarded
        has_lost_history = False
        for i in _not_finite(averages):
            is_lost = averages[i].isnan()
            has_lost_history |= bool((is_lost & sources[i].isfinite()).any())
            torch.where(is_lost, sources[i], averages[i], out=averages[i])
        if has_lost_history:
            warnings.warn(
                "some of the model's values were NaN or infinite at an earlier update, so their "
                "averages begin again from their present values; skip_nonfinite=True prevents that",
                RuntimeWarning,
                stacklevel=2,
            )

    def _classify(self, positions: list[int]) -> None:
        if not positions:
            return
        averages, sources = _columns([self._regular[i] for i in positions])
        special = {*_not_finite(averages), *_not_finite(sources)}
        for k, i in enumerate(positions):
            self._is_special[i] = k in special or _has_negative_zero(averages[k])
        self._guarded = self._irregular + list(compress(self._regular, self._is_special))
        pairs = zip(self._regular, self._is_special, strict=True)
        self._unguarded = _columns([pair for pair, is_special in pairs if not is_special])


def _are_alike(average: Tensor, source: Tensor) -> bool:
    plain = is_plain(average) and is_plain(source) and not average.is_inference()
    return plain and average.dtype == source.dtype and average.device == source.device


def _suits_lerp(average: Tensor, source: Tensor) -> bool:
    is_wide = average.dtype in (torch.float32, torch.float64)
    return is_wide and _are_alike(average, source) and average.numel() > 0 and not average.is_neg()


def _columns(pairs: list[Pair]) -> tuple[list[Tensor], list[Tensor]]:
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _not_finite(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of the tensors that hold an inf or NaN, or values so huge that they may."""
    norms = norm_all(list(tensors), 2) if tensors else ()
    return [i for i, norm in enumerate(norms) if not math.isfinite(norm)]


def _has_negative_zero(tensor: Tensor) -> bool:
    """-0 has the bits of the smallest integer."""
    bits = tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int64)
    return bool(bits.amin() == torch.iinfo(bits.dtype).min)
