"""The results of an operator as meta tensors, laid out as its real kernel would lay them out.

A layout decides whether the next `reshape` or `contiguous` copies.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchfast.common._internals import map_operands, named_arguments, schema_of
from torchfast.dry_run.internals import suggest_memory_format
from torchfast.dry_run.meta_kernels import META, on_meta, to_meta

# The layout of the first result, from the arguments, where torch's meta kernel gives another.
_LAYOUTS: dict[str, Callable[[Any], torch.memory_format]] = {
    "aten::convolution": lambda args: _convolution_layout(args[0], args[1]),
    "aten::native_batch_norm_backward": lambda args: suggest_memory_format(args[1]),
    "aten::native_group_norm": lambda args: suggest_memory_format(args[0]),
    "aten::native_group_norm_backward": lambda args: suggest_memory_format(args[1]),
    "aten::native_layer_norm_backward": lambda args: torch.contiguous_format,
    "aten::_log_softmax_backward_data": lambda args: torch.contiguous_format,
    "aten::_softmax_backward_data": lambda args: torch.contiguous_format,
}


def results_of(op: Any, args: Any, kwargs: Any) -> Any:
    """Returns the results of `op` as meta tensors, with the strides that its real kernel gives.

    Raises `RuntimeError` if their shapes depend on the values of the inputs.
    """
    name = schema_of(op).name
    if name == "aten::_pack_padded_sequence":  # it reads its lengths
        return op(to_meta(args[0]), *args[1:])
    if name in _WITHOUT_META_KERNEL:
        return _WITHOUT_META_KERNEL[name](named_arguments(op, args, kwargs))
    kwargs = map_operands(to_meta, kwargs) | ({"device": META} if "device" in kwargs else {})
    results = on_meta(op, map_operands(to_meta, args), kwargs)
    if name not in _LAYOUTS:
        return results
    layout = _LAYOUTS[name](args)
    if isinstance(results, Tensor):
        return _dense_like(results, layout)
    first, *others = results
    return None if first is None else _dense_like(first, layout), *others


def _convolution_layout(input: Tensor, weight: Tensor) -> torch.memory_format:
    """Returns the memory format of a convolution's output, on the CPU and on CUDA alike.

    It is channels-last if the input or the weight is.
    """
    layout = suggest_memory_format(weight)
    return suggest_memory_format(input) if layout == torch.contiguous_format else layout


def _dense_like(tensor: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=META, memory_format=layout)


def _ctc_loss(arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Returns meta tensors for `_ctc_loss`: the losses, and `log_alpha` for the backward pass.

    Target lengths without data read as zeros, and the targets are then taken to be equally long.
    """
    scores, lengths = to_meta(arguments["log_probs"]), arguments["target_lengths"]
    steps, batch = scores.shape[:2]
    longest = max(lengths.reshape(-1).tolist() if isinstance(lengths, Tensor) else lengths)
    states = 2 * (longest or arguments["targets"].numel() // batch) + 1
    return scores.new_empty(batch), scores.new_empty(batch, steps, states)


def _fast_attention(arguments: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    """Returns meta tensors for the results of `_native_multi_head_attention`.

    They are the output and the attention weights, which are None without `need_weights`.
    """
    output = _dense_like(arguments["query"])
    batch, length, _ = output.shape
    heads = () if arguments["average_attn_weights"] else (arguments["num_head"],)
    scores = output.new_empty(batch, *heads, length, length)
    return output, scores if arguments["need_weights"] else None


_WITHOUT_META_KERNEL: dict[str, Callable[[dict[str, Any]], Any]] = {
    "aten::_ctc_loss": _ctc_loss,
    "aten::_ctc_loss_backward": lambda arguments: _dense_like(arguments["log_probs"]),
    "aten::_native_multi_head_attention": _fast_attention,
    "aten::_transformer_encoder_layer_fwd": lambda arguments: _dense_like(arguments["src"]),
}
