"""What the loop asks of a strategy, answered for one process."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfast import ModelEMA, _clock, _ranks, _sharding
from torchfast.loop import select_device
from torchfast.train.batches import Batch
from torchfast.train.desc import TrainerDesc
from torchfast.train.job import Job

Criterion = Callable[[Any, dict[str, Any]], Tensor | None]


class Share(NamedTuple):
    """This rank's part of a step."""

    batch: Batch
    size: int  # 0 if the batch is a stand-in, which only keeps this rank in step with the others
    total: int


class Stopwatch:
    """Adds the time since the last lap to a phase. Unless enabled, it does nothing."""

    def __init__(self, enabled: bool) -> None:
        self.seconds: dict[str, float] = {}
        self._last = _clock.now() if enabled else None

    def lap(self, phase: str) -> None:
        if self._last is not None:
            before, self._last = self._last, _clock.now()
            self.seconds[phase] = self.seconds.get(phase, 0) + self._last - before


class Strategy:
    reads_apart = True  # whether the ranks see different samples

    def __init__(self, desc: TrainerDesc, job: Job) -> None:
        self.desc, self.job, self.device = desc, job, self.device_of(desc)
        self.wire = self.device  # where batches, outputs and the loss are
        self.module = job.model  # the part of the model that this rank holds
        self.lock: Any = None

    @staticmethod
    def device_of(desc: TrainerDesc) -> torch.device:
        return select_device(desc.device)

    def place(self, example: Batch, costs: dict[str, int]) -> None:
        """Puts the model where it runs. `costs` are the MACs of each of its modules."""
        self._example = example
        self._runner = self.module.to(self.device)

    def shares(self, batches: Iterator[Batch], are_own: bool) -> Iterator[Share]:
        return (Share(batch, batch.size, batch.size) for batch in batches)

    def prepare(self, batch: Batch, criterion: Criterion) -> Batch:
        """Does what must precede the hooks."""
        return batch if self.device.type == "cpu" else batch.to(self.device)

    def run(self, share: Share, criterion: Criterion, watch: Stopwatch) -> dict[str, Any]:
        """The forward pass, and in training the backward pass. Returns the values that it adds."""
        output = share.batch.example.run(self._runner)
        loss = criterion(output, share.batch.values)
        watch.lap("forward")
        if loss is not None and self.module.training:
            self._backward(loss, share)
            watch.lap("backward")
        return {"output": output, "loss": loss}

    def _backward(self, loss: Tensor, share: Share) -> None:
        loss.backward()

    def average(self, ema: ModelEMA) -> None:
        ema.update()

    def stored(self, name: str, tensor: Tensor) -> tuple[Tensor, bool]:
        """A tensor or its optimizer state as it is saved, and whether this rank writes it."""
        return tensor, _ranks.rank() == 0

    def whole(self, module: nn.Module) -> dict[str, Any]:
        """The state_dict of the whole model, given this rank's part or its average."""
        return {
            name: _sharding.whole(self.stored(name, x)[0]).cpu() if isinstance(x, Tensor) else x
            for name, x in module.state_dict().items()
        }
