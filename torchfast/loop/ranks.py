"""Data parallelism, on gloo and NCCL alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchfast import _checks, _ranks
from torchfast._modules import require_module

_NO_GROUP = "call torch.distributed.init_process_group() first, under torchrun"


def data_parallel(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """DDP on the device that the model is on. `options` are DDP's."""
    require_module(model)
    if not _ranks.is_distributed():
        raise RuntimeError(f"data parallelism needs a process group; {_NO_GROUP}")
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) == 1 and (device := devices.pop()).type != "cpu":
        options.setdefault("device_ids", [device])
    return DistributedDataParallel(model, **options)


@contextmanager
def rank_zero_first(local_rank: int | None = None) -> Iterator[None]:
    """Rank 0 of each machine runs the block, then the others. If it raises there, so do they.

    -1 means that the process is alone. By default the rank is torchrun's.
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
