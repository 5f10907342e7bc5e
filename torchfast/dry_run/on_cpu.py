"""The most faithful dry run: tensors without values are ordinary CPU tensors.

On meta tensors autocast does nothing, and attention is decomposed; on torch's `FakeTensor`,
libraries take their paths for tracing. These *fake* tensors meet the code that real ones do. Each
has a storage of its own, but all storages lie on one range of addresses that no operator writes to.
"""

import gc
import mmap
import sys
import weakref
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from torchfast.common._internals import map_operands, operands, schema_of, undispatched
from torchfast.dry_run.base import DryRun
from torchfast.dry_run.guesses import READING, Guesses
from torchfast.dry_run.layouts import results_of
from torchfast.dry_run.meta_kernels import CPU
from torchfast.ops.memory import is_plain

_MOST_OVERWRITTEN_BYTES = 1 << 26
_MAP_NORESERVE = 0x4000 * (sys.platform == "linux")
_RESERVE = 1 << 29  # of the machine's memory, which a run that computes leaves free


class DoesNotFit(BaseException):
    """Raised if running the model on real data would exhaust the machine's memory.

    It is a `BaseException`, so that an `except Exception` in the model does not catch it.
    """


class CpuRun(DryRun):
    """Runs a model's operators without computing large results, which become fake CPU tensors.

    A fake tensor has a shape and strides, but no data. With `computes`, every operator whose inputs
    have data is computed, whatever its size.
    """

    most_known_integers = 1 << 20

    def __init__(self, computes: bool = False) -> None:
        super().__init__()
        self.computes, self.guesses = computes, Guesses(self.has_values)
        self._fakes = weakref.WeakSet[torch.UntypedStorage]()
        self._addresses = torch.UntypedStorage(0, device=CPU)

    def has_values(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and tensor.untyped_storage() not in self.unknown

    def fake_like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        shape, strides, dtype = tensor.shape, tensor.stride(), dtype or tensor.dtype
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        size = (last + 1) * dtype.itemsize if tensor.numel() else 0
        with undispatched():
            if size > self._addresses.nbytes():
                self._addresses = _reserve_addresses(1 << (size - 1).bit_length())
            self.unknown.add(storage := self._addresses[:size])
            self._fakes.add(storage)
            return torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, shape, strides)

    def has_live_fakes(self) -> bool:
        return bool(self._fakes)

    def is_fake(self, tensor: Tensor) -> bool:
        return is_plain(tensor) and tensor.untyped_storage() in self._fakes

    def has_leaked(self) -> bool:
        """Returns whether any fake tensor (one without data) of this run is still referenced.

        Such a tensor's memory is overwritten, so that a later use reads NaN and not zeros.
        """
        if self._fakes:
            gc.collect()
        for storage in self._fakes:
            storage[:_MOST_OVERWRITTEN_BYTES].fill_(0xFF)
        return bool(self._fakes)

    def run(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        name = schema_of(op).name
        changes_metadata = torch.Tag.inplace_view in op.tags and not name.startswith("aten::resize")
        if changes_metadata or "unsafe_" in name.replace("_unsafe_index", ""):
            return op(*args, **kwargs)
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": CPU}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        if name == "aten::rand" and (shape := results_of(op, args, kwargs)).numel() == 1:
            self.guesses.assume(draw := self.fake_like(shape), 0.999999, "LayerDrop skips no layer")
            return draw
        return super().run(op, args, kwargs, written)

    def _result_shapes(self, op: Any, args: Any, kwargs: Any) -> Any:
        return results_of(op, args, kwargs)

    def _run_with_values(self, op: Any, args: Any, kwargs: Any, shapes: Any) -> Any:
        if self._are_small(shapes, args) or self.computes:
            if self.computes:
                require_free_memory(3 * sum(tensor.nbytes for tensor in operands(shapes)))
            try:
                return op(*args, **kwargs)
            except NotImplementedError:  # a kernel that only a GPU has
                pass
        return self._as_fakes(shapes)

    def _run_without_values(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        name = schema_of(op).name
        if name in READING:
            return self.guesses.read(name, args[0])
        if name == "aten::_ctc_loss" and not all(map(self.has_values, operands(args[3]))):
            self.guesses.guessed[name] += 1
        if written and name.endswith("_") and not name.startswith("aten::resize"):
            result = args[0] if schema_of(op).returns else None
        else:
            try:
                shapes = results_of(op, args, kwargs)
            except RuntimeError as error:
                shapes = self.guesses.shapes(name, args, error)
            if "out" in kwargs:
                result = self._resized(kwargs["out"], shapes)
            else:
                result = self._as_fakes(self.guesses.with_even_choices(op, args, kwargs, shapes))
        self.guesses.propagate(op, args, kwargs, result, written)
        return result

    def _as_fakes(self, shapes: Any) -> Any:
        return map_operands(lambda each: self.fake_like(each) if each.is_meta else each, shapes)

    def _resized(self, out: Tensor, shape: Tensor) -> Tensor:
        if out.shape != shape.shape:
            out.set_(self.fake_like(shape).untyped_storage(), 0, shape.shape, shape.stride())
        return out


def require_free_memory(size: int) -> None:
    if size < 1 << 20:
        return
    free = psutil.virtual_memory().available
    limit, used = (Path("/sys/fs/cgroup", f"memory.{name}") for name in ("max", "current"))
    if limit.exists() and (text := limit.read_text().strip()) != "max":  # in a container
        free = min(free, int(text) - int(used.read_text()))
    if size + _RESERVE > free:
        raise DoesNotFit


def _reserve_addresses(size: int) -> torch.UntypedStorage:
    """Returns a storage of `size` bytes of virtual memory, made with `mmap`.

    On Linux and macOS it takes physical memory only where it is written.
    """
    options: Any = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE | _MAP_NORESERVE}
    try:
        mapping = mmap.mmap(-1, size, **options)
    except (OSError, OverflowError) as error:
        raise MemoryError(
            f"a count needs {size / 2**30:,.0f} GiB of virtual addresses for its largest tensor, "
            f"but no memory. The system refuses them, as under `ulimit -v`: {error}"
        ) from None
    return torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()
