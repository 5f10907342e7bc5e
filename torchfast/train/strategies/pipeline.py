"""A stage for each rank, run by torch.distributed.pipelining."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from torchfast import _random, _ranks
from torchfast._internals import tree_map_only
from torchfast.loop import select_device
from torchfast.train.batches import Batch
from torchfast.train.desc import TrainerDesc
from torchfast.train.strategies.base import Criterion, Share, Stopwatch, Strategy
from torchfast.train.strategies.stages import split

_MICROBATCHES, _REMEMBERED = 4, 8


class _Stage(nn.Module):
    """Takes and gives its tensors on the `wire`, the device on which they travel."""

    def __init__(self, layers: nn.Module, device: torch.device, wire: torch.device) -> None:
        super().__init__()
        self.layers, self.device, self.wire, self.watch = layers, device, wire, Stopwatch(False)

    def forward(self, *received: Tensor) -> Any:
        self.watch.lap("backward")  # and waiting
        inputs = tuple(x.to(self.device, copy=True) for x in received)  # a layer may write to them
        output = self.layers(inputs[0] if len(inputs) == 1 else inputs)
        self.watch.lap("forward")
        return tree_map_only(Tensor, lambda x: x.to(self.wire).contiguous(), output)


class Pipeline(Strategy):
    reads_apart = False

    def place(self, example: Batch, costs: dict[str, int]) -> None:
        model, optimizer = self.job.model, self.job.optimizer
        own = split(model, costs, _ranks.world_size())[_ranks.rank()]
        if _ranks.world_size() > 1:
            self.module = nn.Sequential(
                OrderedDict((name, model.get_submodule(name)) for name in own)
            )
            kept = set(self.module.parameters())
            for group in optimizer.param_groups if optimizer else ():
                group["params"] = [parameter for parameter in group["params"] if parameter in kept]
                group.pop("param_names", None)
            for parameter in optimizer.state.keys() - kept if optimizer else ():
                del optimizer.state[parameter]
            for layer in set(model.children()) - set(self.module.children()):
                layer.to("meta")
        super().place(example, costs)
        self._stage = _Stage(self.module, self.device, self.wire)
        self._is_last = _ranks.rank() == _ranks.world_size() - 1
        self._schedules: dict[Any, Any] = {}

    def prepare(self, batch: Batch, criterion: Criterion) -> Batch:
        """A stage's shapes are fixed, so each shape of batch gets a schedule of its own."""
        batch = batch.to(self.wire)
        if _ranks.world_size() == 1:
            return batch
        args = batch.example.args
        if len(args) != 1 or not isinstance(args[0], Tensor):
            raise TypeError("the input of a pipeline must be one tensor")
        key = self.module.training, args[0].shape, args[0].dtype
        if key not in self._schedules:
            if len(self._schedules) == _REMEMBERED:
                del self._schedules[next(iter(self._schedules))]
            self._schedules[key] = self._new_schedule(batch, criterion)
        self._schedule = self._schedules[key]
        return batch

    def _new_schedule(self, batch: Batch, criterion: Criterion) -> Any:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        ranks, most = (
            _ranks.world_size(),
            self.desc.microbatches or max(_MICROBATCHES, _ranks.world_size()),
        )
        if any(getattr(m, "running_var", None) is not None for m in self.job.model.modules()):
            most = max(min(most, batch.size // 2), 1)  # a BatchNorm needs two samples
        parts = max(n for n in range(1, most + 1) if batch.size % n == 0)
        kind = Schedule1F1B if self.desc.schedule == "1f1b" and parts >= ranks else ScheduleGPipe

        def loss(output: Any, rows: Tensor) -> Any:
            return criterion(output, self._batch.part(int(rows[0]), parts).values)

        stage = PipelineStage(self._stage, _ranks.rank(), ranks, self.wire)
        self._schedule = schedule = (
            kind(stage, parts, loss if self.module.training else None),
            parts,
        )
        # The first step runs the layers once more, to learn their shapes. It must leave no trace.
        random, buffers = _random.get_state(), [(b, b.clone()) for b in self.module.buffers()]
        self.run(Share(batch, batch.size, batch.size), criterion, Stopwatch(False))
        self.module.zero_grad()
        _random.set_state(random)
        for buffer, before in buffers:
            buffer.copy_(before)
        return schedule

    def run(self, share: Share, criterion: Criterion, watch: Stopwatch) -> dict[str, Any]:
        if _ranks.world_size() == 1:
            return super().run(share, criterion, watch)
        (schedule, parts), self._batch, self._stage.watch = self._schedule, share.batch, watch
        losses: list[Tensor] = []
        # torch cuts a target only if it is one tensor, so it gets the microbatches' numbers.
        extras = {"target": torch.arange(parts), "losses": losses} if self.module.training else {}
        output = schedule.step(*share.batch.example.args[: _ranks.rank() == 0], **extras)
        watch.lap("backward")
        if not self._is_last:  # the batch's values are the last rank's to report
            return dict.fromkeys({"output", "loss", *share.batch.values} - {"id"})
        loss = torch.stack(losses).mean() if losses else criterion(output, share.batch.values)
        return {"output": output, "loss": loss}

    def stored(self, name: str, tensor: Tensor) -> tuple[Tensor, bool]:
        return tensor, True

    def whole(self, module: nn.Module) -> dict[str, Any]:
        stages = _ranks.gather(super().whole(module))
        return {name: value for stage in stages for name, value in stage.items()}


class HostPipeline(Pipeline):
    """What passes between the stages goes through the CPU."""

    def place(self, example: Batch, costs: dict[str, int]) -> None:
        self.wire = torch.device("cpu")
        super().place(example, costs)

    @staticmethod
    def device_of(desc: TrainerDesc) -> torch.device:
        rank = _ranks.rank()
        if desc.devices:
            return select_device(desc.devices[rank])
        gpus = torch.cuda.device_count()
        return select_device((rank - 1) % gpus if rank and gpus else "cpu")
