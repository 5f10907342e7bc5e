"""The private parts of torch that tell which kernel and which layout a convolution gets."""

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from torchfast.common._internals import undispatched

__all__ = ["suggest_memory_format"]


def convolution_layout(input: Tensor, weight: Tensor) -> torch.memory_format:
    """The channels come last in the result if they do in either operand, on the CPU and on CUDA."""
    layout = suggest_memory_format(weight)
    return suggest_memory_format(input) if layout == torch.contiguous_format else layout


def convolves_by_unfolding(input: Tensor, weight: Tensor, settings: tuple[Any, ...]) -> bool:
    """Whether the CPU takes torch's own kernel and not oneDNN's, as it does for small inputs."""
    with undispatched():
        backend = torch._C._select_conv_backend(input, weight, None, *settings, None)
    return "Slow" in backend.name
