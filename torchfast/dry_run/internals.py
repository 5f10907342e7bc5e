"""The private parts of torch that a dry run needs."""

import importlib
import sys
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_wrapper_subclass
from torch.utils._python_dispatch import transform_subclass

__all__ = ["is_wrapper_subclass", "suggest_memory_format", "transform_subclass"]

FLEX_ATTENTION = "torch.nn.attention.flex_attention"
_GET_DEVICE = Tensor.device.__get__
_FLEX_CHECKS = "_validate_device", "flex_attention", "_apply_kernel_options"


def device_for_flex_attention(func: Any) -> torch.device | None:
    """Returns the device "cuda" if `func` is `flex_attention` reading `Tensor.device`, else None.

    A `TorchFunctionMode` gives this answer, since `flex_attention` refuses meta tensors, a real
    block mask beside them, and gradients on the CPU. A mode belongs to one thread, so other threads
    still see the true device.
    """
    if func != _GET_DEVICE:
        return None
    caller: Any = sys._getframe(2)
    while caller.f_code.co_name == "__torch_function__":  # of a mode that was entered later
        caller = caller.f_back
    is_check = (
        caller.f_globals.get("__name__") == FLEX_ATTENTION and caller.f_code.co_name in _FLEX_CHECKS
    )
    return torch.device("cuda") if is_check else None


def import_compiler() -> None:
    """Imports `torch._dynamo` now, so that meta kernels do not import it during a forward pass.

    The import leaves a cycle of references through its callers' frames, whose tensors would then
    stay alive, and count as used memory.
    """
    importlib.import_module("torch._dynamo")
