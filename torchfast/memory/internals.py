"""The private parts of torch that a count of memory needs, mostly for convolutions."""

import functools
import importlib
from collections.abc import Callable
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


def convolution_backend(input: Tensor, weight: Tensor, settings: tuple[Any, ...]) -> str:
    """Such as "Slow2d". Small inputs and float64 get torch's own kernels, and not oneDNN's."""
    with undispatched():
        return torch._C._select_conv_backend(input, weight, None, *settings, None).name


def import_compiler() -> None:
    """torch's meta kernels would import it in the middle of a model's forward pass.

    The import leaves a cycle of references through its callers' frames, whose tensors would then
    stay alive, and count.
    """
    importlib.import_module("torch._dynamo")


def without_function_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return call
