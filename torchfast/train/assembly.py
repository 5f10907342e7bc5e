"""Builds one worker's parts from a description and a job."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import nn

from torchfast import ModelEMA, count_flops
from torchfast.common import _ranks, _text
from torchfast.train import checkpoints
from torchfast.train.batches import Batch, Feed
from torchfast.train.criterion import Criterion
from torchfast.train.desc import TrainerDesc
from torchfast.train.hooks.base import Hook
from torchfast.train.hooks.dump import DumpHook
from torchfast.train.hooks.tables import CopyHook, CounterHook, ScaleHook
from torchfast.train.hooks.watch import FetchHook, NanHook
from torchfast.train.job import Job
from torchfast.train.strategies import STRATEGIES
from torchfast.train.strategies.hogwild import Hogwild, Shared, tensors_to_share
from torchfast.train.update import WeightUpdate

log = logging.getLogger("torchfast.train")


def make_ema(desc: TrainerDesc, module: nn.Module) -> ModelEMA | None:
    return ModelEMA(module, **desc.ema.to_dict()) if desc.ema else None


def make_counter(desc: TrainerDesc, job: Job, stack: ExitStack) -> CounterHook | None:
    if not desc.counters:
        return None
    counter = stack.enter_context(CounterHook(job.model, **desc.counters.to_dict()))
    if job.counters is not None:
        counter.load_state_dict(job.counters)
    return counter


class Parts:
    """Builds and holds what one worker of `fit` trains with: model, data, optimizer, EMA and hooks.

    `desc` says how to run. `job` has this worker's copies of the model and optimizer, which are
    changed in place, and `shared` the shared memory for Hogwild. Closing `stack` removes the hooks.
    """

    def __init__(
        self, desc: TrainerDesc, job: Job, shared: Shared | None, stack: ExitStack
    ) -> None:
        self.desc, self.stack, self._job = desc, stack, job
        self.strategy = strategy = STRATEGIES[desc.trainer](desc, job)
        if strategy.device.type == "cuda":
            torch.cuda.set_device(strategy.device)
        reader = (_ranks.rank(), _ranks.world_size()) if strategy.splits_data else (0, 1)
        self.data = Feed(job.data, *reader, desc.seed)
        self.validation = (
            None if job.validation is None else Feed(job.validation, *reader, desc.seed)
        )

        first = self.data.peek()
        example = next(filter(None, _ranks.gather(first) if self.data.is_own else [first]), None)
        if example is None:
            raise ValueError("the data has no batches")
        # The modules that stay in eval mode during training, such as a frozen BatchNorm.
        self._kept_in_eval_mode = [
            m for m in job.model.modules() if job.model.training and not m.training
        ]
        self.set_mode(not desc.infer)
        costs = self._count(example)
        self.flops_per_sample = 2 * costs[""] / example.size if costs else None
        strategy.place(example, costs)

        self.optimizer = job.optimizer
        if job.optimizer and strategy.device.type != "cpu":  # this moves its state there
            job.optimizer.load_state_dict(job.optimizer.state_dict())
        if isinstance(job.loss, nn.Module):
            job.loss.to(strategy.batch_device)
        self.scheduler = job.scheduler(job.optimizer) if job.scheduler else None
        self.ema = make_ema(desc, strategy.module)  # before the hooks, which it would copy
        self.counter = make_counter(desc, job, stack)
        self.criterion = Criterion(desc, job.loss, self.counter)
        if shared and isinstance(strategy, Hogwild):
            counts = list(self.counter.counts.values()) if self.counter else []
            strategy.use_shared_memory(shared, tensors_to_share(job.model, self.ema, counts))
        self.update = WeightUpdate(strategy, self.ema) if job.optimizer else None
        self.hooks: list[Hook] = [self.counter] if self.counter and not desc.infer else []
        self.hooks += map(stack.enter_context, self._other_hooks())
        self.checkpoints = None
        if desc.checkpoint_dir:
            self.checkpoints = checkpoints.Checkpoints(desc.checkpoint_dir, strategy, self.ema)

    def set_mode(self, training: bool) -> None:
        self._job.model.train(training)
        self.strategy.module.train(training)
        for module in self._kept_in_eval_mode:
            module.training = False

    def _count(self, example: Batch) -> dict[str, int]:
        """Returns each module's MACs, or {} if counting fails, which must not stop the run."""
        model, training = self._job.model, not self.desc.infer
        with ExitStack() as stack:
            make_counter(self.desc, self._job, stack)  # it may widen the tables' rows
            device = next(model.parameters(), torch.empty(0)).device
            try:
                report = count_flops(model, *example.to(device).example, backward=training)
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
        if (desc.fetch or desc.debug) and (_ranks.rank() == 0 or not self.strategy.splits_data):
            yield FetchHook(model, desc.fetch, desc.print_period)
        if desc.dump:
            # A run may have been killed before its first checkpoint.
            resumes = desc.resume and (
                desc.dump.mode == "create" or checkpoints.existing(str(desc.checkpoint_dir))
            )
            yield DumpHook(
                model,
                seed=desc.seed,
                **desc.dump.to_dict() | ({"mode": "append"} if resumes else {}),
            )
