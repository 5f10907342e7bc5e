"""The largest batch under a budget."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _checks
from torchfast.common._reach import tensors_in
from torchfast.common._running import Example
from torchfast.memory.count import count_memory

_MOST = 1 << 24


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
        args: An example batch of any size. Each tensor that is as long as the first is taken to
            have the batch as its first axis, and is repeated or cut.
            Where that is wrong, give a function that makes the arguments for a number of samples.
        kwargs: The keyword arguments, which are repeated or cut with an example batch.
        budget: The bytes that tensors may take. Leave room for what a count leaves out.
        options: Those of `count_memory`.

    Returns:
        The number of samples, or 0 if not even one fits.
    """
    budget = _checks.real("budget", budget)
    if callable(args):
        return largest_fitting(
            lambda n: count_memory(model, args(n), kwargs, **options).peak, budget, 2
        )
    example = Example.of(args, kwargs)
    length = next((len(each) for each in tensors_in(example) if each.ndim), 0)
    if not length:
        raise ValueError("the example has no tensor with a batch")

    def peak_of(size: int) -> int:
        @cache  # a tensor that is given twice stays one tensor
        def resized(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] != (length,):
                return tensor
            if tensor.is_floating_point() and tensor.ndim > 2:  # data, and no mask
                return (
                    torch.empty_like(tensor[:1], device="meta")
                    .expand(size, *tensor.shape[1:])
                    .clone()
                )
            return tensor[torch.arange(size, device=tensor.device) % length]

        return count_memory(model, *example.map(resized), **options).peak

    return largest_fitting(peak_of, budget, length)


def largest_fitting(peak_of: Callable[[int], int], budget: float, first: int) -> int:
    """The peak is made of straight pieces, so the line through the last two counts soon hits it."""
    fits, too_large, size = 0, _MOST, first
    last: tuple[int, int] | None = None
    while too_large - fits > 1:
        try:
            peak = peak_of(size)
        except ValueError:
            if size > 1:
                raise
            peak = peak_of(2)  # a BatchNorm needs two samples
        fits, too_large = (size, too_large) if peak <= budget else (fits, size)
        guess = 2 * size if peak <= budget else (fits + size) // 2
        if last is not None and (slope := (peak - last[1]) / (size - last[0])) > 0:
            guess = min(size + int(max(-size, min((budget - peak) / slope, _MOST)) // 1), 16 * size)
        last, size = (size, peak), max(fits + 1, min(guess, too_large - 1))
    if too_large == _MOST:
        raise ValueError(f"even a batch of {_MOST:,} fits; the memory hardly depends on the batch")
    return fits
