"""Runs operators on *hollow* tensors: ordinary CPU tensors whose memory is never touched.

On meta tensors autocast does nothing, and attention is decomposed; on fake ones, libraries take
their paths for tracing. A hollow tensor meets the very code that a real one does. Each has a
storage of its own, but all of those lie on one sparse file, and no operator is allowed to compute
on them.

Small tensors with known values stay real, because models branch on masks, lengths and positions.
"""

import gc
import mmap
import tempfile
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _text
from torchfast.common._internals import (
    map_operands,
    named_arguments,
    operands,
    schema_of,
    undispatched,
)
from torchfast.flops.shapes import META, to_meta
from torchfast.memory.results import results_of
from torchfast.ops.memory import is_plain

CPU = torch.device("cpu")
_MOST_KNOWN_FLOATS, _MOST_KNOWN_INTEGERS = 1 << 16, 1 << 20
_MOST_SPOILED_BYTES = 1 << 26
_CHOOSING = {"aten::topk": 1, "aten::argmax": 0, "aten::argmin": 0}  # the result with the indices
_READING = "aten::_local_scalar_dense", "aten::equal", "aten::allclose"
_SELECTING = "aten::nonzero", "aten::masked_select", "aten::index", "torchvision::nms"


def is_small(tensor: Tensor) -> bool:
    is_float = tensor.is_floating_point() or tensor.is_complex()
    return tensor.numel() <= (_MOST_KNOWN_FLOATS if is_float else _MOST_KNOWN_INTEGERS)


class Hollow:
    """Makes hollow tensors, and runs operators on them.

    Attributes:
        guesses: How often each operator needed values that were unknown.
    """

    def __init__(self) -> None:
        self.guesses = Counter[str]()
        self._unknown = weakref.WeakSet[torch.UntypedStorage]()
        self._own = weakref.WeakSet[torch.UntypedStorage]()
        self._memory = torch.UntypedStorage(0, device=CPU)

    def like(self, tensor: Tensor) -> Tensor:
        shape, strides = tensor.shape, tensor.stride()
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        size = (last + 1) * tensor.itemsize if tensor.numel() else 0
        if size > self._memory.nbytes():
            with tempfile.TemporaryFile() as file:
                file.truncate(2 * size)
                mapping = mmap.mmap(file.fileno(), 2 * size)
            self._memory = torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()
        with undispatched():
            self._unknown.add(storage := self._memory[:size])
            self._own.add(storage)
            return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(storage, 0, shape, strides)

    def is_any_alive(self) -> bool:
        return bool(self._own)

    def owns(self, tensor: Tensor) -> bool:
        return is_plain(tensor) and tensor.untyped_storage() in self._own

    def spoil_survivors(self) -> bool:
        """Fills the hollow tensors that are still held with NaN, and tells if there are any."""
        if self._own:
            gc.collect()
        for storage in self._own:
            storage[:_MOST_SPOILED_BYTES].fill_(0xFF)
        return bool(self._own)

    def has(self, tensor: Tensor) -> bool:
        """Whether the tensor is hollow, or its values have been lost to a write from one."""
        return not tensor.is_cpu or tensor.untyped_storage() in self._unknown

    def run(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        name = schema_of(op).name
        if op.is_view or "unsafe_" in name.replace("_unsafe_index", ""):
            return op(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags and not name.startswith("aten::resize"):
            return op(*args, **kwargs)
        tensors = operands(*args, *kwargs.values())
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": CPU}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        # A draw is unknown too, so that LayerDrop skips no layer.
        is_known = not any(map(self.has, tensors)) and name != "aten::rand"
        if is_known and (written or (not tensors and "device" not in kwargs)):
            return op(*args, **kwargs)
        if written and name.endswith("_") and not name.startswith("aten::resize"):
            self._unknown.update(tensor.untyped_storage() for tensor in written)
            return args[0] if schema_of(op).returns else None
        if not is_known and name in _READING:
            self.guesses[name] += 1
            is_answer = name != "aten::_local_scalar_dense" or args[0].dtype == torch.bool
            return False if is_answer else 1.0 if args[0].is_floating_point() else 1

        if name == "aten::_ctc_loss" and any(map(self.has, operands(args[3]))):
            self.guesses[name] += 1
        try:
            shapes = results_of(op, args, kwargs)
        except RuntimeError as error:  # the shape depends on the values
            if is_known:
                return op(*args, **kwargs)
            if name == "aten::_unique2":  # a loop over the distinct values then has one turn
                self.guesses[name] += 1
                return map_operands(self.like, _one_distinct_value(to_meta(args[0])))
            if name not in _SELECTING:
                raise ValueError(
                    f"{name} cannot run without values: {_text.brief(error)}"
                ) from error
            return map_operands(self.like, self._selection(name, *args[:2]))
        if is_known and all(map(is_small, operands(shapes))):
            return op(*args, **kwargs)
        if "out" in kwargs:
            return self._as_out(kwargs["out"], shapes)
        self._unknown.update(tensor.untyped_storage() for tensor in written)
        if name in _CHOOSING and is_small(indices := operands(shapes)[_CHOOSING[name]]):
            chosen = _evenly_chosen(indices, named_arguments(op, args, kwargs))
            return (self.like(shapes[0]), chosen) if _CHOOSING[name] else chosen
        return map_operands(lambda each: self.like(each) if each.is_meta else each, shapes)

    def _as_out(self, out: Tensor, shape: Tensor) -> Tensor:
        if out.shape != shape.shape:
            out.set_(self.like(shape).untyped_storage(), 0, shape.shape, shape.stride())
        self._unknown.add(out.untyped_storage())
        return out

    def _selection(self, name: str, source: Tensor, masks: Any = None) -> Tensor:
        """The result of selecting by a mask. One without known values is taken to be all true."""

        def positions(mask: Tensor) -> Tensor:
            self.guesses[name] += self.has(mask)
            count = mask.numel() if self.has(mask) else int(mask.count_nonzero())
            return torch.empty(count, mask.ndim, dtype=torch.long, device=META)

        if name == "torchvision::nms":
            self.guesses[name] += 1
            return torch.empty(len(source), dtype=torch.long, device=META)
        if name == "aten::nonzero":
            return positions(source)
        if name == "aten::masked_select":
            return to_meta(source).new_empty(len(positions(masks.expand_as(source))))
        indices: list[Any] = []
        for index in masks:
            is_mask = index is not None and index.dtype == torch.bool
            indices += positions(index).unbind(1) if is_mask else [map_operands(to_meta, index)]
        return torch.ops.aten.index.Tensor(to_meta(source), indices)


def _one_distinct_value(source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values, each element's index among them, and their counts."""
    indices = source.new_empty(source.shape, dtype=torch.long)
    count = min(source.numel(), 1)
    return source.new_empty(count), indices, indices.new_empty(count)


def _evenly_chosen(like: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Indices that take all candidates in turn, as a balanced router chooses its experts."""
    source, axis = arguments["self"], arguments["dim"]
    candidates = source.numel() if axis is None or not source.ndim else source.shape[axis]
    return torch.arange(like.numel(), device=CPU).remainder_(candidates).view(like.shape)
