"""The base class of the strategies, which implements training in a single process."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfast import ModelEMA
from torchfast.common import _clock, _ranks, _sharding
from torchfast.loop.devices import device_of_rank
from torchfast.train.batches import Batch
from torchfast.train.desc import TrainerDesc
from torchfast.train.job import Job

Criterion = Callable[[Any, dict[str, Any]], Tensor | None]
_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Share(NamedTuple):
    """This rank's part of a batch."""

    batch: Batch
    size: int  # 0 for a dummy batch, which a rank without data runs to take part in collectives
    total: int  # the samples of the batch on all ranks


class Backward(NamedTuple):
    """What one batch's backward pass needs to know when gradients accumulate over several batches.

    That is how to scale the loss, the samples in the whole optimizer step, and whether it is last.
    """

    scale: Callable[[Tensor], Tensor]  # the GradScaler's
    samples: int  # in all batches of the step, on all ranks
    is_last: bool  # true for the step's last batch, which all-reduces the gradients


class Stopwatch:
    """Times the phases of a training step, such as "forward", in the dict `seconds`.

    `lap(phase)` adds the time since the previous lap to that phase. Unless `enabled`, it does
    nothing.
    """

    def __init__(self, enabled: bool) -> None:
        self.seconds: dict[str, float] = {}
        self._last = _clock.now() if enabled else None

    def lap(self, phase: str) -> None:
        if self._last is not None:
            before, self._last = self._last, _clock.now()
            self.seconds[phase] = self.seconds.get(phase, 0) + self._last - before


class Strategy:
    splits_data = True  # whether the ranks see different samples
    splits_weights = False  # whether the ranks hold different weights
    hides_gradients = False  # whether the optimizer cannot tell that weights are split

    def __init__(self, desc: TrainerDesc, job: Job) -> None:
        self.desc, self.job = desc, job
        self.device = self.device_of(desc, _ranks.local_rank())
        self.batch_device = self.device  # where batches, outputs and the loss are
        self.module = job.model  # the part of the model that this rank holds
        self.lock: Any = None

    @staticmethod
    def device_of(desc: TrainerDesc, local_rank: int) -> torch.device:
        return device_of_rank(desc.device, local_rank)

    def place(self, example: Batch, costs: dict[str, int]) -> None:
        """Moves the model to its device, wraps or shards it as needed, and compiles it if asked.

        `example` is a batch of the data. `costs` has the multiply-accumulates of each module, by
        which a pipeline balances its stages.
        """
        self._example = example
        self._runner = self._distribute()
        if self.desc.compile:
            # torch.compile breaks its graph at DDP's wrapper and FSDP's hooks, so compile inside
            # them.
            for part in _sharding.fsdp_modules(self.module) or [self.module]:
                part.forward = torch.compile(part.forward)

    def _distribute(self) -> nn.Module:
        """Moves the module to its device, and returns it inside any wrapper such as DDP."""
        return self.module.to(self.device)

    def is_split(self, parameter: Tensor) -> bool:
        """True if only this rank holds the values of `parameter`."""
        return False

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        precision = self.desc.precision
        return (
            torch.autocast(device.type, _AUTOCAST_DTYPES[precision]) if precision else nullcontext()
        )

    def evaluating(self) -> AbstractContextManager[Any]:
        """Returns the context in which a validation runs."""
        return nullcontext()

    def shares(self, batches: Iterator[Batch], are_own: bool) -> Iterator[Share]:
        return (Share(batch, batch.size, batch.size) for batch in batches)

    def prepare(self, batch: Batch, criterion: Criterion) -> None:
        """Does any setup for a batch that the hooks must not see. It runs before `before_batch`."""

    def run(
        self, share: Share, criterion: Criterion, watch: Stopwatch, backward: Backward | None
    ) -> dict[str, Any]:
        """Runs the model and the loss on `share`, this rank's part of a batch.

        If `backward` is given, it also runs the backward pass, and `watch` times both passes.
        Returns a dict with "output" and "loss".
        """
        with self.autocast(self.device):
            output = share.batch.example.run(self._runner)
            loss = criterion(output, share.batch.values)
        watch.lap("forward")
        if loss is not None and backward:
            weight = share.size * self._replicas() / backward.samples
            backward.scale(loss if weight == 1 else loss * weight).backward()
            watch.lap("backward")
        return {"output": output, "loss": loss}

    def _replicas(self) -> int:
        """Returns the number of ranks over which the backward pass averages the gradients."""
        return 1

    def averaged(self, ema: ModelEMA) -> AbstractContextManager[Any]:
        """Loads the average into the model for a `with` block, which all workers must enter."""
        return ema.applied()

    def average(self, ema: ModelEMA) -> None:
        ema.update()

    def stored(self, name: str, tensor: Tensor) -> tuple[Tensor, bool]:
        """Returns a weight or optimizer state as it is saved, and whether this rank writes it."""
        return tensor, _ranks.rank() == 0

    def whole(self, module: nn.Module) -> dict[str, Any]:
        """Returns the whole model's state_dict on the CPU, gathered from all ranks if it is split.

        `module` is this rank's part of the model, or the EMA's copy of that part.
        """
        return {
            name: _sharding.whole(self.stored(name, x)[0]).cpu() if isinstance(x, Tensor) else x
            for name, x in module.state_dict().items()
        }
