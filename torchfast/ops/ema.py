"""average += weight * (source - average), where weight = 1 - decay. See csrc/math/ema.h."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from torchfast.ops import backends
from torchfast.ops.internals import copy_all_, lerp_all_, version_of
from torchfast.ops.memory import is_plain, overlapping, writing
from torchfast.ops.rounding import dither, narrow, noise_key

if TYPE_CHECKING:
    from torchfast.ops import _cpu


MAX_AVERAGES = 8
Pair = tuple[Tensor, Tensor]


class Track(NamedTuple):
    """A tensor and its averages, all of one shape."""

    source: Tensor
    averages: tuple[Tensor, ...]
    copy: bool = False  # follow the source exactly, whatever the weight
    salt: int = 0  # gives each tensor its own rounding noise
    parameter: bool = False  # unlike a buffer, it does not turn into a mask of -inf


def blend_(
    average: Tensor, source: Tensor, weight: float | Tensor, key: Tensor | None = None
) -> None:
    """The reference: any dtypes, layouts and devices, and the kernels' result bit for bit.

    With a `key`, the average is bfloat16 and is rounded stochastically.
    """
    source, known = source.to(average.device), not isinstance(weight, Tensor)
    if known and weight == 0:
        return
    if known and weight == 1:
        converted = narrow(source, average.dtype) if average.is_floating_point() else source
        average.copy_(converted.clone() if any(overlapping([average, converted])) else converted)
        return
    a, s = (t.to(_wide(average.dtype, source.dtype)) for t in (average, source))
    # The special cases are those of Blend::moved.
    moved = torch.where(a == s, a, torch.where(a.isinf(), s, (s - a).mul_(weight).add_(a)))
    if isinstance(weight, Tensor):  # its value stays on the device
        moved = torch.where(weight == 1, s, torch.where(weight == 0, a, moved))
    rounded = narrow(moved, average.dtype) if key is None else dither(moved, key, average)
    if key is not None and isinstance(weight, Tensor):
        rounded = torch.where(weight == 1, narrow(s, average.dtype), rounded)
    average.copy_(rounded)


def _blend_track_(track: Track, index: int, weight: float | Tensor, noise: int | Tensor) -> None:
    average = track.averages[index]
    dithered = average.dtype == torch.bfloat16 and (isinstance(noise, Tensor) or noise >= 0)
    key = noise_key(noise, track.salt, index) if dithered else None
    blend_(average, track.source, 1 if track.copy else weight, key)


def _wide(*dtypes: torch.dtype) -> torch.dtype:
    wide = torch.float32
    for dtype in dtypes:
        wide = torch.promote_types(wide, dtype) if dtype.itemsize > 2 else wide
    return wide


class EmaPlan:
    """Tracks sorted by who updates them. No average may overlap another, or any source.

    `in_order` are tracks that break that rule; they run last, one by one. The native part holds
    raw pointers and no tensors. The caller sees to it that these have not moved, and that
    autograd learns of the writes if `native` is not empty.
    """

    def __init__(self, tracks: Sequence[Track], in_order: Sequence[Track] = ()) -> None:
        count = len(tracks[0].averages) if tracks else 0
        by_device = defaultdict(list)
        for track in tracks:
            by_device[track.averages[0].device].append(track)

        self.native: dict[torch.device, _cpu.EmaPlan] = {}
        self._apart: list[Track] = []
        for device, group in by_device.items():
            if kernels := backends.kernels(device):
                self.native[device] = kernels.plan_ema(group, count)
                group = [group[i] for i in self.native[device].rest]
            self._apart += group
        self._in_order = list(in_order)
        self.rest = self._apart + self._in_order
        self._twins: list[_ForeachEma] = []
        self._inference = any(a.is_inference() for track in self.rest for a in track.averages)

    def take_rest(self) -> list[Track]:
        """Leaves only the native part, and returns the other tracks."""
        rest, self.rest, self._apart, self._in_order = self.rest, [], [], []
        return rest

    def sources_are_finite(self) -> bool:
        """But for values that equal their average, as those of a constant mask of -inf do."""
        floats = [
            track
            for track in self.rest
            if track.source.is_floating_point() or track.source.is_complex()
        ]
        with writing(self._inference):
            suspects = [track for track in floats if not track.source.sum().isfinite()]
            return all(plan.sources_are_finite() for plan in self.native.values()) and all(
                (source.isfinite() | (source == averages[0].to(source.device))).all()
                for source, averages, *_ in suspects
            )

    def update(self, weights: Sequence[float] | Tensor, noise: int | Tensor = -1) -> None:
        """One weight per average. A float64 tensor of them is read on the device, when it runs.

        Unless `noise` is negative, it selects the stochastic rounding of bfloat16 averages.
        """
        if self.rest:
            with writing(self._inference):
                self._update_rest(weights, noise)
        for device, plan in self.native.items():
            if isinstance(weights, Tensor):
                step = weights.new_empty(1 + MAX_AVERAGES, device=device).fill_(noise)
                step[1 : 1 + len(weights)] = weights
                plan.update_from(step)
            else:
                plan.update(weights, float(noise))

    def _update_rest(self, weights: Sequence[float] | Tensor, noise: int | Tensor) -> None:
        singly = self.rest
        if not isinstance(weights, Tensor) and noise < 0:
            singly = self._in_order
            self._twins = self._twins or [_ForeachEma(self._apart, k) for k in range(len(weights))]
            for twin, weight in zip(self._twins, weights, strict=True):
                twin.update(weight)
        for track in singly:
            for k in range(len(track.averages)):
                _blend_track_(track, k, weights[k], noise)


class _ForeachEma:
    """`blend_` for many tensors, at the speed of torch's multi-tensor operators.

    `lerp` spoils infinities and negative zeros, and guarding it takes several more passes. So it
    gets only the parameters whose averages hold neither, which are found again whenever someone
    else has written to one. Vectors are packed, and guarded together.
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
        self._guarded, smooth = list(self._irregular), list[Pair]()
        for pair in self._large:
            (self._guarded if _has_special_values(pair[0]) else smooth).append(pair)
        self._smooth = _columns(smooth)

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
        if self._smooth[0]:
            lerp_all_(*self._smooth, weight)
        self._versions = self._current_versions()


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
