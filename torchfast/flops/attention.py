"""The cost of attention, both for torch's attention functions and for their aten operators.

Each score costs one product with a key and one with a value. The backward cost follows that formula
too, and excludes the scores that a fused kernel recomputes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchfast.common._internals import named_arguments, unwatched
from torchfast.flops.costs import CallCost, Cost
from torchfast.flops.internals import Blocks
from torchfast.flops.masks import NO_LENGTHS, Masks


def scaled_dot_product(
    masks: Masks,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> CallCost:
    diagonal = 0 if is_causal else None
    if query.is_nested:
        with unwatched():
            pairs = zip(query.unbind(), key.unbind(), strict=True)
            shapes = [(*q.shape[:-1], k.shape[-2]) for q, k in pairs]
        scores = sum(masks.allowed(shape, None, diagonal) for shape in shapes)
        return _call_cost(scores, query, key, value, None, [])
    shape = _shape_of_scores(query, key, value, enable_gqa)
    scores = masks.allowed(shape, attn_mask, diagonal)
    return _call_cost(scores, query, key, value, attn_mask, [(*shape[:-1], value.shape[-1])])


def flex(
    masks: Masks, query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask: Any, *_: Any
) -> CallCost:
    """Returns the operation counts of a `flex_attention` call, and the shapes of its results.

    The results are the output and two statistics per query. `masks` counts the attention scores
    that the flattened `BlockMask` in `mask` allows.
    """
    shape = _shape_of_scores(query, key, value, enable_gqa=True)
    shapes = [(*shape[:-1], value.shape[-1]), shape[:-1], shape[:-1]]
    scores = masks.allowed_by_blocks(shape, Blocks.of(mask))
    return _call_cost(scores, query, key, value, None, shapes)


def _shape_of_scores(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[int, ...]:
    (rows, width), columns = query.shape[-2:], value.shape[-2]
    if key.shape[-2:] != (columns, width):
        raise ValueError(
            f"attention got a key of shape {tuple(key.shape)}, which does not fit: it must end in "
            f"({columns}, {width}), the value's length and the query's last dimension"
        )
    batches = [(*t.shape[:-3], 1) if enable_gqa else t.shape[:-2] for t in (key, value)]
    batch = query.shape[:-2]
    if batches != [batch, batch]:
        batch = torch.broadcast_shapes(batch, *batches)
    return (*batch, rows, columns)


def _call_cost(
    scores: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    shapes: Sequence[Sequence[int]],
) -> CallCost:
    width, value_width = query.size(-1), value.size(-1)
    to_scores = any(t is not None and t.requires_grad for t in (query, key, bias))
    backward = value_width * (value.requires_grad + to_scores)
    backward += width * (query.requires_grad + key.requires_grad)
    return CallCost(scores * (width + value_width), scores, scores * backward, shapes)


_SDPA_KERNELS = (
    *("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"),
    "fused_attention_overrideable",
)
# These take (batch, heads, tokens, width), and align a causal mask at the top left.
_HEADS_FIRST = {
    *(f"aten::_scaled_dot_product_{k}{end}" for k in _SDPA_KERNELS for end in ("", "_backward")),
    *("aten::_cudnn_attention_forward", "aten::_cudnn_attention_backward"),
}
# These take (batch, tokens, heads, width), and align it at the bottom right unless told otherwise.
_TOKENS_FIRST = {
    *("aten::_flash_attention_forward", "aten::_flash_attention_backward"),
    "aten::_flash_attention_forward_no_dropout_inplace",
    *("aten::_efficient_attention_forward", "aten::_efficient_attention_backward"),
    *(f"torch_attn::_varlen_attn{end}" for end in ("", "_out", "_backward")),
}
OPERATORS = _HEADS_FIRST | _TOKENS_FIRST
_TOP_LEFT = 1  # as a `custom_mask_type`


def operator_cost(masks: Masks, name: str, op: Any, args: Any, kwargs: Any) -> Cost:
    """Returns the (multiply-accumulates, elementwise operations) of an aten attention operator.

    `name` is one of `OPERATORS`, whose schemas use different names for the same arguments. `masks`
    counts the attention scores that the call's mask or window allows.
    """
    named = named_arguments(op, args, kwargs)

    def given(*names: str) -> Any:
        return next((named[each] for each in names if named.get(each) is not None), None)

    query, key, value = named["query"], named["key"], named["value"]
    starts = given("cum_seq_q", "cu_seq_q", "cu_seqlens_q")
    is_packed = starts is not None and (query.ndim == 3 or name in _TOKENS_FIRST)
    is_packed = is_packed and starts.numel() > 1
    heads_first = name in _HEADS_FIRST and not is_packed
    heads = query.shape[-3 if heads_first else -2]
    rows, columns = (tensor.shape[-2 if heads_first else -3] for tensor in (query, key))

    causal = bool(given("is_causal", "custom_mask_type"))
    is_top_left = name in _HEADS_FIRST or named.get("custom_mask_type") == _TOP_LEFT
    left = given("window_size_left")
    right = given("window_size_right")
    window = given("window_size")
    if isinstance(window, int):
        left = window - 1 if window else None
    elif window:
        left, right = window

    # The numbers of queries and of keys in each sequence.
    lengths = [(rows, columns)] * len(query) if not is_packed else []
    key_starts = given("cum_seq_k", "cu_seq_k", "cu_seqlens_k") if is_packed else None
    used_keys = given("seqused_k", "seqlen_k")
    needed = [starts if is_packed else None, key_starts if used_keys is None else used_keys]
    with unwatched():
        if all(tensor is None or masks.is_real(tensor) for tensor in needed):
            queries = starts.diff().tolist() if is_packed else [rows] * len(query)
            if used_keys is not None:
                lengths = list(zip(queries, used_keys.tolist(), strict=True))
            elif is_packed:
                keys = queries if key_starts is None else key_starts.diff().tolist()
                lengths = list(zip(queries, keys, strict=True))
        else:
            masks.ignored[NO_LENGTHS] += 1
            if is_packed:
                longest = given("max_q", "max_seqlen_q"), given("max_k", "max_seqlen_k")
                lengths = [(longest[0] or rows, longest[1] or columns)] * (len(starts) - 1)

    bias = given("attn_bias", "attn_mask", "bias")
    if bias is not None and not is_packed and used_keys is None and left is None:
        diagonal = (0 if is_top_left else columns - rows) if causal else None
        scores = masks.allowed((len(query), heads, rows, columns), bias, diagonal)
    else:
        if bias is not None:
            masks.ignore("a bias is given together with a window or with lengths")
        scores = heads * sum(
            masks.in_window(q, k, 0 if is_top_left else k - q, causal, left, right)
            for q, k in lengths
        )
    macs = scores * (query.shape[-1] + value.shape[-1])
    return (2 * macs, 0) if name.endswith("backward") else (macs, scores)
