"""fit."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from torchfast import _random, _ranks
from torchfast.train import checkpoints
from torchfast.train.assembly import Parts, make_counter, make_ema
from torchfast.train.desc import TrainerDesc
from torchfast.train.hooks.base import Hook
from torchfast.train.job import Job, Result
from torchfast.train.launch import launch
from torchfast.train.steps import Loop
from torchfast.train.strategies import STRATEGIES
from torchfast.train.strategies.hogwild import Shared, tensors_to_share


def fit(
    desc: TrainerDesc,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    loss: Callable[[Any, Any], torch.Tensor] | None = None,
    data: Any = None,
    *,
    validation: Any = None,
    scheduler: Callable[[Optimizer], Any] | None = None,
    hooks: Sequence[Callable[[nn.Module], Hook]] = (),
) -> Result:
    """Trains a copy of `model` as `desc` says, in local workers or in those of torchrun.

    `data` and `validation` are global batches of `(input, target)`, or a function `(rank, ranks)`
    that returns one rank's. `loss(output, target)` is a mean, or one value for each sample.
    `scheduler(optimizer)` makes one that steps after each batch, and each of `hooks(model)` a hook.
    """
    if not isinstance(desc, TrainerDesc):
        raise TypeError(f"desc must be a TrainerDesc, not a {type(desc).__name__}")
    job = Job(model, None if desc.infer else optimizer, loss, data, validation, scheduler, hooks)
    job.check(desc)
    if desc.checkpoint_dir and not desc.resume and checkpoints.existing(desc.checkpoint_dir):
        raise FileExistsError(
            f"{desc.checkpoint_dir} holds a checkpoint; set resume, or choose another folder"
        )
    wanted = desc.workers or len(desc.devices) or None
    joins = _ranks.is_distributed() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    if not joins and wanted and wanted > 1:
        threads = desc.threads or max(torch.get_num_threads() // wanted, 1)
        return launch(
            partial(_run, desc, job, threads), _shared(desc, job), wanted, _backend(desc, job)
        )

    with ExitStack() as stack:
        stack.callback(_random.set_state, _random.get_state())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if joins and not _ranks.is_distributed():
            dist.init_process_group(_backend(desc, job))
            stack.callback(dist.destroy_process_group)
        if wanted not in (None, _ranks.world_size()):
            raise ValueError(
                f"the description asks for {wanted} workers, but {_ranks.world_size()} are running"
            )
        if desc.trainer in ("hogwild", "host_tables") and _ranks.world_size() > 1:
            raise ValueError(f"{desc.trainer} cannot join the workers of torchrun; run it without")
        return _run(desc, job.copied(), desc.threads, None)


def _run(desc: TrainerDesc, job: Job, threads: int | None, shared: Shared | None) -> Result:
    if threads:
        torch.set_num_threads(threads)
    with ExitStack() as stack:
        return Loop(Parts(desc, job, shared, stack)).run()


def _shared(desc: TrainerDesc, job: Job) -> Shared | None:
    if desc.trainer != "hogwild":
        return None
    with ExitStack() as stack:
        ema, counter = make_ema(desc, job.model), make_counter(desc, job.model, stack)
        return Shared.of(
            tensors_to_share(job.model, ema, list(counter.counts.values()) if counter else [])
        )


def _backend(desc: TrainerDesc, job: Job) -> str:
    """NCCL for tensors on GPUs, unless DDP has sparse gradients to reduce, which only gloo can."""
    is_sparse = any(getattr(module, "sparse", False) is True for module in job.model.modules())
    on_gpus = STRATEGIES[desc.trainer].device_of(desc).type == "cuda"
    return (
        "cpu:gloo,cuda:nccl"
        if on_gpus and not (is_sparse and desc.trainer == "data_parallel")
        else "gloo"
    )
