"""Helpers for the default process group, which also work in a single process without one.

All of torchfast chooses a rank's GPU and the backend here, and joins torchrun's group here.
"""

import functools
import gc
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchfast.common import _internals, _text

log = logging.getLogger("torchfast")
_CPU = torch.device("cpu")
_group_numbers = itertools.count()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def local_rank() -> int:
    """Returns LOCAL_RANK if it is set, else the global rank, or -1 without a process group."""
    return int(os.environ.get("LOCAL_RANK", rank() if is_distributed() else -1))


def local_world_size() -> int:
    """The number of processes that the launcher has started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def gpu_of(local_rank: int, gpus: Sequence[int] | None = None) -> torch.device:
    """Assigns a GPU to a local rank, round-robin over `gpus` or else over all visible GPUs."""
    gpus = gpus or range(max(torch.cuda.device_count(), 1))
    return torch.device("cuda", gpus[max(local_rank, 0) % len(gpus)])


def backend_for(devices: Sequence[torch.device], reduces_sparse_gradients: bool = False) -> str:
    """The backend for ranks on these devices of one machine.

    NCCL needs a GPU of its own for each rank, has no sparse all-reduce, and is missing on Windows.
    """
    are_gpus = all(device.type == "cuda" for device in devices)
    if are_gpus and len(set(devices)) < len(devices):
        log.warning("%d processes share %d GPUs, so they use gloo", len(devices), len(set(devices)))
    elif are_gpus and dist.is_nccl_available() and not reduces_sparse_gradients:
        return "cpu:gloo,cuda:nccl"
    return "gloo"


def join_torchrun(backend: str) -> None:
    """Initialises the default process group from torchrun's environment.

    torchrun's store outlives a group, and torch uses the same keys for each default group. A unique
    key prefix keeps this group from reading the addresses that an earlier group left in the store.
    """
    place = tuple(os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "RANK"))
    store, own_rank, size = _store_of_torchrun(place)
    prefix = f"torchfast/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_group_numbers)}"
    dist.init_process_group(
        backend, store=dist.PrefixStore(prefix, store), rank=own_rank, world_size=size
    )


@functools.cache
def _store_of_torchrun(place: object) -> tuple[Any, int, int]:
    """Returns the store, rank and world size from torchrun's "env://" rendezvous.

    The result is cached to keep the store alive, as rank 0 may host it. `place`, the master's
    address and port and the rank, serves only as the cache key.
    """
    return next(dist.rendezvous("env://"))


def leave() -> None:
    """Destroys the default group and ends its threads, which could abort Python at exit."""
    if is_distributed():
        dist.destroy_process_group()
        _internals.release_groups_of_meshes()
        gc.collect()


def transfer_device(device: torch.device = _CPU) -> torch.device:
    """Returns the device to which a tensor on `device` must move for a collective."""
    if not is_distributed():
        return device
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    if device.type != "cpu" and backends.get(device.type, "gloo") != "gloo":
        return device
    if "cpu" in backends:
        return _CPU
    current = torch.cuda.current_device()  # 0 may mean that no device was set
    return torch.device("cuda", current) if current or device.index == 0 else gpu_of(local_rank())


def gather(value: Any) -> list[Any]:
    """All-gathers a picklable value into a list with one entry per rank."""
    values = [value] * world_size()
    if len(values) > 1:
        device = transfer_device()
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            dist.all_gather_object(values, value)
    return values


def summed(tensor: Tensor) -> Tensor:
    """Returns the sum of `tensor` over all ranks, on its device, without changing `tensor`.

    With NCCL, this does not synchronize the host with the GPU.
    """
    if world_size() == 1:
        return tensor
    dist.all_reduce(sent := tensor.to(transfer_device(tensor.device), copy=True))
    return sent.to(tensor.device)


def total(*numbers: float) -> list[float]:
    """Each number, summed over the ranks."""
    if world_size() == 1:
        return list(numbers)
    return summed(torch.tensor(numbers, dtype=torch.float64, device=_CPU)).tolist()


@contextmanager
def together() -> Iterator[None]:
    """Ends the block with a barrier. If the block raised on any rank, every rank raises."""
    try:
        yield
    except BaseException as error:
        gather(_text.brief(error))
        raise
    for index, failure in enumerate(gather(None)):
        if failure:
            raise RuntimeError(f"rank {index} failed with {failure}")
