"""A stage for each rank, run by torch.distributed.pipelining."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common import _random, _ranks
from torchfast.common._internals import tree_map_only
from torchfast.loop.devices import device_of_rank
from torchfast.train.batches import Batch
from torchfast.train.desc import TrainerDesc
from torchfast.train.optimizers import replace_parameters
from torchfast.train.strategies.base import Backward, Criterion, Share, Stopwatch, Strategy
from torchfast.train.strategies.stages import split

_MICROBATCHES, _CACHED_SCHEDULES = 4, 8


class _Stage(nn.Module):
    """A pipeline stage whose inputs and outputs are on the device used for communication."""

    def __init__(self, layers: Any, strategy: Strategy) -> None:
        super().__init__()
        self.layers, self.strategy, self.watch = layers, strategy, Stopwatch(False)

    def forward(self, *received: Tensor) -> Any:
        self.watch.lap("backward")  # includes waiting for other stages
        device, sent_on = self.strategy.device, self.strategy.batch_device
        inputs = tuple(x.to(device, copy=True) for x in received)  # a layer may write to them
        with self.strategy.autocast(device):
            output = self.layers(inputs[0] if len(inputs) == 1 else inputs)
        self.watch.lap("forward")
        return tree_map_only(Tensor, lambda x: x.to(sent_on).contiguous(), output)


class Pipeline(Strategy):
    splits_data = False

    def place(self, example: Batch, costs: dict[str, int]) -> None:
        model = self.job.model
        own = split(model, costs, _ranks.world_size())[_ranks.rank()]
        if _ranks.world_size() > 1:
            self.splits_weights = self.hides_gradients = True
            self.batch_device = _ranks.transfer_device(self._preferred_transfer_device())
            self.module = nn.Sequential(
                OrderedDict((name, model.get_submodule(name)) for name in own)
            )
            replace_parameters(self.job.optimizer, {p: p for p in self.module.parameters()})
            for layer in set(model.children()) - set(self.module.children()):
                layer.to("meta")
        super().place(example, costs)
        self._stage = _Stage(self._runner, self)
        self._is_last = _ranks.rank() == _ranks.world_size() - 1
        self._schedules: dict[Any, Any] = {}

    def _preferred_transfer_device(self) -> torch.device:
        return self.device

    def is_split(self, parameter: Tensor) -> bool:
        return self.splits_weights

    def prepare(self, batch: Batch, criterion: Criterion) -> None:
        """Selects or builds the `torch.distributed.pipelining` schedule for this batch's shape.

        Each input shape needs its own schedule, since a pipeline stage's shapes are fixed.
        """
        if _ranks.world_size() == 1:
            return
        args = batch.example.args
        if len(args) != 1 or not isinstance(args[0], Tensor):
            raise TypeError("the input of a pipeline must be one tensor")
        key = self.module.training, args[0].shape, args[0].dtype
        if key not in self._schedules:
            if len(self._schedules) == _CACHED_SCHEDULES:
                del self._schedules[next(iter(self._schedules))]
            self._schedules[key] = self._new_schedule(batch, criterion)
        self._schedule = self._schedules[key]

    def _new_schedule(self, batch: Batch, criterion: Criterion) -> Any:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        ranks = _ranks.world_size()
        most = self.desc.microbatches or max(_MICROBATCHES, _ranks.world_size())
        if any(getattr(m, "running_var", None) is not None for m in self.job.model.modules()):
            most = max(min(most, batch.size // 2), 1)  # a BatchNorm needs two samples
        parts = max(n for n in range(1, most + 1) if batch.size % n == 0)
        kind = Schedule1F1B if self.desc.schedule == "1f1b" and parts >= ranks else ScheduleGPipe

        def weighted_loss(output: Any, number: Tensor) -> Any:
            with self.autocast(self.batch_device):
                loss: Any = criterion(output, self._batch.part(int(number[0]), parts).values)
            self._losses.append(loss.detach())
            return self._backward.scale(loss * (self._batch.size / parts / self._backward.samples))

        is_training = self.module.training
        stage = PipelineStage(self._stage, _ranks.rank(), ranks, self.batch_device)
        # torch's own scaling would also divide the gradients that earlier batches have left.
        schedule = kind(stage, parts, weighted_loss if is_training else None, scale_grads=False)
        self._schedule = schedule, parts

        # The first step runs the layers once more, to learn their shapes. It must leave no trace.
        random, buffers = _random.get_state(), [(b, b.clone()) for b in self.module.buffers()]
        gradients = [(parameter, parameter.grad) for parameter in self.module.parameters()]
        self.module.zero_grad()
        backward = Backward(lambda loss: loss, batch.size, is_last=True) if is_training else None
        self.run(Share(batch, batch.size, batch.size), criterion, Stopwatch(False), backward)
        _random.set_state(random)
        for buffer, before in buffers:
            buffer.copy_(before)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        return schedule, parts

    def run(
        self, share: Share, criterion: Criterion, watch: Stopwatch, backward: Backward | None
    ) -> dict[str, Any]:
        if _ranks.world_size() == 1:
            return super().run(share, criterion, watch, backward)
        (schedule, parts), self._batch, self._stage.watch = self._schedule, share.batch, watch
        self._losses: list[Tensor] = []
        self._backward: Any = backward
        # torch splits only a plain tensor target, so pass the microbatches' indices as the target.
        extras = {"target": torch.arange(parts)} if backward else {}
        output = schedule.step(*share.batch.example.args[: _ranks.rank() == 0], **extras)
        watch.lap("backward")
        if not self._is_last:  # only the last rank reports the batch's values
            return dict.fromkeys({"output", "loss", *share.batch.values} - {"id"})
        if backward:
            return {"output": output, "loss": torch.stack(self._losses).mean()}
        with self.autocast(self.batch_device):
            return {"output": output, "loss": criterion(output, share.batch.values)}

    def stored(self, name: str, tensor: Tensor) -> tuple[Tensor, bool]:
        return tensor, True

    def whole(self, module: nn.Module) -> dict[str, Any]:
        stages = _ranks.gather(super().whole(module))
        return {name: value for stage in stages for name, value in stage.items()}


class HostPipeline(Pipeline):
    """A pipeline whose stages communicate through the CPU."""

    def _preferred_transfer_device(self) -> torch.device:
        return torch.device("cpu")

    @staticmethod
    def device_of(desc: TrainerDesc, local_rank: int) -> torch.device:
        """Returns this stage's device. The first stage is on the CPU."""
        rank = _ranks.rank()
        if desc.devices:
            return device_of_rank(desc.devices[rank], local_rank)
        return device_of_rank(None if rank else "cpu", local_rank - (rank == local_rank))
