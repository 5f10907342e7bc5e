"""Attention through the fused kernels' operators, for tensors on which torch would not use them."""

import torch
from torch import Tensor

aten = torch.ops.aten
# In older versions of torch only FlashAttention takes grouped queries: in 16 bits, without a mask.
_EFFICIENT_KERNEL_GROUPS = "Memory-efficient attention also supports" in (
    torch.nn.functional.scaled_dot_product_attention.__doc__ or ""
)


def fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    always_groups: bool = False,
) -> Tensor:
    """Computes `scaled_dot_product_attention`, saving for backward what a GPU would save.

    The score matrix is saved only where no fused kernel applies: for inputs that are not 4-D or
    differ in batch size, for float64, and for unsupported grouped-query attention. `always_groups`
    assumes that the fused kernels support `enable_gqa` in every torch version; without it, dropout
    may be omitted, which changes no tensor's size.
    """
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(
            ~attn_mask, -torch.inf
        )
    is_grouped = query.ndim == key.ndim == 4 and query.shape[1] != key.shape[1]
    has_kernel = (
        query.ndim == key.ndim == 4 and query.dtype != torch.float64 and len(query) == len(key)
    )
    is_flash = query.itemsize < 4 and attn_mask is None
    can_group = enable_gqa and (is_flash or _EFFICIENT_KERNEL_GROUPS or always_groups)
    if not has_kernel or (is_grouped and not can_group):
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        return aten._scaled_dot_product_attention_math(
            *arguments, scale=scale, enable_gqa=enable_gqa
        )[0]
    # The fused kernels save no dropout mask, so omitting dropout changes no tensor's size.
    if (
        query.shape[-1] == value.shape[-1]
        and (not dropout_p or not always_groups)
        and not (attn_mask is not None and attn_mask.requires_grad)
    ):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    if is_grouped:
        key, value = (
            each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value)
        )
    bias = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.shape[-2])
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, bias, True, dropout_p, is_causal, scale=scale)[0]
