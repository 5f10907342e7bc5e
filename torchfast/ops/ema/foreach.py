"""The EMA of many tensors in pure torch, in few calls."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from torchfast.ops import backends, memory
from torchfast.ops.ema.blend import Track, blend_
from torchfast.ops.internals import copy_all_, fused_sgd_

Pair = tuple[Tensor, Tensor]  # an average and its source

# The elements of a batch. On the CPU they stay in the cache; on a GPU each launch has enough work.
_CPU_BATCH, _GPU_BATCH = 1 << 20, 1 << 23

_SGD_AS_EMA = {
    "weight_decay": 1.0,
    "maximize": True,
    "momentum": 0.0,
    "dampening": 0.0,
    "nesterov": False,
    "is_first_step": False,
}


class ForeachEma:
    """Updates many EMA tensors in pure torch, in batches.

    Each of `tracks` pairs a model's tensor with its averages, of which number `index` is updated.
    `lerp` would let a NaN into the average, and turn an infinity into NaN. `blend_` guards against
    both, but launches too many operators to be called for each tensor.
    """

    def __init__(self, tracks: list[Track], index: int) -> None:
        copied = [(t.averages[index], t.source) for t in tracks if t.copy]
        self._copies = _columns([pair for pair in copied if _are_alike(*pair)])
        self._conversions = [pair for pair in copied if not _are_alike(*pair)]
        self._pairs = [(t.averages[index], t.source) for t in tracks if not t.copy]
        self._single = [pair for pair in self._pairs if not _suits_a_batch(*pair)]
        self._batches: list[_CheckedBatch | _GatheredBatch] = []
        batched = [pair for pair in self._pairs if _suits_a_batch(*pair)]
        for device, dtype in dict.fromkeys((a.device, a.dtype) for a, _ in batched):
            pairs = [(a, s) for a, s in batched if (a.device, a.dtype) == (device, dtype)]
            self._add_batches(pairs, backends.is_asynchronous(device))

    def _add_batches(self, pairs: list[Pair], is_on_gpu: bool) -> None:
        limit = _GPU_BATCH if is_on_gpu else _CPU_BATCH
        if is_on_gpu:
            self._single += [pair for pair in pairs if pair[0].numel() > limit]
            pairs = [pair for pair in pairs if pair[0].numel() <= limit]
        groups: list[list[Pair]] = []
        sizes: list[int] = []
        for pair in pairs:
            if not groups or sizes[-1] + pair[0].numel() > limit:
                groups.append([])
                sizes.append(0)
            groups[-1].append(pair)
            sizes[-1] += pair[0].numel()
        if not is_on_gpu:
            self._batches += map(_CheckedBatch, groups)
        elif groups:
            with torch.inference_mode(False):  # later updates may run outside of that mode
                scratch = pairs[0][0].new_empty(2, max(sizes))
                for group, size in zip(groups, sizes, strict=True):
                    self._batches.append(_GatheredBatch(group, scratch[:, :size]))

    def update(self, weight: float) -> None:
        if self._copies[0]:
            copy_all_(*self._copies)
        for pair in self._conversions:
            blend_(*pair, 1)
        is_mixing = weight not in (0, 1)
        for pair in self._single if is_mixing else self._pairs:
            blend_(*pair, weight)
        for batch in self._batches if is_mixing else ():
            batch.update(weight)


class _CheckedBatch:
    """Updates (average, model tensor) pairs on the CPU in one fused call, if all are finite.

    Otherwise, which is rare, each pair goes through `blend_`, which guards against NaN. The check
    also loads the tensors into the CPU cache for the update.
    """

    def __init__(self, pairs: list[Pair]) -> None:
        self._averages, self._sources = _columns(pairs)
        self._flat_averages = list(map(_flat, self._averages))

    def update(self, weight: float) -> None:
        products = map(torch.dot, self._flat_averages, map(_flat, self._sources))
        if not math.isfinite(sum(map(float, products))):
            for average, source in zip(self._averages, self._sources, strict=True):
                blend_(average, source, weight)
            return
        # SGD on the gradient `average - source` is the kernels' formula. `lerp` loses a -0.
        fused_sgd_(self._averages, self._sources, [], lr=weight, **_SGD_AS_EMA)
        increment_version(self._averages)


class _GatheredBatch:
    """Updates (average, model tensor) pairs on a GPU, as two flat copies in `scratch`.

    One call of `blend_` then guards all of them against NaN; a check for NaN would synchronize.
    """

    def __init__(self, pairs: list[Pair], scratch: Tensor) -> None:
        self._averages, sources = _columns(pairs)
        self._flat = scratch.unbind()
        self._average_copies, source_copies = (
            memory.views_like(self._averages, flat) for flat in self._flat
        )
        self._gathering = self._average_copies + source_copies, self._averages + sources

    def update(self, weight: float) -> None:
        copy_all_(*self._gathering)
        blend_(self._flat[0], self._flat[1], weight)
        copy_all_(self._averages, self._average_copies)


def _flat(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def _are_alike(average: Tensor, source: Tensor) -> bool:
    plain = memory.is_plain(average) and memory.is_plain(source) and not average.is_inference()
    return plain and average.dtype == source.dtype and average.device == source.device


def _suits_a_batch(average: Tensor, source: Tensor) -> bool:
    if average.dtype not in (torch.float32, torch.float64) or not _are_alike(average, source):
        return False
    has_one_layout = average.stride() == source.stride() == memory.dense_strides(average)
    return has_one_layout and average.numel() > 0 and not (average.is_neg() or source.is_neg())


def _columns(pairs: Sequence[Pair]) -> tuple[list[Tensor], list[Tensor]]:
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
