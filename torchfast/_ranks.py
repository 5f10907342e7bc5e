"""The default process group, or one process where there is none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from torchfast import _text


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def local_rank() -> int:
    """The rank on this machine, or -1."""
    return int(os.environ.get("LOCAL_RANK", rank() if is_distributed() else -1))


def gather(value: Any) -> list[Any]:
    """Each rank's value, on every rank."""
    values = [value] * world_size()
    if len(values) > 1:
        unset = dist.get_backend() == "nccl" and torch.cuda.current_device() == 0
        own = max(local_rank(), 0) % max(torch.cuda.device_count(), 1)
        with torch.cuda.device(own) if unset else nullcontext():  # NCCL needs a GPU for each
            dist.all_gather_object(values, value)
    return values


def total(*numbers: float) -> list[float]:
    """Each number, summed over the ranks."""
    if world_size() == 1:
        return list(numbers)
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    dist.all_reduce(sums := torch.tensor(numbers, dtype=torch.float64, device=device))
    return sums.tolist()


@contextmanager
def together() -> Iterator[None]:
    """The ranks wait for each other at the end. If one has failed, all raise."""
    try:
        yield
    except BaseException as error:
        gather(_text.brief(error))
        raise
    for index, failure in enumerate(gather(None)):
        if failure:
            raise RuntimeError(f"rank {index} failed with {failure}")
