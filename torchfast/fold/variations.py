"""Generates a second input from the user's example, to verify folds on other values and sizes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfast.common._reach import tensors_in
from torchfast.common._running import Example
from torchfast.fold.verify import has_values, run_in_eval_mode
from torchfast.ops.memory import is_plain

# Gives the new length of an axis from its position and its old length.
_Resize = Callable[[int, int], int]


class Variation(NamedTuple):
    """A generated input for verifying a folded model, with the unfolded model's output for it."""

    example: Example
    expected: Any
    description: str


def variation_of(example: Example, original: nn.Module) -> Variation | None:
    """Makes a second test input from `example`, with other values and if possible another size.

    Returns it with the output of the unfolded model `original`, or None if that model gives no
    finite output for any such input.
    """
    tensors = [tensor for tensor in tensors_in(example) if is_plain(tensor)]
    tried = set()
    for resize in _resizings(tensors) if tensors else ():
        shapes = tuple(_shape(tensor, resize) for tensor in tensors)
        if shapes in tried:
            continue
        tried.add(shapes)
        generator = torch.Generator().manual_seed(0)
        try:
            varied = example.map(partial(_varied, resize=resize, generator=generator))
            expected = run_in_eval_mode(original, varied)
        except Exception:  # the model does not take this size
            continue
        if has_values(expected):
            listed = ", ".join("x".join(map(str, shape)) for shape in shapes if shape)
            is_resized = shapes != tuple(tuple(tensor.shape) for tensor in tensors)
            description = "other values" + f" at the size {listed}" * is_resized
            return Variation(varied, expected, description)
    return None


def _resizings(tensors: list[Tensor]) -> Iterator[_Resize]:
    """Yields functions `(axis, length) -> new length` to resize `tensors`, largest change first.

    All but the last, which changes nothing, lengthen some axes of length 0 or 1.
    """

    def shorter(length: int) -> int:
        return max(2, length * 5 // 8)

    # On a GPU an out-of-range index is a fatal error, so axes are shortened only on the CPU.
    if all(tensor.is_cpu for tensor in tensors):
        yield lambda axis, n: shorter(n) if axis > 1 else max(2, n)  # images and signals
        yield lambda axis, n: n if axis == 1 else shorter(n) if axis else max(2, n)  # one channel
        yield lambda axis, n: shorter(n) if axis == 1 else max(2, n)  # sequences
    yield lambda axis, n: max(2, n)
    yield lambda axis, n: n if axis else max(2, n)
    yield lambda axis, n: n


def _shape(tensor: Tensor, resize: _Resize) -> tuple[int, ...]:
    return tuple(resize(axis, length) for axis, length in enumerate(tensor.shape))


def _varied(tensor: Tensor, resize: _Resize, generator: torch.Generator) -> Tensor:
    """Returns the tensor resized, with floats scaled by random factors between 0.5 and 1.

    That keeps their sign and range. An all-zero float tensor gets random values. Integers and
    booleans are only repeated, since they may be indices or lengths.
    """
    if not is_plain(tensor):
        return tensor
    shape, values = _shape(tensor, resize), tensor.detach()
    if not values.numel():
        values = values.new_zeros(shape)
    for axis, length in enumerate(shape):
        if (old := values.shape[axis]) != length:
            values = values.index_select(axis, torch.arange(length, device=values.device) % old)
    if not values.is_floating_point() or not shape:
        return values
    random = torch.rand(shape, generator=generator, device="cpu").to(values)
    return values * (1 + random) / 2 if values.any() else random
