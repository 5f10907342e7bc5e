"""The choice between the native kernels and their fallbacks in pure torch."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

import torch

from torchfast.ops.loader import Loaded, how_to_build, load_cpu, why_serial

if TYPE_CHECKING:
    from torchfast.ops._cpu import Device
    from torchfast.ops.streams import Streams

CPU = torch.device("cpu")
_NAMES = ("auto", "native", "torch")
_LOADERS: dict[str, Callable[[torch.device], Loaded]] = {"cpu": lambda device: load_cpu()}
_override: ContextVar[str | None] = ContextVar("torchfast_backend", default=None)
_forced: ContextVar["tuple[Device | None] | None"] = ContextVar("torchfast_kernels", default=None)


# What `use_backend` asks for, or None. Unlike the environment, it is quick to read at every step.
overridden = _override.get


def _valid(name: str, origin: str) -> str:
    if name not in _NAMES:
        raise ValueError(f"{origin} is {name!r}; it must be one of {', '.join(_NAMES)}")
    return name


def requested() -> str:
    """Returns "auto", "native" or "torch", as set by `use_backend` or else TORCHFAST_BACKEND."""
    return _override.get() or _valid(
        os.environ.get("TORCHFAST_BACKEND", "").strip().lower() or "auto", "TORCHFAST_BACKEND"
    )


def register_loader(device_type: str, load: Callable[[torch.device], Loaded]) -> None:
    """Registers `load` as the function that loads the native kernels for a type of device.

    Importing such a function here would be circular, since its self-check runs the ops.
    """
    _LOADERS[device_type] = load


def availability(device: torch.device) -> Loaded:
    if load := _LOADERS.get(device.type):
        return load(device)
    return Loaded(None, f"there are no kernels for {device.type} devices")


def kernels(device: torch.device) -> "Device | None":
    """Returns the native kernels for `device`, or None to use the pure-torch fallback."""
    if candidate := _forced.get():
        return candidate[0]
    choice = requested()
    if choice == "torch" or device.type == "meta":
        return None
    loaded = availability(device)
    if loaded.kernels is None and choice == "native":
        can_be_built = device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)
        remedy = f" {how_to_build(device.type)}" if can_be_built else ""
        raise RuntimeError(
            f"the native backend was asked for on {device}, but {loaded.reason}.{remedy}"
        )
    return loaded.kernels


def inspector() -> "Device | None":
    """Returns the native CPU kernels, whose checks of tensor metadata work for any device.

    It returns None if they are unavailable, or if the "torch" backend is requested.
    """
    return None if requested() == "torch" else load_cpu().kernels


def offload_streams(device: torch.device) -> "Streams | None":
    """Returns the streams of `device` if it can update an EMA in pinned memory, or else None."""
    return availability(device).offload_streams if kernels(device) else None


def is_asynchronous(device: torch.device) -> bool:
    """True if reading a value from `device` would synchronize."""
    return device.type != "cpu"


def can_write_into_views(device: torch.device) -> bool:
    """False on MPS before macOS 15, where a matmul does not write into an `out=` view."""
    return device.type != "mps" or torch.backends.mps.is_macos_or_newer(15, 0)


def capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def forced(candidate: "Device | None") -> Iterator[None]:
    """For a block, makes this thread's ops use the kernels `candidate`, or pure torch for None.

    The self-check uses this to compare new kernels with their reference implementations.
    """
    token = _forced.set((candidate,))
    try:
        yield
    finally:
        _forced.reset(token)


def backend(device: torch.device | str | int = "cpu") -> Literal["native", "torch"]:
    """Tells which backend runs the ops on a device. The first call loads the device's kernels.

        print(torchfast.backend("cpu"))

    Args:
        device: The device of the tensors.

    Returns:
        "native" for the compiled kernels, or "torch" for the pure-torch fallback.
    """
    return "torch" if kernels(torch.device(device)) is None else "native"


@contextmanager
def use_backend(name: Literal["auto", "native", "torch"]) -> Iterator[None]:
    """Overrides TORCHFAST_BACKEND in this thread, for a `with` block.

        with torchfast.use_backend("torch"):
            ema.update(model)

    Args:
        name: "native" requires the compiled kernels and raises without them, "torch" never uses
            them, and "auto" uses them where they are available.
    """
    token = _override.set(_valid(name, "the backend"))
    try:
        kernels(CPU)
        yield
    finally:
        _override.reset(token)


def describe() -> dict[str, str]:
    """Describes each device's backend for `torchfast info`, even where `backend` would raise."""
    facts = {"requested backend": requested(), "cpu backend": _state(CPU)}
    if module := load_cpu().module:
        facts["instruction set"] = module.isa()
    reason = why_serial() if module else ""
    facts["threads"] = f"1, because {reason}" if reason else f"{torch.get_num_threads()} (torch's)"
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(gpus):
        name = f"cuda:{index} backend ({torch.cuda.get_device_name(index)})"
        facts[name] = _state(torch.device("cuda", index))
    if not gpus:
        facts["cuda backend"] = _state(torch.device("cuda"))
    if torch.backends.mps.is_available():
        facts["mps backend"] = _state(torch.device("mps"))
    return facts


def _state(device: torch.device) -> str:
    if requested() == "torch":
        return "torch, as requested"
    loaded = availability(device)
    if loaded.kernels is not None:
        return "native"
    return f"{'none' if requested() == 'native' else 'torch'}, because {loaded.reason}"
