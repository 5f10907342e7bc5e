"""The loop over epochs, batches and steps, which all trainers share."""

from dataclasses import asdict, dataclass, field
from itertools import islice, zip_longest
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _random, _ranks
from torchfast.common._internals import tree_map, tree_map_only
from torchfast.loop import EarlyStopping
from torchfast.train.assembly import Parts
from torchfast.train.batches import Feed, seed_of
from torchfast.train.hooks.base import Step
from torchfast.train.job import Result
from torchfast.train.meter import Meter
from torchfast.train.strategies.base import Backward, Share, Stopwatch


@dataclass
class Position:
    epoch: int = 0
    batch: int = 0  # within the epoch
    number: int = 0  # the batch count over all epochs
    # This rank's sums in this epoch. They become device tensors, so that no step synchronizes.
    loss_sum: Any = 0.0
    samples: Any = 0
    losses: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    ema_validation_losses: list[float] = field(default_factory=list)


class Loop:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._desc, self._strategy = parts, parts.desc, parts.strategy
        self._at, self._outputs = Position(), list[Any]()
        self._stateful: dict[str, Any] = {}  # stateless options may change when resuming
        candidates: list[Any] = [
            *parts.hooks,
            parts.scheduler,
            parts.update and parts.update.scaler,
        ]
        for part in filter(lambda part: part and part.state_dict(), candidates):
            self._stateful[f"{len(self._stateful)} {type(part).__name__}"] = part
        if parts.checkpoints and (saved := parts.checkpoints.load()):
            if (found := list(saved["states"])) != (own := list(self._stateful)):
                raise ValueError(
                    f"the checkpoint has the states {found}, but this run {own}; resume with the "
                    "same hooks, scheduler and precision"
                )
            self._at = Position(**saved["position"])
            self._at.loss_sum, self._at.samples = float(self._at.loss_sum), int(self._at.samples)
            for name, part in self._stateful.items():
                part.load_state_dict(saved["states"][name])
        _ranks.total(0)  # a barrier: no hogwild worker may step while another still loads

    def run(self) -> Result:
        parts, at = self._parts, self._at
        with parts.stack, Meter(parts) as meter:
            while at.epoch < self._desc.epochs and not self._should_stop():
                meter.begin_epoch(at.epoch, at.batch)
                self._epoch(meter)
                if not _ranks.total(at.batch)[0]:
                    raise ValueError(f"the data has no batches in epoch {at.epoch + 1}")
                at.losses += _mean(at.loss_sum, at.samples)
                meter.end_epoch()
                if parts.validation:
                    at.validation_losses += self._validate(parts.validation)
                if parts.validation and parts.ema:
                    with self._strategy.averaged(parts.ema):
                        at.ema_validation_losses += self._validate(parts.validation)
                at.epoch, at.batch, at.loss_sum, at.samples = at.epoch + 1, 0, 0.0, 0
                self._save()
        _ranks.total(0)
        return Result(
            self._strategy.whole(self._strategy.module),
            self._strategy.whole(parts.ema.ema) if parts.ema else None,
            parts.counter.counts if parts.counter else {},
            self._gathered_outputs(),
            tuple(at.losses),
            tuple(at.validation_losses),
            *meter.rates(),
            tuple(at.ema_validation_losses),
        )

    def _should_stop(self) -> bool:
        stopper = EarlyStopping(self._desc.patience, mode="min", strict=True)
        return any(
            stopper(*entry) for entry in enumerate(self._at.validation_losses or self._at.losses)
        )

    def _epoch(self, meter: Meter) -> None:
        parts, at, desc = self._parts, self._at, self._desc
        parts.set_mode(not desc.infer)
        shares = islice(
            self._strategy.shares(parts.data.epoch(at.epoch), parts.data.is_own), at.batch, None
        )
        watch, period = Stopwatch(desc.debug), desc.checkpoint_period
        with torch.set_grad_enabled(not desc.infer):
            while group := list(islice(shares, desc.accumulate or 1)):
                self._step(group, watch)
                for share in group:
                    meter.add(share)
                if period and at.number // period > (at.number - len(group)) // period:
                    self._save()
                watch = Stopwatch(desc.debug)

    def _begin(self, group: list[Share]) -> tuple[list[Share], Any]:
        """Moves `group`, the batches of one optimizer step, to the device, and prepares their loss.

        Returns the moved batches, and whether any of their labels counts in the loss.
        """
        strategy = self._strategy
        group = [share._replace(batch=share.batch.to(strategy.batch_device)) for share in group]
        spans_ranks = strategy.splits_data and not strategy.lock
        return group, self._parts.criterion.begin(group, spans_ranks)

    def _step(self, group: list[Share], watch: Stopwatch) -> None:
        """Runs forward and backward on each batch in `group`, and then takes one optimizer step.

        The hooks are called along the way, and `watch` times the phases. Inference runs only
        forward.
        """
        parts, strategy, at, update = self._parts, self._strategy, self._at, self._parts.update
        (group, has_labels), samples = self._begin(group), sum(share.total for share in group)
        if parts.optimizer:
            parts.optimizer.zero_grad()
        for position, share in enumerate(group, 1):
            at.batch, at.number, is_last = at.batch + 1, at.number + 1, position == len(group)
            _random.seed(seed_of("step", self._desc.seed, _ranks.rank(), at.number))
            strategy.prepare(share.batch, parts.criterion)
            values = dict(share.batch.values)
            step = Step(at.number, values, share.size, samples, watch.seconds, strategy.lock)
            watch.lap("reading")
            for hook in parts.hooks:
                hook.before_batch(step)
            backward = Backward(update.scaler.scale, samples, is_last) if update else None
            values.update(strategy.run(share, parts.criterion, watch, backward))
            if is_last:
                self._update_weights(step, watch)
            else:
                for hook in parts.hooks:
                    hook.after_accumulation(step)
                watch = Stopwatch(self._desc.debug)

            if share.size and values["loss"] is not None:
                at.loss_sum += values["loss"].detach().float() * share.size
                at.samples += share.size * has_labels
            if self._desc.infer and not self._desc.dump:
                kept = values["output"] if share.size else None
                self._outputs.append(tree_map_only(Tensor, Tensor.cpu, kept))

    def _update_weights(self, step: Step, watch: Stopwatch) -> None:
        parts, update = self._parts, self._parts.update
        if update:
            update.unscale(for_hooks=bool(parts.hooks))
        for hook in parts.hooks:
            hook.before_step(step)
        if update:
            is_taken = update.step()
            if parts.scheduler:
                parts.scheduler.step()
            watch.lap("step")
            if parts.ema and is_taken:
                update.average()
                watch.lap("EMA")
        for hook in parts.hooks:
            hook.after_step(step)

    @torch.no_grad()
    def _validate(self, feed: Feed) -> list[float]:
        strategy, criterion, total, weights = self._strategy, self._parts.criterion, 0.0, 0.0
        self._parts.set_mode(False)
        with strategy.evaluating():
            for share in strategy.shares(feed.epoch(0), feed.is_own):
                [share], _ = self._begin([share])
                strategy.prepare(share.batch, criterion)
                loss = strategy.run(share, criterion, Stopwatch(False), None)["loss"]
                if share.size and loss is not None:
                    promoted = torch.promote_types(loss.dtype, torch.float32)
                    weight: Any = share.size * criterion.labels_per_sample(promoted)
                    total, weights = total + loss.to(promoted) * weight, weights + weight
        if not (mean := _mean(total, weights)):
            raise ValueError("the validation data has no batches, or only ignored labels")
        return mean

    def _save(self) -> None:
        if self._parts.checkpoints:
            states = {name: part.state_dict() for name, part in self._stateful.items()}
            self._parts.checkpoints.save({"position": asdict(self._at), "states": states})

    def _gathered_outputs(self) -> list[Any]:
        by_batch = zip_longest(*_ranks.gather(self._outputs))
        pieces = [[piece for piece in batch if piece is not None] for batch in by_batch]
        if self._strategy.lock or self._parts.data.is_own:  # each rank had whole batches
            return [piece for batch in pieces for piece in batch]
        return [
            tree_map(lambda *x: torch.cat(x) if getattr(x[0], "ndim", 0) else x[0], *batch)
            for batch in pieces
        ]


def _mean(total: Any, weights: Any) -> list[float]:
    """Sums `total` and `weights` over all ranks, and returns `[total / weights]`.

    The list is empty if the weights sum to 0, as when no rank had a loss.
    """
    total, weights = _ranks.total(float(total), float(weights))
    return [total / weights] if weights else []
