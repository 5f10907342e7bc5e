"""Runs operators on shapes alone.

Floating-point data lives on the meta device. Small tensors whose values are known (masks, lengths,
positions) stay real, because models branch on them. An operator on both kinds gives a meta result.
"""

import gc
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfast.common._internals import map_operands, operands, schema_of, undispatched
from torchfast.common._meta import call_on_meta
from torchfast.common._running import clear_caches
from torchfast.flops.formula import evaluated
from torchfast.flops.values import Values

META = torch.device("meta")
_SMALL = 1 << 16  # elements
_LONGEST_INDEX = 1 << 24  # of a vector of integers, such as the positions of a long sequence
REMEMBERED = 1 << 15


def to_meta(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise NotImplementedError(f"a {tensor.layout} tensor of {tensor.dtype} has no meta form")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def keeps_values(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_meta)


class _Outline(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_meta: bool


def outline_of(value: Any) -> Any:
    """A hashable form of arguments or results."""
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
        if len(_results) >= REMEMBERED:
            _results.clear()
        _results[key] = outline_of(result)
    return result


class Shapes:
    """One run on shapes."""

    def __init__(self) -> None:
        self._unknown = weakref.WeakSet[torch.UntypedStorage]()  # real, but written from meta
        self._made: list[weakref.ref[Tensor]] = []
        self.values: Values | None = None

    def track_values(self) -> None:
        """From now on, masks and whatever else follows from known values can be read."""
        self.values = Values(self._unknown)

    def left_behind(self) -> bool:
        """Whether a meta tensor of the run is still held by something."""
        if kept := {id(made()) for made in self._made} - {id(None)}:
            clear_caches(lambda each: id(each) in kept)
            gc.collect()
        return any(made() is not None for made in self._made)

    def make(self, outline: Any) -> Tensor:
        with undispatched():
            tensor = from_outline(outline)
        self._made.append(weakref.ref(tensor))
        return tensor

    def run(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        result = self._run(op, args, kwargs, written)
        if self.values:
            self.values.record(op, args, kwargs, result, written)
        if not written and isinstance(result, Tensor) and result.is_meta:
            self._made.append(weakref.ref(result))
        return result

    def _run(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        tensors = operands(*args, *kwargs.values())
        real = [tensor for tensor in tensors if not tensor.is_meta]
        name = schema_of(op).name
        if op.is_view or name == "aten::_pack_padded_sequence":  # which reads its real lengths
            return op(*args, **kwargs)
        if name == "aten::_nested_tensor_from_mask_left_aligned":
            return False  # TransformerEncoder asks this for its fast path, which is off in a count
        reads_number = name == "aten::_local_scalar_dense" and not real
        if reads_number and self.values and (formula := self.values.formula_of(args[0])):
            return evaluated(formula, args[0].shape).item()
        if tensors and not real:
            if name == "aten::_to_copy":  # code that moves data to a fixed device
                kwargs = kwargs | {"device": META}
            return on_meta(op, args, kwargs)

        known = len(real) == len(tensors)
        known = known and not any(tensor.untyped_storage() in self._unknown for tensor in real)
        if known and (written or name.startswith("aten::empty")):
            return op(*args, **kwargs)
        meta_args, meta_kwargs = map_operands(to_meta, (args, kwargs))
        if "device" in kwargs:
            meta_kwargs["device"] = META
        if known:
            return self._run_known(op, args, kwargs, meta_args, meta_kwargs)
        result = on_meta(op, meta_args, meta_kwargs)
        self._unknown.update(tensor.untyped_storage() for tensor in written if not tensor.is_meta)
        return written[0] if written and isinstance(result, Tensor) else result

    @staticmethod
    def _run_known(op: Any, args: Any, kwargs: Any, meta_args: Any, meta_kwargs: Any) -> Any:
        """Computes the values, unless they are many, or floats that were wanted on meta."""
        try:
            outline = on_meta(op, meta_args, meta_kwargs)
        except RuntimeError:  # the shape depends on the values
            return op(*args, **kwargs)
        limit = max([_SMALL, *(t.numel() for t in operands(*args) if keeps_values(t))])
        wanted_on_meta = kwargs.get("device") == META
        for tensor in operands(outline):
            is_index = tensor.numel() in tensor.shape and not tensor.is_floating_point()
            is_large = tensor.numel() > max(limit, _LONGEST_INDEX * is_index)
            if is_large or (wanted_on_meta and tensor.is_floating_point()):
                return outline
        return op(*args, **(kwargs | {"device": torch.device("cpu")} if wanted_on_meta else kwargs))
