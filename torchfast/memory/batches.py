"""The largest batch under a budget."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _checks
from torchfast.common._reach import tensors_in
from torchfast.common._running import Example
from torchfast.dry_run.stand_ins import MOST_KNOWN_FLOATS
from torchfast.memory.count import count_memory
from torchfast.memory.report import MemoryReport

MOST_SAMPLES = 1 << 24


def largest_batch(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: float,
    **options: Any,
) -> int:
    """Finds the largest batch whose step fits into `budget`, from a few calls of `count_memory`.

        size = largest_batch(model, images, budget=20 * 2**30, optimizer=optimizer, device="cuda")

    Args:
        model: As for `count_memory`.
        args: An example batch of any size. The first tensor's first axis is the batch, or else the
            first list, as of images. All that is equally long is repeated or cut. Where that is
            wrong, give a function that makes the arguments for a number of samples: a tensor, a
            tuple, or a dict of keyword arguments.
        kwargs: The keyword arguments, which are repeated or cut with an example batch.
        budget: The bytes that tensors may take. Leave room for what a count leaves out.
        options: Those of `count_memory`.

    Returns:
        The number of samples, at most 2**24, or 0 if not even one fits. It raises if a count is
        only a guess.
    """
    budget = _checks.real("budget", budget)

    def count(example: Example) -> MemoryReport:
        return count_memory(model, *example, **options)

    if callable(args):

        def made(size: int) -> Example:
            if isinstance(batch := args(size), Mapping):
                return Example.of((), {**(kwargs or {}), **batch})
            return Example.of(batch, kwargs)

        return largest_fitting(lambda size: certain_peak(count(made(size))), budget, 2)

    example = Example.of(args, kwargs)
    length, is_list = _batch_size(example)
    resized = _with_lists_resized if is_list else _with_tensors_resized
    start = max(length, 2)  # a BatchNorm needs two samples
    certain_peak(first := count(example if length > 1 else resized(example, 1, start, True)))

    def peak_of(size: int) -> int:
        if size == start:
            return first.peak
        return certain_peak(count(resized(example, length, size, first.method == "real")))

    return largest_fitting(peak_of, budget, start)


def certain_peak(report: MemoryReport) -> int:
    if report.method == "guess":
        raise GuessError(
            "the model's sizes depend on values, and without a real run the count is only a guess. "
            f"That run needs real weights and inputs, and must fit this machine. {report.notes[0]}"
        )
    return report.peak


class GuessError(ValueError):
    pass


def _batch_size(example: Example) -> tuple[int, bool]:
    """Returns the batch size of the model arguments `example`, and whether the batch is a list.

    The samples are the items of a list of images or dicts, or else a tensor's first dimension.
    """
    for value in (*example.args, *example.kwargs.values()):
        if isinstance(value, list) and value and all(_is_image(item) for item in value):
            return len(value), True
        if length := next((len(each) for each in tensors_in(value) if each.ndim), 0):
            return length, False
    raise ValueError(
        "the example has no tensor with a batch dimension; give one whose first dimension is the "
        "batch size"
    )


def _is_image(value: Any) -> bool:
    """Whether a list's item is one sample: an image tensor with three dimensions, or a dict.

    The items of a list of feature maps are not, as they have four dimensions with the batch first.
    """
    return isinstance(value, Mapping) or (isinstance(value, Tensor) and value.ndim == 3)


def _with_lists_resized(example: Example, length: int, size: int, needs_values: bool) -> Example:
    def resized(value: Any) -> Any:
        if not (isinstance(value, list) and len(value) == length):
            return value
        samples = Example(tuple(value[i % length] for i in range(size)), {})
        uses = Counter(map(id, tensors_in(value)))  # what the samples share stays shared
        own = samples.map(lambda t: t if uses[id(t)] > 1 else _repeated(t, None, needs_values))
        return list(own.args)

    return Example(
        tuple(map(resized, example.args)), {k: resized(v) for k, v in example.kwargs.items()}
    )


def _with_tensors_resized(example: Example, length: int, size: int, needs_values: bool) -> Example:
    @cache  # a tensor that is given twice stays one tensor
    def resized(tensor: Tensor) -> Tensor:
        return _repeated(tensor, size, needs_values) if tensor.shape[:1] == (length,) else tensor

    def lists_too(value: Any) -> Any:  # such as a dict of labels for each image
        is_labels = (
            isinstance(value, list) and len(value) == length and isinstance(value[0], Mapping)
        )
        if is_labels:
            return _with_lists_resized(Example((value,), {}), length, size, needs_values).args[0]
        return Example((value,), {}).map(resized).args[0]

    return Example(
        tuple(map(lists_too, example.args)), {k: lists_too(v) for k, v in example.kwargs.items()}
    )


def _repeated(tensor: Tensor, size: int | None, needs_values: bool) -> Tensor:
    """Returns `tensor` with its first dimension repeated or cut to `size`, or a copy if None.

    A large floating-point result is a meta tensor, unless `needs_values` is true.
    """
    shape = tensor.shape if size is None else torch.Size([size, *tensor.shape[1:]])
    is_large = tensor.is_floating_point() and shape.numel() > MOST_KNOWN_FLOATS
    if tensor.is_meta or (is_large and not needs_values):
        like = torch.empty_like(tensor if size is None else tensor[:1], device="meta")
        return like.expand(shape).clone().requires_grad_(tensor.requires_grad)
    if size is None:
        return tensor.clone()
    return tensor[torch.arange(size, device=tensor.device) % len(tensor)]


def largest_fitting(peak_of: Callable[[int], int], budget: float, first: int) -> int:
    """Returns the largest batch size for which `peak_of(size)` is at most `budget`, or 0.

    The search starts at the size `first`. Peak memory is piecewise linear in the batch size, so
    extrapolating from the last two sizes needs few calls.
    """
    fits, too_large, size = 0, MOST_SAMPLES + 1, first
    last: tuple[int, int] | None = None
    while too_large - fits > 1:
        try:
            peak = peak_of(size)
        except ValueError as error:
            if size > 1 or isinstance(error, GuessError):
                raise
            peak = peak_of(2)  # a BatchNorm needs two samples
        fits, too_large = (size, too_large) if peak <= budget else (fits, size)
        guess = 2 * size if peak <= budget else (fits + size) // 2
        if last is not None and (slope := (peak - last[1]) / (size - last[0])) > 0:
            guess = min(
                size + int(max(-size, min((budget - peak) / slope, MOST_SAMPLES)) // 1), 16 * size
            )
        last, size = (size, peak), max(fits + 1, min(guess, too_large - 1))
    return fits
