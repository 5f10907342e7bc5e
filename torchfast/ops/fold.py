"""Folds a normalisation into a layer's weight and bias. See csrc/math/fold.h.

Per output channel, in float64 and rounded once:

    scale = gamma / sqrt(var + eps);  weight *= scale;  bias = scale * (bias - mean) + beta
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from torchfast.ops import backends, memory
from torchfast.ops.rounding import round_to_nearest


class Fold(NamedTuple):
    weight: Tensor  # (channels, ...), or if transposed (inputs, channels / groups, ...)
    bias: Tensor  # this and the next four: (channels,)
    mean: Tensor
    var: Tensor
    gamma: Tensor | None
    beta: Tensor | None
    eps: float
    transposed_groups: int = 0  # 0 if the weight is not a transposed convolution's


class FoldError(ValueError):
    """Raised if a BatchNorm cannot be folded into its layer. No weight has been changed.

    `index` is the position of that pair in the list given to `fold_`, and `reason` the cause.
    """

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index, self.reason = index, reason


_BAD_STATISTIC, _OVERFLOW = range(2)
_FAULTS = (
    "the BatchNorm has a non-finite statistic, or a variance that is not above -eps",
    "the folded weights overflow {dtype}; fold in float32 instead",
)


def fold_(folds: Sequence[Fold]) -> None:
    """Folds BatchNorms into the weights and biases of their layers, in place.

    All pairs are validated first, so a FoldError leaves every tensor unchanged. Validating and
    writing each take one native call per device.
    """
    written = [tensor for fold in folds for tensor in (fold.weight, fold.bias)]
    for group in memory.overlapping(written):
        raise FoldError(group[1] // 2, "the layer shares its weight or bias with an earlier one")

    tables, faults, fallbacks = [], [], []
    waiting = list(range(len(folds)))
    while waiting:
        # `fold_table` rejects the folds of other devices faster than Python could filter them.
        device = folds[waiting[0]].weight.device
        indices, waiting = waiting, []
        if kernels := backends.kernels(device):
            table = kernels.fold_table([folds[i] for i in indices])
            tables.append(table)
            if fault := table.check():
                faults.append((indices[fault[0]], fault[1]))
            indices = [indices[i] for i in table.rest]
        for index in indices:
            if folds[index].weight.device != device:
                waiting.append(index)
                continue
            _require_valid(index, folds[index])
            with memory.writing(inference=False):
                fallbacks.append(_TorchFold(folds[index]))
                faults += [(index, fault) for fault in fallbacks[-1].faults()]
    if faults:
        index, kind = min(faults)
        raise FoldError(index, _FAULTS[kind].format(dtype=folds[index].weight.dtype))

    for fallback in fallbacks:
        with memory.writing(any(tensor.is_inference() for tensor in fallback.fold[:2])):
            fallback.apply()
    for table in tables:
        table.apply()
    increment_version(written)
    torch.clear_autocast_cache()  # autocast would reuse its casts of the old weights


def _require_valid(index: int, fold: Fold) -> None:
    """Raises FoldError, with `index`, if a layer and BatchNorm cannot be folded in pure torch.

    It is for pairs that the kernels rejected. Their tensors must be dense, have data and agree in
    channels, and the weight and bias must not be expanded.
    """
    groups = fold.transposed_groups
    channels = fold.weight.size(1) * groups if groups else len(fold.weight)
    for name, tensor in fold._asdict().items():
        if not isinstance(tensor, Tensor):
            continue
        try:
            memory.require_readable(tensor, f"its {name}")
        except (TypeError, ValueError) as error:
            raise FoldError(index, str(error)) from None
        if tensor.is_meta:
            raise FoldError(index, f"its {name} is on the meta device and has no values")
        if name != "weight" and tensor.shape != (channels,):
            raise FoldError(index, f"its {name} does not have {channels} channels")
        if name in ("weight", "bias") and memory.overlaps_itself(tensor):
            raise FoldError(index, f"its {name} is expanded: its elements share memory")


class _TorchFold:
    _CHUNK = 1 << 16  # elements that are held in float64 at a time

    def __init__(self, fold: Fold) -> None:
        self.fold = fold
        self._device = backends.CPU if fold.weight.is_mps else fold.weight.device  # for float64
        old_bias, mean, var = map(self._in_float64, (fold.bias, fold.mean, fold.var))
        gamma = torch.ones_like(var) if fold.gamma is None else self._in_float64(fold.gamma)
        beta = torch.zeros_like(var) if fold.beta is None else self._in_float64(fold.beta)
        self._scale = gamma / (var + fold.eps).sqrt()
        self._bias = round_folded(self._scale * (old_bias - mean) + beta, fold.bias.dtype)
        self._bad_statistic = not torch.cat([self._scale, mean, var, beta]).isfinite().all()

    def _in_float64(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device).double()

    def _folded_chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        weight, groups = self.fold.weight, self.fold.transposed_groups
        step = max(1, self._CHUNK * len(weight) // max(1, weight.numel()))
        for start in range(0, len(weight), step):
            chunk = weight[start : start + step]
            rows = torch.arange(start, start + len(chunk), device=self._device)
            if groups:
                scale = self._scale.view(groups, -1)[rows // (len(weight) // groups)]
            else:
                scale = self._scale[rows, None]
            scale = scale.view(*scale.shape, *[1] * (weight.ndim - 2))
            yield chunk, round_folded(self._in_float64(chunk) * scale, weight.dtype)

    def faults(self) -> Iterator[int]:
        if self._bad_statistic:
            yield _BAD_STATISTIC
        elif _overflowed(self.fold.bias, self._bias) or (
            self._may_overflow() and any(_overflowed(*pair) for pair in self._folded_chunks())
        ):
            yield _OVERFLOW

    def _may_overflow(self) -> bool:
        weight = self.fold.weight
        if weight.numel() == 0:
            return False
        largest = float(torch.maximum(weight.amax(), -weight.amin()))
        return not largest * float(self._scale.abs().max()) < torch.finfo(weight.dtype).max

    def apply(self) -> None:
        for chunk, folded in self._folded_chunks():
            chunk.copy_(folded)
        self.fold.bias.copy_(self._bias)


def round_folded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds the float64 results of folding a BatchNorm to `dtype`.

    float32 subnormals, which slow inference, become zero.
    """
    rounded = round_to_nearest(values, dtype)
    if dtype == torch.float32:
        rounded.masked_fill_(rounded.abs() < torch.finfo(dtype).tiny, 0)
    return rounded


def _overflowed(old: Tensor, new: Tensor) -> bool:
    return bool((old.isfinite().to(new.device) & ~new.isfinite()).any())
