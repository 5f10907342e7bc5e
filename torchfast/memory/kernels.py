"""Where a device's kernels use other memory than their operators show on the CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from torchfast.common import _attention, _internals
from torchfast.common._internals import operands
from torchfast.flops import internals
from torchfast.memory import onednn
from torchfast.memory.hollow import Hollow

# CUDA's autocast runs these in float32, and the CPU's does not.
_FLOAT32_ON_CUDA = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 pow __pow__ __rpow__ reciprocal rsqrt sinh
    tan softplus layer_norm group_norm norm normalize cosine_similarity dist pdist renorm logsumexp
    softmax softmin log_softmax sum prod cumsum cumprod interpolate
""".split()  # noqa: SIM905
# These kernels begin with a dense copy of each operand that is not dense.
_NEED_DENSE = """
    mm addmm bmm baddbmm _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    native_layer_norm native_layer_norm_backward embedding_dense_backward
""".split()  # noqa: SIM905


def hidden_bytes(name: str, args: Any, result: Any, device: str) -> int:
    """What an operator allocates and frees again inside its kernel."""
    if name in _NEED_DENSE:
        is_product = name.endswith("mm")
        tensors = operands(*args[-2:]) if is_product else operands(*args)
        usable = (
            (lambda t: 1 in t.stride()[-2:] and all(t.stride()[-2:]))
            if is_product
            else Tensor.is_contiguous
        )
        return sum(t.numel() * t.itemsize for t in tensors if not usable(t))
    if name == "_ctc_loss_backward":  # a second table like the one of the forward pass
        return args[6].nbytes
    if device == "cpu" and name == "convolution":
        return onednn.Convolution(args[0], args[1], result, args[3:9]).forward_scratch()
    if device == "cpu" and name == "convolution_backward":
        convolution = onednn.Convolution(args[1], args[2], args[0], args[4:10])
        return convolution.backward_scratch(*args[10][:2])
    if name == "mkldnn_rnn_layer":
        trains = result[3] is not None and result[3].numel() > 0
        return onednn.lstm_scratch(args[0], args[1:3], passes=1, trains=trains)
    if name == "mkldnn_rnn_layer_backward":
        return onednn.lstm_scratch(args[0], args[1:3], passes=2, trains=True)
    return 0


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
            if not self._is_cuda:
                _allocate_as_fast_attention(args[:3], args[4], kwargs["training"])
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


def _allocate_as_fast_attention(inputs: tuple[Tensor, ...], heads: int, is_training: bool) -> None:
    """In inference `nn.MultiheadAttention` has a fast path, which it does not take under a mode.

    On the CPU that path holds the three projections beside the whole matrix of scores.
    """
    query, key, value = inputs
    is_inference = not (is_training or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    is_batch_first = query.ndim == 3 and query.stride(0) < query.stride(1)
    if is_inference and is_batch_first and query is key is value:
        length, batch, width = query.shape
        query.new_empty(batch, length, 3 * width + heads * length)


def _cast(arguments: Any, dtype: torch.dtype) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.itemsize <= 4 else tensor

    return _internals.tree_map_only(Tensor, cast, arguments)
