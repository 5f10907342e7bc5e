"""fit."""

import atexit
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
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
    counters: Mapping[str, torch.Tensor] | None = None,
) -> Result:
    """Trains a copy of `model` as `desc` says, in local workers or in those of torchrun.

    `data` and `validation` are global batches of `(input, target)`, or a function `(rank, ranks)`
    that returns one rank's. `loss(output, target)` is a mean, or one value for each sample.
    `scheduler(optimizer)` makes one that steps after each batch, and each of `hooks(model)` a hook.
    `counters` are those of an earlier Result, to start from.
    """
    if not isinstance(desc, TrainerDesc):
        raise TypeError(f"desc must be a TrainerDesc, not a {type(desc).__name__}")
    job = Job(
        model, None if desc.infer else optimizer, loss, data, validation, scheduler, hooks, counters
    )
    job.check(desc)
    if desc.checkpoint_dir and not desc.resume and checkpoints.existing(desc.checkpoint_dir):
        raise FileExistsError(
            f"{desc.checkpoint_dir} holds a checkpoint; set resume, or choose another folder"
        )
    wanted = desc.workers or len(desc.devices) or None
    joins = _ranks.is_distributed() or _ranks.is_under_torchrun()
    with ExitStack() as stack:
        if desc.fetch or desc.debug:
            _show_log(stack)
        if not joins and wanted and wanted > 1:
            work = partial(
                _run, desc, job, desc.threads or max(torch.get_num_threads() // wanted, 1)
            )
            return launch(work, _shared(desc, job), wanted, _backend(desc, job))

        stack.callback(_random.set_state, _random.get_state())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if joins and not _ranks.is_distributed():
            dist.init_process_group(_backend(desc, job))
            # It stays, as a second group would find this one's addresses in torchrun's store.
            atexit.register(_leave_group)
        if wanted not in (None, _ranks.world_size()):
            raise ValueError(
                f"the description asks for {wanted} workers, but {_ranks.world_size()} are running"
            )
        if desc.trainer in ("hogwild", "host_tables") and _ranks.world_size() > 1:
            raise ValueError(f"{desc.trainer} cannot join the workers of torchrun; run it without")
        return _run(desc, job.copied(), desc.threads, None)


def _leave_group() -> None:
    if _ranks.is_distributed():
        dist.destroy_process_group()


def _show_log(stack: ExitStack) -> None:
    """Values that were asked for must appear, also in a script that has not set up logging."""
    log = logging.getLogger("torchfast.train")
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("\r\x1b[K" * sys.stderr.isatty() + "%(message)s"))
        stack.callback(log.removeHandler, handler)
        stack.callback(log.setLevel, log.level)
        log.addHandler(handler)
        log.setLevel(logging.INFO)


def _run(desc: TrainerDesc, job: Job, threads: int | None, shared: Shared | None) -> Result:
    if threads:
        torch.set_num_threads(threads)
    with ExitStack() as stack:
        return Loop(Parts(desc, job, shared, stack)).run()


def _shared(desc: TrainerDesc, job: Job) -> Shared | None:
    if desc.trainer != "hogwild":
        return None
    with ExitStack() as stack:
        ema, counter = make_ema(desc, job.model), make_counter(desc, job, stack)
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
