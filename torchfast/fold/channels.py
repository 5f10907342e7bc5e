"""Tracks channels through the operators across which a BatchNorm can be moved.

A "move" is an operator that only rearranges elements, such as `view` or `cat`. To learn where each
channel goes, the move is run again on integer labels that give each element's channel. A BatchNorm
crosses averages and sums only with `reparameterize=True`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchfast.common._internals import named_arguments, tree_map_only
from torchfast.fold.record import RecordedStep, Value

Passes = Callable[[RecordedStep], bool]  # whether a BatchNorm can be moved across a step

UNLABELLED = -1  # the label of an element that comes from none of the labelled tensors


class FoldRefusedError(Exception):
    """Raised when one way of folding a BatchNorm is not possible. The message is the reason."""


def is_move(step: RecordedStep) -> bool:
    is_leaving_torch = step.name == "detach" and not step.outputs[0].readers  # as by `numpy()`
    return step.is_move and not is_leaving_torch


def averaged_axes(step: RecordedStep) -> list[int] | None:
    """Returns the axes that a step averages over, or None if the step is not an average.

    An average leaves a constant input unchanged, so pooling that counts zero padding is not one.
    """
    is_pooling = step.name.lstrip("_").startswith(("avg_pool", "adaptive_avg_pool", "upsample_"))
    if step.call is None or not (is_pooling or step.name == "mean") or "backward" in step.name:
        return None
    given, rank = named_arguments(*step.call), len(step.inputs[0].shape)
    if step.name == "mean":
        axes = given.get("dim") if given.get("dtype") is None else None
        return [axis % rank for axis in axes] if axes and rank else None
    counts_zeros = (
        given.get("count_include_pad") and torch.tensor(given["padding"], device="cpu").any()
    )
    if counts_zeros or given.get("divisor_override"):
        return None
    spatial = next(n for n in (1, 2, 3) if f"{n}d" in step.name)
    return list(range(rank - spatial, rank))


def is_sum(step: RecordedStep) -> bool:
    """Whether the step adds or subtracts two tensors.

    An in-place sum counts only if no other step reads the tensor that it overwrites.
    """
    is_addition = step.call is not None and step.name in ("add", "add_", "sub", "sub_")
    if not is_addition or len(step.inputs) != 2:
        return False
    earlier = step.inputs[0].memory.values
    return not step.in_place or all(
        len(value.readers) <= 1 for value in earlier[: earlier.index(step.inputs[0]) + 1]
    )


def upstream(value: Value, passes: Passes) -> tuple[list[RecordedStep | None], set[RecordedStep]]:
    """Walks back from the recorded tensor `value` through operations for which `passes` is true.

    Returns the operations at which the walk stopped (None for a tensor that no operation made, such
    as an input), and the operations that it crossed.
    """
    found, between, seen, pending = [], set(), {value}, [value]
    while pending:
        source = pending.pop().source
        if source is None or not passes(source):
            found.append(source)
        else:
            between.add(source)
            pending += [each for each in dict.fromkeys(source.inputs) if each not in seen]
            seen.update(source.inputs)
    return found, between


@dataclass
class Region:
    """Some recorded tensors, and all derived from them by operations that a BatchNorm can cross.

    A BatchNorm can be moved across operations such as `view` or `cat`. `passed` holds those
    operations, and `readers` all others that read one of the tensors in `values`.
    """

    values: list[Value]
    passed: list[RecordedStep] = field(default_factory=list)
    readers: list[RecordedStep] = field(default_factory=list)

    @classmethod
    def after(cls, seeds: Iterable[Value], passes: Passes) -> "Region":
        region, seen = cls(list(seeds)), set()
        for value in region.values:  # the loop appends to this list
            for step in value.readers:
                if step not in seen:
                    seen.add(step)
                    is_passed = passes(step)
                    (region.passed if is_passed else region.readers).append(step)
                    region.values += step.outputs * is_passed
        region.passed.sort(key=lambda step: step.time)
        return region

    def labels(
        self,
        seeds: dict[Value, tuple[int, Tensor]],
        add: Callable[[RecordedStep, Tensor, Tensor], Tensor] | None = None,
        unlabelled: int = UNLABELLED,
    ) -> Callable[[Value], Tensor]:
        """Tracks where channels end up, by replaying the region's operations on integer labels.

        `seeds` maps each starting tensor to its channel axis and a label per channel, `add`
        computes the labels of a sum, and elements that come from no seed get `unlabelled`. Returns
        a function that maps a recorded tensor to the labels of its elements.
        """
        known = {
            value: numbers.int().view(-1, *[1] * (len(value.shape) - axis - 1))
            for value, (axis, numbers) in seeds.items()
        }

        def labels_of(value: Value) -> Tensor:
            # Labels get the recorded strides, on which `view` depends. Unlabelled values do not,
            # since they may be expanded tensors, which cannot be written.
            if value not in known:
                return torch.full(value.shape, unlabelled, dtype=torch.int32, device="cpu")
            shaped = torch.empty_strided(
                value.shape, value.strides, dtype=torch.int32, device="cpu"
            )
            return shaped.copy_(known[value])

        for step in self.passed:
            if step.module:  # a BatchNorm that has been removed
                result = labels_of(step.inputs[0])
            elif step.is_move:
                op, args, kwargs = tree_map_only(Value, labels_of, step.call)
                result = op(*args, **kwargs)
            elif axes := averaged_axes(step):
                result = _labels_of_average(step, labels_of(step.inputs[0]), axes)
            else:
                assert add is not None
                result = add(step, *map(labels_of, step.inputs))
            results = [result] if isinstance(result, Tensor) else result
            known.update(zip(step.outputs, results, strict=True))
        return labels_of


def _labels_of_average(step: RecordedStep, labels: Tensor, axes: list[int]) -> Tensor:
    keeps_axes = len(step.outputs[0].shape) == labels.ndim
    if not torch.equal(lowest := labels.amin(axes, keeps_axes), labels.amax(axes, keeps_axes)):
        raise FoldRefusedError(f"{step.name} averages over its channels")
    return lowest


def by_channel(labels: Tensor, axis: int) -> Tensor:
    """Reshapes `labels` into a matrix with one row for each channel along `axis`."""
    return labels.movedim(axis, 0).reshape(labels.shape[axis], -1).long()
