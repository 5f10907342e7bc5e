"""`fit`, the entry point of a training run."""

import atexit
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchfast.common import _random, _ranks
from torchfast.common._contents import sparse_tables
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

        result = fit(TrainerDesc(workers=2, precision="bf16"), model, optimizer, loss, batches)
        model.load_state_dict(result.state_dict)

    Args:
        desc: How to run.
        model: A plain model, without DDP or `torch.compile`. It is not changed.
        optimizer: An optimizer of the model's parameters. It is copied too, with its hooks.
        loss: `loss(output, target)` gives a mean, or one value for each sample.
        data: Global batches of `(input, target)`, or a function `(rank, ranks)` that returns one
            rank's batches.
        validation: Data in the same form, which is evaluated after each epoch.
        scheduler: A function `scheduler(optimizer)` that makes an LR scheduler, which is stepped
            after each optimizer step.
        hooks: Each is a function `hook(model)` that makes a `Hook`.
        counters: The `counters` of an earlier `Result`, to start from.

    Returns:
        The weights and their average on the CPU, the losses by epoch, and the speed.
    """
    if not isinstance(desc, TrainerDesc):
        raise TypeError(f"desc must be a TrainerDesc, not a {type(desc).__name__}")
    job = Job(
        model, None if desc.infer else optimizer, loss, data, validation, scheduler, hooks, counters
    )
    job.check(desc)
    if desc.checkpoint_dir == "":
        raise ValueError('checkpoint_dir is empty; write "." for this folder, or leave it out')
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
            threads = desc.threads or max(torch.get_num_threads() // wanted, 1)
            work = partial(_run, desc, job.portable(), threads)
            return launch(work, _shared(desc, job), wanted, _backend(desc, job, wanted))

        stack.callback(_random.set_state, _random.get_state())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if joins and not _ranks.is_distributed():
            _ranks.join_torchrun(_backend(desc, job, _ranks.local_world_size()))
            atexit.register(_ranks.leave)  # the script may go on to use the group
        if wanted not in (None, _ranks.world_size()):
            raise ValueError(
                f"the description asks for {wanted} workers, but {_ranks.world_size()} are running"
            )
        if desc.trainer in ("hogwild", "host_tables") and _ranks.world_size() > 1:
            raise ValueError(
                f"{desc.trainer} cannot join the workers of torchrun ({_ranks.world_size()} are "
                "running); start the script with python, without torchrun"
            )
        return _run(desc, job.copied(), desc.threads, None)


def _show_log(stack: ExitStack) -> None:
    """Prints the "torchfast.train" log to stderr until `stack` closes, unless it has a handler.

    The values that a run logs then appear even if the script has not set up logging.
    """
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


def _backend(desc: TrainerDesc, job: Job, local_workers: int) -> str:
    if desc.trainer == "host_pipeline":  # its tensors travel through the host
        return "gloo"
    devices = [STRATEGIES[desc.trainer].device_of(desc, rank) for rank in range(local_workers)]
    is_sparse = desc.trainer == "data_parallel" and bool(sparse_tables(job.model))
    return _ranks.backend_for(devices, reduces_sparse_gradients=is_sparse)
