"""Makes torch's functions choose the kernels that they would choose on the device."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from torchfast.common import _attention, _internals
from torchfast.flops import internals
from torchfast.memory.hollow import Hollow
from torchfast.memory.internals import without_function_modes

# CUDA's autocast runs these in float32, and the CPU's does not.
_FLOAT32_ON_CUDA = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 pow __pow__ __rpow__ reciprocal rsqrt sinh
    tan softplus layer_norm group_norm norm normalize cosine_similarity dist pdist renorm logsumexp
    softmax softmin log_softmax sum prod cumsum cumprod interpolate
""".split()  # noqa: SIM905


class DeviceFunctions(TorchFunctionMode):
    """Gives functions the operators that they have on the device.

    It stays active inside attention, and in the backward pass, where checkpoints recompute.
    """

    def __init__(self, device: str, hollow: Hollow) -> None:
        super().__init__()
        self._is_cuda, self._hollow = device == "cuda", hollow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is F.multi_head_attention_forward:
            with self:
                return _internals.transparent(func)(*args, **kwargs)
        if (device := internals.device_for_flex_attention(func)) is not None:
            return device
        if name in ("tolist", "numpy") and self._hollow.has(args[0]):  # these read zeros
            self._hollow.guesses[name] += 1
        if name == "flex_attention":
            output = _attention.fused(*args[:3], enable_gqa=True, even_in_float32=True)
            return output, *(
                output.new_empty(output.shape[:-1], dtype=torch.float32) for _ in range(2)
            )
        if not self._is_cuda:
            return func(*args, **kwargs)
        is_autocast = torch.is_autocast_enabled("cpu")
        if func is F.scaled_dot_product_attention:
            if is_autocast:
                args, kwargs = _cast((args, kwargs), torch.get_autocast_dtype("cpu"))
            return _attention.fused(*args, **kwargs)
        if (
            func is F.dropout
            and kwargs["training"]
            and 0 < kwargs["p"] < 1
            and not kwargs["inplace"]
        ):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # its mask is boolean
        if func is F.rms_norm:  # CUDA has one kernel for it, which saves what LayerNorm's does
            return F.layer_norm(args[0], args[1], kwargs.get("weight"))
        if is_autocast and name in _FLOAT32_ON_CUDA:
            args, kwargs = _cast((args, kwargs), torch.float32)
        return func(*args, **kwargs)


def allow_fast_attention(model: nn.Module) -> None:
    """Lets torch's layers of attention choose their path for inference. The caller undoes it.

    Under a function mode they always take the slow one, which on the CPU needs less memory.
    """
    for module in model.modules():
        if type(module) in (nn.MultiheadAttention, nn.TransformerEncoderLayer):
            vars(module)["forward"] = without_function_modes(module.forward)


def _cast(arguments: Any, dtype: torch.dtype) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.itemsize <= 4 else tensor

    return _internals.tree_map_only(Tensor, cast, arguments)
