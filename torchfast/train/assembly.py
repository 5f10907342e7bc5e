"""Builds one worker's parts from a description and a job."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from torchfast import ModelEMA, _ranks, _text, count_flops
from torchfast.train import checkpoints
from torchfast.train.batches import Batch, Feed
from torchfast.train.desc import TrainerDesc
from torchfast.train.hooks.base import Hook
from torchfast.train.hooks.dump import DumpHook
from torchfast.train.hooks.tables import CopyHook, CounterHook, ScaleHook
from torchfast.train.hooks.watch import FetchHook, NanHook
from torchfast.train.job import Job
from torchfast.train.strategies import STRATEGIES
from torchfast.train.strategies.hogwild import Hogwild, Shared, tensors_to_share

log = logging.getLogger("torchfast.train")


def make_ema(desc: TrainerDesc, module: nn.Module) -> ModelEMA | None:
    return ModelEMA(module, **desc.ema.to_dict()) if desc.ema else None


def make_counter(desc: TrainerDesc, model: nn.Module, stack: ExitStack) -> CounterHook | None:
    return (
        stack.enter_context(CounterHook(model, **desc.counters.to_dict()))
        if desc.counters
        else None
    )


class Parts:
    """`job` is this worker's own copy. `stack` closes the hooks."""

    def __init__(
        self, desc: TrainerDesc, job: Job, shared: Shared | None, stack: ExitStack
    ) -> None:
        self.desc, self.stack, self._job = desc, stack, job
        self.strategy = strategy = STRATEGIES[desc.trainer](desc, job)
        if strategy.device.type == "cuda":
            torch.cuda.set_device(strategy.device)
        reader = (_ranks.rank(), _ranks.world_size()) if strategy.reads_apart else (0, 1)
        self.data = Feed(job.data, *reader, desc.seed)
        self.validation = (
            None if job.validation is None else Feed(job.validation, *reader, desc.seed)
        )

        first = next(self.data.epoch(0), None)
        example = next(filter(None, _ranks.gather(first) if self.data.is_own else [first]), None)
        if example is None:
            raise ValueError("the data has no batches")
        costs = self._count(example)
        self.flops_per_sample = 2 * costs[""] / example.size if costs else None
        strategy.place(example, costs)

        self.optimizer = job.optimizer
        if (
            job.optimizer and strategy.device.type != "cpu"
        ):  # loading moves the state to the weights
            job.optimizer.load_state_dict(job.optimizer.state_dict())
        if isinstance(job.loss, nn.Module):
            job.loss.to(strategy.wire)
        self.scheduler = job.scheduler(job.optimizer) if job.scheduler else None
        self.ema = make_ema(desc, strategy.module)  # before the hooks, which it would copy
        self.counter = make_counter(desc, job.model, stack)
        if shared and isinstance(strategy, Hogwild):
            counts = list(self.counter.counts.values()) if self.counter else []
            strategy.adopt(shared, tensors_to_share(job.model, self.ema, counts))
        self.hooks: list[Hook] = [self.counter] if self.counter and not desc.infer else []
        self.hooks += map(stack.enter_context, self._other_hooks())
        self.checkpoints = None
        if desc.checkpoint_dir:
            self.checkpoints = checkpoints.Checkpoints(desc.checkpoint_dir, strategy, self.ema)

    def _count(self, example: Batch) -> dict[str, int]:
        """The MACs of each module, or nothing: a model that cannot be counted can still run."""
        model, training = self._job.model, not self.desc.infer
        with ExitStack() as stack:
            make_counter(self.desc, model, stack)  # it may widen the tables' rows
            device = next(model.parameters(), torch.empty(0)).device
            try:
                report = count_flops(
                    model.train(training), *example.to(device).example, backward=training
                )
            except Exception as error:
                log.warning("the model's FLOPs are unknown: %s", _text.brief(error))
                return {}
        return {name: cost.macs + cost.backward_macs for name, cost in report.by_module.items()}

    def _other_hooks(self) -> Iterator[Hook]:
        desc, model = self.desc, self._job.model
        if desc.check_nan:
            yield NanHook(model, desc.check_nan)
        if desc.scale_sparse_gradients:
            yield ScaleHook(model, desc.scale_sparse_gradients)
        if desc.copy:
            yield CopyHook(model, **desc.copy.to_dict())
        yield from (make(model) for make in self._job.hooks)
        if (desc.fetch or desc.debug) and (_ranks.rank() == 0 or not self.strategy.reads_apart):
            yield FetchHook(model, desc.fetch, desc.print_period)
        if desc.dump:
            resumes = desc.resume and checkpoints.existing(str(desc.checkpoint_dir))
            yield DumpHook(
                model,
                seed=desc.seed,
                **desc.dump.to_dict() | ({"mode": "append"} if resumes else {}),
            )

    def criterion(self, output: Any, values: dict[str, Any]) -> Tensor | None:
        """The mean loss of a batch."""
        function = self._job.loss
        weights: Any = values.get("weight")
        if function is None or (self.desc.infer and values["target"] is None):
            return None
        loss = function(output, values["target"])
        if not isinstance(loss, Tensor):
            raise TypeError(f"the loss returned a {type(loss).__name__}, not a tensor")
        is_raised = (
            self.desc.counters and self.desc.counters.rare_below and self.strategy.module.training
        )
        if weights is None and not is_raised:
            return loss.mean() if loss.ndim else loss
        if not loss.ndim:
            raise ValueError('weights need a loss for each sample, as with reduction="none"')
        each = loss.reshape(len(loss), -1).mean(1)
        weights = None if weights is None else torch.as_tensor(weights).reshape(len(each))
        return (self.counter.weighted(each, weights) if self.counter else each * weights).mean()
