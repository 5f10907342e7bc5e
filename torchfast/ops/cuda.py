"""Loads the CUDA kernels for a device, and uses them only if they pass a self-check on it."""

import functools
import warnings
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from torchfast.ops import backends, self_check
from torchfast.ops.internals import torch_interface
from torchfast.ops.loader import Loaded, how_to_build, is_compiled, load
from torchfast.ops.streams import Streams


class Host:
    """The callbacks by which the CUDA extension selects a GPU and allocates memory through torch.

    csrc/bindings/cuda_module.cpp calls them.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.streams = device, Streams(device)

    def guard(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def upload(self, table: bytearray, spare: int) -> Tensor:
        """Copies the bytes `table`, a kernel's list of tensors, to a new uint8 tensor on the GPU.

        The tensor has `spare` more bytes at its end. The copy blocks, so any stream may read it
        next.
        """
        _refuse_capture(self.device)
        memory = self.allocate(len(table) + spare)
        memory[: len(table)].copy_(torch.frombuffer(table, dtype=torch.uint8))
        return memory

    def record_stream(self, table: Tensor) -> None:
        """Stops the allocator from reusing a table that the current stream still reads."""
        if not backends.capturing(self.device):  # a captured table is never freed
            table.record_stream(torch.cuda.current_stream(self.device))

    def first_word(self, table: Tensor) -> int:
        return int(table[:8].view(torch.int64))


def _refuse_capture(device: torch.device) -> None:
    if backends.capturing(device):
        raise RuntimeError(
            "torchfast cannot build its tables while a CUDA graph is captured; "
            "make the same call once before the capture, with the same tensors"
        )


@functools.cache
def _module() -> Loaded:
    loaded = load("_cuda", lambda module: Loaded(None, module=module))
    if not is_compiled("_cuda") and torch.cuda.is_available():
        warnings.warn(
            "torchfast runs on the GPU in pure torch, which is slower than torch's own optimizers, "
            f"because {loaded.reason}. {how_to_build('cuda')}",
            RuntimeWarning,
            stacklevel=2,
        )
    return loaded


def why_unusable() -> str:
    """Returns the reason why no CUDA device can use the native kernels, or "" if one may."""
    if torch.version.hip:
        return "there are no kernels for ROCm"
    return _module().reason or ("" if torch.cuda.is_available() else "torch sees no CUDA device")


def load_for(device: torch.device) -> Loaded:
    if device.index is None and (reason := why_unusable()):
        return Loaded(None, reason)
    return load_cuda(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def load_cuda(index: int) -> Loaded:
    if reason := why_unusable():
        return Loaded(None, reason)
    device = torch.device("cuda", index)
    _refuse_capture(device)
    return connect(_module().module, Host(device))


def connect(module: Any, host: Host) -> Loaded:
    """Creates the kernels of the CUDA extension `module` for the GPU of `host`, and tests them.

    If they fail, it warns and returns the reason in place of the kernels. An old driver or an
    unsupported GPU shows in this first launch.
    """
    device = host.device
    try:
        kernels = module.Device(torch_interface(), device.index or 0, host)
        self_check.check_kernels(kernels, device)
    except torch.OutOfMemoryError:
        raise  # not the kernels' fault, and a later attempt may succeed
    except Exception as error:  # a faulty kernel can make the ops raise any error
        reason = f"the CUDA kernels failed their self-check on {device}: {error}"
        warnings.warn(f"torchfast uses pure torch, because {reason}", RuntimeWarning, stacklevel=2)
        return Loaded(None, reason)
    try:
        self_check.check_offload(kernels, host.streams)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = f"the offload failed its self-check on {device}: {error}"
        message = f"torchfast will update an EMA on the CPU by blocking copies, because {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return Loaded(kernels, module=module)
    return Loaded(kernels, module=module, offload_streams=host.streams)
