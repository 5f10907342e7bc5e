"""Data parallelism, on gloo and NCCL alike."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchfast.common import _checks, _ranks
from torchfast.common._wrappers import require_module

_NO_GROUP = "use `with torchfast.loop.process_group():` around this call"


@contextmanager
def process_group(backend: str | None = None) -> Iterator[int]:
    """Sets up the default process group under torchrun, and destroys it when the block ends.

    It does nothing if torchrun did not start this process, or if a group already exists.

        with process_group() as rank:
            model = data_parallel(model)

    Args:
        backend: The backend's name. By default, CUDA tensors use NCCL if each rank has its own GPU,
            and everything else uses gloo.

    Returns:
        A context manager that yields the global rank, which is 0 in a single process.
    """
    with ExitStack() as stack:
        if _ranks.is_under_torchrun() and not _ranks.is_distributed():
            if backend != "gloo" and torch.cuda.is_available():
                torch.cuda.set_device(_ranks.gpu_of(_ranks.local_rank()))
                gpus = [_ranks.gpu_of(rank) for rank in range(_ranks.local_world_size())]
                backend = backend or _ranks.backend_for(gpus)
            _ranks.join_torchrun(backend or "gloo")
            stack.callback(_ranks.leave)
        yield _ranks.rank()


def data_parallel(model: nn.Module, **options: Any) -> nn.Module:
    """Wraps a model in DistributedDataParallel, on the device that the model is already on.

        with process_group():
            model = data_parallel(model, static_graph=True)

    Args:
        model: The model to wrap.
        **options: Passed to DistributedDataParallel.

    Returns:
        The wrapper, or `model` itself in a single process without a process group.
    """
    require_module(model)
    if not _ranks.is_distributed():
        if _ranks.is_under_torchrun():
            raise RuntimeError(f"the processes have not joined a process group; {_NO_GROUP}")
        return model
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) == 1 and (device := devices.pop()).type != "cpu":
        options.setdefault("device_ids", [device])
    return DistributedDataParallel(model, **options)


@contextmanager
def rank_zero_first(local_rank: int | None = None) -> Iterator[None]:
    """Runs the block on rank 0 of each machine first, and then on the other ranks.

    If the block raises on a rank 0, the other ranks raise too.

        with rank_zero_first():
            os.makedirs("cache", exist_ok=True)

    Args:
        local_rank: This process's rank on its machine, or -1 if it runs alone. By default it is
            taken from torchrun.

    Returns:
        A context manager that every rank must enter.
    """
    if local_rank is None:
        local_rank = _ranks.local_rank() if _ranks.is_distributed() else -1
    if _checks.integer("local_rank", local_rank, -1) == 0:
        with _ranks.together():
            yield
        return
    if local_rank > 0:
        if not _ranks.is_distributed():
            raise RuntimeError(f"rank {local_rank} cannot wait for rank 0; {_NO_GROUP}")
        with _ranks.together():
            pass
    yield
