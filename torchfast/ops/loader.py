"""Loads the native modules on first use, and remembers why one is unavailable."""

import functools
import importlib
import importlib.util
import json
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from torchfast.ops.internals import address_of, torch_interface

if TYPE_CHECKING:
    from torchfast.ops._cpu import Device
    from torchfast.ops.streams import Streams


class Loaded(NamedTuple):
    """The kernels of one device, or the reason why there are none."""

    kernels: "Device | None"
    reason: str = ""
    module: Any = None
    offload_streams: "Streams | None" = None  # if the kernels can update averages in host memory


def is_compiled(name: str) -> bool:
    return importlib.util.find_spec(f"{__package__}.{name}") is not None


def load(name: str, connect: Callable[[Any], Loaded]) -> Loaded:
    """Imports the native extension `name`, and returns `connect(module)`, which has its kernels.

    If the extension is not compiled or is broken, the result has the reason instead. A broken one
    also warns.
    """
    if not is_compiled(name):
        return Loaded(None, f"{name} is not compiled: {_build_note(name)}")
    try:
        return connect(importlib.import_module(f"{__package__}.{name}"))
    except Exception as error:  # a broken binary can raise anything
        reason = f"{name} is installed but did not load: {type(error).__name__}: {error}"
        warnings.warn(f"torchfast uses pure torch, because {reason}", RuntimeWarning, stacklevel=2)
        return Loaded(None, reason)


def _build_note(name: str) -> str:
    try:
        return json.loads(Path(__file__).with_name("build.json").read_text())[name]
    except (OSError, ValueError, KeyError):
        return "there is no build for this Python"


def how_to_build(device_type: str) -> str:
    """A sentence with the command that reinstalls torchfast, with the kernels, from its source."""
    source = _installed_source()
    options = "--force-reinstall", "--no-deps", "--no-cache-dir"
    command = shlex.join([sys.executable, "-m", "pip", "install", *options, *(source or ["."])])
    place = "" if source else " in a checkout of torchfast"
    return f"To build the kernels, run{place}: TORCHFAST_BUILD={device_type} {command}"


def _installed_source() -> list[str]:
    """pip's arguments for the folder or git commit that was installed. A wheel has neither."""
    installed = next(iter(metadata.distributions(name="torchfast")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    if "vcs_info" in origin:
        return ["{vcs}+{url}@{commit_id}".format(url=origin["url"], **origin["vcs_info"])]
    if "dir_info" in origin:
        return ["-e", origin["url"]] if origin["dir_info"].get("editable") else [origin["url"]]
    return []


@functools.cache
def load_cpu() -> Loaded:
    def connect(module: Any) -> Loaded:
        module.set_parallel_for(0 if _forked else _parallel_for())
        return Loaded(module.Device(torch_interface()), module=module)

    return load("_cpu", connect)


def _parallel_for() -> int:
    return address_of("torch_parallel_for")


def why_serial() -> str:
    """Returns the reason why the kernels run single-threaded, or "" if they use torch's threads."""
    if _forked:
        return "this process was forked"
    return "" if _parallel_for() else "this torch does not export torch_parallel_for"


# OpenMP's threads do not survive a fork, and a child that waits for them hangs.
_forked = False


def is_forked() -> bool:
    return _forked


def _after_fork() -> None:
    global _forked
    _forked = True
    if load_cpu.cache_info().currsize and (module := load_cpu().module):
        module.set_parallel_for(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def fork_safe() -> Iterator[None]:
    """Keeps torch's own operators to one thread in a forked child."""
    threads = torch.get_num_threads() if _forked else 1
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
