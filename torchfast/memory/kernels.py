"""Makes torch's functions choose the kernels that they would choose on CUDA."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from torchfast.common import _attention
from torchfast.dry_run.functions import CpuFunctions
from torchfast.memory import autocast
from torchfast.memory.internals import without_function_modes


class CudaFunctions(CpuFunctions):
    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if not torch.is_autocast_enabled("cpu"):
            return self._call_kernel(func, args, kwargs)
        if func in autocast.COMPOSITES:
            return autocast.COMPOSITES[func](*args, **kwargs)
        args, kwargs, is_excluded = autocast.with_cudas_casts(func, name, args, kwargs)
        if not is_excluded:
            return self._call_kernel(func, args, kwargs)
        torch.set_autocast_enabled("cpu", False)
        try:
            return self._call_kernel(func, args, kwargs)
        finally:
            torch.set_autocast_enabled("cpu", True)

    def _call_kernel(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is F.scaled_dot_product_attention:
            return _attention.fused(*args, **kwargs)
        if (
            func is F.dropout
            and kwargs["training"]
            and 0 < kwargs["p"] < 1
            and not kwargs["inplace"]
        ):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # its mask is boolean
        if (
            func is F.rms_norm and not self._run.computes
        ):  # CUDA's kernel saves what LayerNorm's does
            return F.layer_norm(args[0], args[1], kwargs.get("weight"))
        return func(*args, **kwargs)


def allow_fast_attention(model: nn.Module) -> None:
    """Lets the model's MultiheadAttention and TransformerEncoderLayer use the inference fast path.

    Under a `TorchFunctionMode` they always take the slow path, which on the CPU needs less memory,
    so their `forward` is wrapped to run without such modes. The caller restores the modules.
    """
    for module in model.modules():
        if type(module) in (nn.MultiheadAttention, nn.TransformerEncoderLayer):
            vars(module)["forward"] = without_function_modes(module.forward)


def forbid_repacking_for_the_cpu(model: nn.Module) -> None:
    """Makes bitsandbytes' 4-bit layers run as on a GPU, until the model's attributes are restored.

    On a CPU with AVX-512 BF16 they would repack their weights in eval mode, for another kernel.
    """
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            vars(module)["support_avx512bf16_for_cpu"] = False
