"""Follows channels through the operators that only rearrange a tensor.

No operator needs a rule of its own: it is run again, on integers that label the channels.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from torchfast._internals import tree_map_only
from torchfast.fold.record import Step, Value

FOREIGN = -1  # the label of an element that comes from elsewhere


class Stays(Exception):
    """The reason why a BatchNorm cannot be folded in the way that was tried."""


def _passes(step: Step, removed: Container[nn.Module]) -> bool:
    if step.name == "detach" and not step.outputs[0].readers:
        return False  # on its way out of torch, as by `numpy()`
    return step.move is not None or step.module in removed


def upstream(value: Value, removed: Container[nn.Module]) -> list[Step | None]:
    """The steps that computed the elements of `value`. `removed` BatchNorms count as moves."""
    found, seen, pending = [], {value}, [value]
    while pending:
        source = pending.pop().source
        if source is None or not _passes(source, removed):
            found.append(source)
        else:
            pending += [each for each in dict.fromkeys(source.inputs) if each not in seen]
            seen.update(source.inputs)
    return found


@dataclass
class Region:
    """All that becomes of some values through moves, up to the steps that really read them."""

    values: list[Value]
    moves: list[Step] = field(default_factory=list)
    readers: list[Step] = field(default_factory=list)

    @classmethod
    def after(cls, seeds: Iterable[Value], removed: Container[nn.Module]) -> "Region":
        region, seen = cls(list(seeds)), set()
        for value in region.values:  # grows on the way
            for step in value.readers:
                if step not in seen:
                    seen.add(step)
                    passes = _passes(step, removed)
                    (region.moves if passes else region.readers).append(step)
                    region.values += step.outputs * passes
        region.moves.sort(key=lambda step: step.time)
        return region

    def labels(self, seeds: dict[Value, tuple[int, int]]) -> Callable[[Value], Tensor]:
        """The label of each element of each value. A seed has its (channel axis, first label)."""
        known = {}
        for value, (axis, first) in seeds.items():
            numbers = first + torch.arange(value.shape[axis], dtype=torch.int32, device="cpu")
            known[value] = numbers.view(-1, *[1] * (len(value.shape) - axis - 1))

        def labels_of(value: Value) -> Tensor:
            # With the real strides, as a view depends on them. Foreign values may be expanded.
            if value not in known:
                return torch.full(value.shape, FOREIGN, dtype=torch.int32, device="cpu")
            shaped = torch.empty_strided(
                value.shape, value.strides, dtype=torch.int32, device="cpu"
            )
            return shaped.copy_(known[value])

        for step in self.moves:
            if step.move is None:
                result = labels_of(step.inputs[0])
            else:
                op, args, kwargs = tree_map_only(Value, labels_of, step.move)
                result = op(*args, **kwargs)
            results = [result] if isinstance(result, Tensor) else result
            known.update(zip(step.outputs, results, strict=True))
        return labels_of


def by_channel(labels: Tensor, axis: int) -> Tensor:
    """One row of labels for each channel."""
    return labels.movedim(axis, 0).reshape(labels.shape[axis], -1).long()
