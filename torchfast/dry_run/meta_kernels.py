"""Runs an operator on meta tensors, also where torch's shape function is too strict or slow."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfast.common._internals import schema_of

META, CPU = torch.device("meta"), torch.device("cpu")
CACHE_SIZE = 1 << 15


def to_meta(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise NotImplementedError(f"a {tensor.layout} tensor of {tensor.dtype} has no meta form")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


class _Outline(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_meta: bool


def outline_of(value: Any) -> Any:
    """Returns an operator's arguments or results in a hashable form, for a cache.

    Each tensor is replaced by its shape, strides, dtype and whether it is on the meta device.
    """
    kind = type(value)
    if kind is int or value is None:
        return value
    if isinstance(value, Tensor):
        return _Outline(value.shape, value.stride(), value.dtype, value.is_meta)
    if isinstance(value, list | tuple):
        return tuple(map(outline_of, value))
    return kind, value  # 1, 1.0 and True are equal, but promote differently


def from_outline(outline: Any) -> Any:
    if type(outline) is _Outline:
        return torch.empty_strided(outline.shape, outline.strides, dtype=outline.dtype, device=META)
    return outline and tuple(map(from_outline, outline))


# Many meta kernels are slow Python, so their answers are kept.
_results: dict[Any, Any] = {}


def on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    schema = schema_of(op)
    in_place = schema.is_mutable and schema.name.endswith("_") and not kwargs.get("out")
    if op.is_view or torch.Tag.inplace_view in op.tags or schema.is_mutable > in_place:
        return op(*args, **kwargs)
    key = op, outline_of(args), outline_of(tuple(kwargs.items())), torch.get_default_dtype()
    if key in _results:
        return args[0] if in_place else from_outline(_results[key])
    result = call_on_meta(op, args, kwargs)
    parts = result if isinstance(result, tuple) else (result,)
    if result is not None and all(x is None or (type(x) is Tensor and x.is_meta) for x in parts):
        if len(_results) >= CACHE_SIZE:
            _results.clear()
        _results[key] = outline_of(result)
    return result


def call_on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    return _SHAPE_FUNCTIONS.get(op, op)(*args, **kwargs)


def _grouped_product(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The result of `_grouped_mm` for any float dtype. torch's meta kernel takes only bfloat16."""
    if a.shape[-1] != b.shape[-2] or (offs is None) != (a.ndim == b.ndim == 3):
        raise RuntimeError(f"grouped_mm cannot multiply {tuple(a.shape)} and {tuple(b.shape)}")
    groups = [len(a if offs is None else offs)] * (a.ndim == b.ndim)
    columns, alignment = b.shape[-1], 16 // (out_dtype or a.dtype).itemsize
    # The real kernels pad each row to 16 bytes, which they also demand of their operands.
    padded = a.new_empty(*groups, a.shape[-2], columns + -columns % alignment, dtype=out_dtype)
    return padded.new_empty_strided((*padded.shape[:-1], columns), padded.stride())


def _int4_product(input: Tensor, weight: Tensor, group_size: int, scales: Tensor) -> Tensor:
    """The result of `_weight_int4pack_mm`. torch's meta kernel works only for fake tensors."""
    return input.new_empty(len(input), scales.shape[1])


def _batch_norm(input: Tensor, *rest: Any) -> Any:
    """The results of `native_batch_norm`. torch's meta kernel would double a first count's time."""
    tensors, is_training = [each for each in rest[:4] if each is not None], rest[4]
    is_usual = input.ndim > 1 and all(each.shape == input.shape[1:2] for each in tensors)
    if not (is_usual and input.is_floating_point() and tensors):
        return torch.ops.aten.native_batch_norm.default(input, *rest)
    dtype = torch.promote_types(tensors[0].dtype, input.dtype)
    mean, scale = (input.new_empty(input.shape[1] * is_training, dtype=dtype) for _ in range(2))
    return torch.empty_like(input), mean, scale


_SHAPE_FUNCTIONS: dict[Any, Any] = {
    torch.ops.aten._grouped_mm.default: _grouped_product,
    torch.ops.aten._weight_int4pack_mm.default: _int4_product,
    torch.ops.aten.native_batch_norm.default: _batch_norm,
}
