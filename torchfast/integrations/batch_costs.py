"""Estimates the FLOPs of each batch of a run from a few exact counts."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from torchfast import FlopReport
from torchfast.common._reach import tensors_in

_SHARE_OF_TIME = 0.01
# Their work grows with the square of a sequence's length.
_ATTENTION = "scaled_dot_product_attention", "flex_attention", "bmm", "baddbmm"


class Work(NamedTuple):
    """FLOPs without and with recomputation. They are tensors if they depend on a batch's values."""

    model: Any
    hardware: Any


class _Size(NamedTuple):
    samples: int
    elements: int


class BatchCosts:
    """Estimates the FLOPs of each training batch from a few exact counts.

    It counts each new batch shape while counting takes under 1% of the time, and otherwise scales
    the count of the shape that is nearest in size.
    """

    def __init__(self) -> None:
        self._counted: dict[bytes, dict[object, tuple[_Size, FlopReport]]] = {}
        self._start, self._spent, self._last = time.perf_counter(), 0.0, 0.0

    def of(
        self, batch: Any, trained: bytes, count: Callable[[], FlopReport]
    ) -> tuple[Work, FlopReport]:
        """Returns the estimated FLOPs of `batch`, and the `FlopReport` that they were scaled from.

        `count()` makes an exact report, if one is needed. `trained` has the parameters'
        `requires_grad` flags, and a report is reused only for the same flags.
        """
        shapes = tuple(tensor.shape for tensor in tensors_in(batch))
        large = [shape for shape in shapes if len(shape) > 1] or [
            shape for shape in shapes if shape
        ]
        size = _Size(large[0][0], sum(map(math.prod, large))) if large else _Size(1, 1)
        counted, now = self._counted.setdefault(trained, {}), time.perf_counter()
        can_afford = self._spent + self._last <= _SHARE_OF_TIME * (now - self._start)
        if not counted or (can_afford and shapes not in counted):
            counted[shapes] = size, count()
            self._last = time.perf_counter() - now
            self._spent += self._last
        known, report = counted.get(shapes) or min(
            counted.values(), key=lambda each: abs(each[0].elements - size.elements)
        )
        growth = size.elements / max(known.elements, 1)
        scores = growth**2 * known.samples / max(size.samples, 1) * _share_within_documents(batch)
        attention = [report.by_operator[name] for name in _ATTENTION if name in report.by_operator]
        totals = []
        for name in ("model_flops", "hardware_flops"):
            quadratic = sum(getattr(each, name) for each in attention)
            totals.append((getattr(report, name) - quadratic) * growth + quadratic * scores)
        return Work(*totals), report


def _share_within_documents(batch: Any) -> float | Tensor:
    """The share of attention scores that lie within documents, for packed `position_ids`.

    A document of n tokens has n² scores, which is the sum of 2p + 1 over its positions p.
    """
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    if not isinstance(positions, Tensor) or positions.ndim != 2 or not positions.numel():
        return 1.0
    if batch.get("attention_mask") is not None:  # transformers then attends across documents
        return 1.0
    return ((2 * positions.float().mean() + 1) / positions.shape[1]).clamp(max=1)
