"""The memory that kernels allocate and free again, unseen by a mode that watches operators."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchfast.common._internals import is_pointwise, named_arguments, operands, schema_of
from torchfast.dry_run.internals import suggest_memory_format
from torchfast.memory import measured

Arguments = dict[str, Any]

# These kernels begin with a dense copy of each operand that is not dense.
_NEED_DENSE = """
    _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    native_layer_norm native_layer_norm_backward embedding_dense_backward
""".split()  # noqa: SIM905


def scratch_bytes(op: Any, args: Any, result: Any, device: str) -> int | None:
    """Returns the bytes that the kernel of `op` allocates and frees again during one call.

    The result is None if the size is too large to measure, and 0 for an operator without a formula.
    """
    name = schema_of(op).name.removeprefix("aten::")
    rule = _SCRATCH.get(name) or (device == "cpu" and _SCRATCH_ON_CPU.get(name))
    return rule(named_arguments(op, args, {}), result) if rule else 0


def promoted_copies(op: Any, args: Any) -> int:
    """Returns the bytes of the temporary copies that an elementwise `op` makes for mixed dtypes.

    The CPU's elementwise kernels first copy each operand to the common dtype.
    """
    tensors = [each for each in operands(*args) if each.ndim and each.is_floating_point()]
    widest = max((each.itemsize for each in tensors), default=0)
    copied = [each for each in tensors if each.itemsize < widest]
    if not (copied and is_pointwise(op)) or schema_of(op).name == "aten::copy_":
        return 0
    has_result_copy = schema_of(op).is_mutable and copied[0] is args[0]
    return widest * sum(each.numel() for each in copied + copied[:has_result_copy])


def _copies_for_a_product(arguments: Arguments, result: Any) -> int:
    """Returns the bytes of the operands that a matmul must copy because of their strides.

    A matrix needs no copy if one of its two dimensions has stride 1 and neither has stride 0.
    """
    factors = operands(*arguments.values())[-2:]
    return sum(t.nbytes for t in factors if not (1 in t.stride()[-2:] and all(t.stride()[-2:])))


def _dense_copies(arguments: Arguments, result: Any) -> int:
    return sum(each.nbytes for each in operands(*arguments.values()) if not each.is_contiguous())


def _copies_for_group_norm(arguments: Arguments, result: Any) -> int:
    layout = suggest_memory_format(arguments["input"])
    tensors = operands(arguments["input"], arguments.get("grad_out"))
    return sum(each.nbytes for each in tensors if not each.is_contiguous(memory_format=layout))


def _dequantized_weight(arguments: Arguments, result: Tensor) -> int:
    return arguments["A"].shape[-1] * result.shape[-1] * result.itemsize


def _fast_attention(arguments: Arguments, result: Any) -> int:
    query, heads, mask = arguments["query"], arguments["num_head"], arguments["mask"]
    returns_all_scores = arguments["need_weights"] and not arguments["average_attn_weights"]
    return _inside_attention(query, heads, mask, returns_all_scores)


def _fast_encoder_layer(arguments: Arguments, result: Any) -> int:
    source = arguments["src"]
    hidden = source.nbytes // source.shape[-1] * len(arguments["ffn_weight_1"])
    attention = _inside_attention(source, arguments["num_heads"], arguments["mask"], False)
    return max(attention, hidden + source.nbytes)


def _inside_attention(query: Tensor, heads: int, mask: Tensor | None, returns_scores: bool) -> int:
    """Returns the peak temporary bytes inside the CPU's fast path of multi-head attention.

    The query, key and value projections are live beside the matrix of scores, which a mask doubles.
    With `returns_scores`, one such matrix is an output and is not counted.
    """
    batch, length, _ = query.shape
    matrices = 1 + (mask is not None) - returns_scores
    scores = matrices * batch * heads * length * length * query.itemsize
    return max(5 * query.nbytes, 2 * query.nbytes + scores)


_SCRATCH: dict[str, Callable[[Arguments, Any], int | None]] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _copies_for_a_product),
    **dict.fromkeys(_NEED_DENSE, _dense_copies),
    "native_group_norm": _copies_for_group_norm,
    "native_group_norm_backward": _copies_for_group_norm,
    "_ctc_loss_backward": lambda arguments, _: arguments["log_alpha"].nbytes,  # a second table
    "bitsandbytes::gemm_4bit": _dequantized_weight,
    "mkldnn_rnn_layer": measured.lstm_forward,
    "mkldnn_rnn_layer_backward": measured.lstm_backward,
}
_SCRATCH_ON_CPU: dict[str, Callable[[Arguments, Any], int | None]] = {
    "convolution": measured.convolution,
    "convolution_backward": measured.convolution,
    "_native_multi_head_attention": _fast_attention,
    "_transformer_encoder_layer_fwd": _fast_encoder_layer,
}
