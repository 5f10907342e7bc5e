"""Finds the memory that tensors occupy, and whether they overlap. Both backends use it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.ops import backends
from torchfast.ops.loader import fork_safe, is_forked

_PLAIN = (Tensor, nn.Parameter)


def _address(tensor: Tensor) -> int | None:
    try:
        return tensor.data_ptr() if type(tensor) in _PLAIN and not tensor.is_meta else None
    except RuntimeError:  # sparse, batched by vmap, and the like
        return None


def is_plain(tensor: Tensor) -> bool:
    """Whether this is an ordinary strided tensor with memory of its own."""
    return _address(tensor) is not None


def _extent(tensor: Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous():  # as all empty tensors are
        return tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Returns the strides that `torch.empty_like` would give, avoiding that slow call if it can."""
    is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    return (tensor if is_dense else torch.empty_like(tensor, device="meta")).stride()


def views_like(tensors: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
    """Splits `flat` into consecutive views with the shapes and strides of `tensors`."""
    parts = zip(flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
    return [part.as_strided(like.shape, dense_strides(like)) for part, like in parts]


def span(tensor: Tensor) -> tuple[int, int, int]:
    """Returns (address space, start address, end address) of a plain tensor's memory.

    On MPS a storage's `data_ptr` is a handle, not an address, so each storage is its own space.
    """
    base = tensor.untyped_storage().data_ptr()
    start = int(tensor.storage_offset()) * tensor.itemsize
    space, start = (base, start) if tensor.is_mps else (tensor.get_device(), base + start)
    return space, start, start + _extent(tensor)


def require_readable(tensor: Tensor, name: str) -> None:
    """Raises if `tensor` is sparse or nested, or if its storage has been freed.

    torch's own operators would fail or crash on it. `name` names the tensor in the message.
    """
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; only dense ones are supported")
    if not is_plain(tensor):
        return
    tensor = tensor.data  # one view, even if another thread is assigning to `.data`
    if extent := _extent(tensor):
        needed = int(tensor.storage_offset()) * tensor.itemsize + extent
        if (found := tensor.untyped_storage().nbytes()) < needed:
            raise ValueError(f"the storage of {name} was freed: it has {found} of {needed} bytes")


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two indices may name one element, as after `expand` or `unfold`."""
    if tensor.is_contiguous():
        return False
    reach = 0
    for step, n in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if n > 1 and step <= reach:
            return True
        reach += (n - 1) * step
    return False


def identity(tensor: Tensor) -> object:
    """Returns a key that is equal for two tensors only if they are the same view of one memory."""
    if not is_plain(tensor):
        return id(tensor)
    layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg(), tensor.is_conj()
    return tensor.device, span(tensor), *layout


def overlapping(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Yields the list of indices of each group of two or more tensors whose memory may overlap."""
    if (inspector := backends.inspector()) and inspector.are_apart(list(tensors)):
        return  # This is the usual case, and the search below takes a microsecond per tensor.
    spans = []
    for position, tensor in enumerate(tensors):
        if is_plain(tensor):
            spans.append((*span(tensor), position))
        else:  # a tensor without an address overlaps only the same object
            spans.append((-2, id(tensor), id(tensor) + 1, position))
    group: list[int] = []
    reach = (-3, 0)
    for space, start, stop, position in sorted(spans):
        if start == stop:
            continue
        if (space, start) >= reach:
            if len(group) > 1:
                yield sorted(group)
            group = []
        group.append(position)
        reach = max(reach, (space, stop))
    if len(group) > 1:
        yield sorted(group)


def writing(inference: bool) -> AbstractContextManager[Any]:
    """Returns a context for in-place writes: `inference_mode` if `inference`, else `no_grad`.

    So pure torch can write any tensor that the kernels can. In a forked child, the context also
    keeps torch to one thread.
    """
    mode = torch.inference_mode() if inference else torch.no_grad()
    return _in_one_thread(mode) if is_forked() else mode


@contextmanager
def _in_one_thread(mode: AbstractContextManager[Any]) -> Iterator[None]:
    with fork_safe(), mode:
        yield
