"""The choice between the native kernels and their pure-torch twins."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

import torch

from torchfast.ops.loader import Loaded, load_cpu, why_serial

if TYPE_CHECKING:
    from torchfast.ops._cpu import Device

CPU = torch.device("cpu")
_NAMES = ("auto", "native", "torch")
_override: ContextVar[str | None] = ContextVar("torchfast_backend", default=None)


def _valid(name: str, origin: str) -> str:
    if name not in _NAMES:
        raise ValueError(f"{origin} is {name!r}; it must be one of {', '.join(_NAMES)}")
    return name


def requested() -> str:
    """What `use_backend` asks for, or else TORCHFAST_BACKEND."""
    return _override.get() or _valid(
        os.environ.get("TORCHFAST_BACKEND", "").strip().lower() or "auto", "TORCHFAST_BACKEND"
    )


def availability(device: torch.device) -> Loaded:
    if device.type == "cpu":
        return load_cpu()
    return Loaded(None, f"there are no kernels for {device.type} devices")


def kernels(device: torch.device) -> "Device | None":
    """The native kernels to use on `device`; None means the torch path."""
    choice = requested()
    if choice == "torch" or device.type == "meta":
        return None
    loaded = availability(device)
    if loaded.kernels is None and choice == "native":
        raise RuntimeError(
            f"the native backend was asked for on {device}, but {loaded.reason}. "
            "`torchfast info` has the details. To rebuild, run "
            "`TORCHFAST_BUILD=cpu pip install .` (or =cuda) in a checkout of torchfast."
        )
    return loaded.kernels


def backend(device: torch.device | str | int = "cpu") -> Literal["native", "torch"]:
    """What runs the ops on tensors of `device`."""
    return "torch" if kernels(torch.device(device)) is None else "native"


@contextmanager
def use_backend(name: Literal["auto", "native", "torch"]) -> Iterator[None]:
    """Overrides TORCHFAST_BACKEND in this thread. "native" raises if the extension is missing."""
    token = _override.set(_valid(name, "the backend"))
    try:
        kernels(CPU)
        yield
    finally:
        _override.reset(token)


def describe() -> dict[str, str]:
    """The state of the backends in words, also where asking for them would raise."""
    facts = {"requested backend": requested(), "cpu backend": _state(CPU)}
    if module := load_cpu().module:
        facts["instruction set"] = module.isa()
    reason = why_serial() if module else ""
    facts["threads"] = f"1, because {reason}" if reason else f"{torch.get_num_threads()} (torch's)"
    return facts


def _state(device: torch.device) -> str:
    if requested() == "torch":
        return "torch, as requested"
    loaded = availability(device)
    if loaded.kernels is not None:
        return "native"
    return f"{'none' if requested() == 'native' else 'torch'}, because {loaded.reason}"
