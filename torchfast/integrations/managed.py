"""Manages the lifecycle of a ModelEMA for the Lightning and transformers callbacks."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchfast import ModelEMA
from torchfast.common import _deepspeed, _files, _sharding
from torchfast.common._wrappers import unwrap
from torchfast.integrations.directed import DirectedEMA

KIND, FORMAT = "EMA checkpoint", 1


class ManagedEMA:
    """Creates the EMA once the framework has placed the model, and updates it after each step."""

    # These defaults also serve a callback that an earlier version has pickled.
    _applied_for: Sequence[Any] = ()  # the optimizers redirected to the saved live weights
    _optimizers: Sequence[Any] = ()
    _buffers_after_evaluation: Mapping[str, Tensor] = {}
    _receives_buffers = False

    def __init__(self, options: dict[str, Any]) -> None:
        inspect.signature(ModelEMA).bind(None, **options)  # a misspelt option fails before training
        self._options = options
        self.ema: ModelEMA | None = None
        self._model: nn.Module | None = None
        self._applied: ExitStack | None = None
        self._deepspeed: Any = None
        self._deepspeed_steps = 0
        self.is_following = False
        self._left_at: list[Tensor] | None = None  # samples of the weights when training ended

    @property
    def _directed(self) -> DirectedEMA:
        assert self.ema is not None and self._model is not None
        return DirectedEMA(self.ema, self._model)

    def is_for(self, model: nn.Module) -> bool:
        return self.ema is not None and self._model is unwrap(model)

    def create(self, model: nn.Module) -> ModelEMA:
        self.discard()
        self._model = unwrap(model)
        self.ema = ModelEMA(self._model, **self._options)
        return self.ema

    def discard(self) -> None:
        self.stop()
        self.ema = self._model = self._left_at = None

    def start(self, model: nn.Module, optimizers: Sequence[Any], outer_model: object) -> None:
        """Creates the EMA of `model` if needed, and has it update after the steps of `optimizers`.

        `outer_model` is the trainer's wrapper around the model. If that is DeepSpeed's engine, the
        EMA follows the engine's steps instead.
        """
        self.stop()
        _sharding.refuse_fsdp1(model)
        if not self.is_for(model) or self._warn_if_replaced("the EMA begins anew"):
            self.create(model)
        if _deepspeed.is_engine(outer_model):
            self._deepspeed = outer_model
            self._deepspeed_steps = _deepspeed.steps_taken(outer_model)
        else:
            self._directed.follow(optimizers)
        is_replicated = isinstance(outer_model, nn.parallel.DistributedDataParallel)
        self._receives_buffers = is_replicated and torch.distributed.get_rank() > 0
        self._optimizers, self.is_following, self._left_at = list(optimizers), True, None

    def before_batch(self, optimizers: Sequence[Any]) -> None:
        """Brings the EMA up to date before a training batch.

        Buffers that were written just after an evaluation are copied into the EMA, and the EMA is
        reattached if `optimizers` have changed.
        """
        self._copy_late_buffer_writes()
        if self.is_following and self._deepspeed is None and not self.follows(optimizers):
            self._optimizers = list(optimizers)
            self._directed.follow(optimizers)

    def follows(self, optimizers: Sequence[Any]) -> bool:
        return list(map(id, optimizers)) == list(map(id, self._optimizers))

    def after_batch(self, has_stepped: bool = False) -> None:
        """Updates the EMA if the trainer `has_stepped`, or an optimizer has reported a step."""
        if self.ema is None or not self.is_following:
            return
        if self._deepspeed is None:
            return self._directed.end_trainer_step(has_stepped)
        before = self._deepspeed_steps
        self._deepspeed_steps = _deepspeed.steps_taken(self._deepspeed)
        if self._deepspeed_steps > before:
            self.ema.update()

    def stop(self) -> None:
        self.restore_live_weights()
        self._copy_late_buffer_writes()
        self._deepspeed, self._optimizers, self._receives_buffers = None, [], False
        if self.ema is not None:
            self.ema.detach()
        if self.is_following and self._model is not None:
            self._left_at = _samples(self._model)
        self.is_following = False

    def _copy_late_buffer_writes(self) -> None:
        """Copies into the averages the buffers that hooks wrote just after an evaluation ended."""
        if self._buffers_after_evaluation and self._model is not None:
            before, self._buffers_after_evaluation = self._buffers_after_evaluation, {}
            self._directed.copy_changed_to_averages(before)

    def _warn_if_replaced(self, consequence: str) -> bool:
        """Warns and returns True if the model's weights have changed since its training ended.

        `load_state_dict` may have changed them, for example. `consequence` ends the warning's text.
        """
        if self._left_at is None or self._model is None:
            return False
        now = _samples(self._model)
        if len(now) == len(self._left_at) and all(map(_same_values, now, self._left_at)):
            return False
        warnings.warn(
            f"the model's weights have changed since its training ended, so {consequence}",
            stacklevel=3,
        )
        return True

    def apply_average(self, model: nn.Module, optimizers: Sequence[Any] = ()) -> None:
        """Loads the average into `model`, unless that is not the model that was averaged."""
        if self.ema is not None and self.is_for(model) and self._applied is None:
            if self._warn_if_replaced("they are used as they are, and not its average"):
                return
            self._copy_late_buffer_writes()
            with ExitStack() as stack:
                stack.enter_context(self._directed.evaluating(optimizers, self._receives_buffers))
                self._applied, self._applied_for = stack.pop_all(), optimizers

    def restore_live_weights(self) -> None:
        applied, self._applied, self._applied_for = self._applied, None, ()
        if applied is not None and self._model is not None:
            applied.close()
            if self._left_at is not None:  # an optimizer's `eval()` may have moved them
                self._left_at = _samples(self._model)

    def end_evaluation(self) -> None:
        """Puts the training weights back into the model after an evaluation with the EMA's weights.

        Buffer writes until the next batch count as part of the evaluation, and so reach the EMA
        too.
        """
        held_average = self._applied is not None
        self.restore_live_weights()
        if held_average and self.is_following and self._model is not None:
            self._buffers_after_evaluation = self._directed.buffers_equal_to_average()

    @contextmanager
    def holding(
        self, model: nn.Module, optimizers: Sequence[Any] = (), *, average: bool
    ) -> Iterator[None]:
        """Loads the EMA's weights, or if not `average` the training weights, for a `with` block.

        Afterwards `model` has the weights that it had before.
        """
        held_average, held_for = self._applied is not None, self._applied_for
        awaits_results = bool(self._buffers_after_evaluation)
        self.apply_average(model, optimizers) if average else self.restore_live_weights()
        try:
            yield
        finally:
            if held_average:
                self.apply_average(model, held_for)
            else:
                self.end_evaluation() if awaits_results else self.restore_live_weights()

    def state(self, with_live_weights: bool = True) -> dict[str, Any]:
        """Returns the EMA's state and the live weights, for a checkpoint. Call it on all ranks."""
        assert self.ema is not None and self._model is not None
        with self.holding(self._model, average=False):
            ema = self.ema.state_dict()
            live = self._directed.live_weights() if with_live_weights else {}
        for weights in ema["averages"]:
            weights.update({k: _gathered(v) for k, v in weights.items() if _sharding.is_sharded(v)})
        return {"kind": KIND, "format": FORMAT, "ema": ema, "live_weights": live}

    def load(self, model: nn.Module, state: Mapping[str, Any], *, live_weights: bool) -> ModelEMA:
        """Recreates the EMA from `state`, and with `live_weights` restores the model's weights."""
        _files.require_format(state["format"], FORMAT, f"the {KIND}")
        ema = self.create(model)
        ema.load_state_dict(state["ema"])
        if live_weights:
            self._directed.load_live_weights(state["live_weights"])
        return ema


def _samples(model: nn.Module) -> list[Tensor]:
    """Returns CPU copies of up to 64 evenly spaced values of each parameter, to detect changes.

    Unlike version counters, the values survive a move to another device or a cast.
    """
    _sharding.reshard(model)
    flat = (_sharding.local(parameter.detach()).flatten() for parameter in model.parameters())
    return [values[:: len(values) // 64 + 1].to("cpu", copy=True) for values in flat]


def _same_values(now: Tensor, before: Tensor) -> bool:
    return torch.equal(now.nan_to_num(), before.to(now.dtype).nan_to_num())


def _gathered(tensor: Tensor) -> Tensor:
    return _sharding.whole(tensor).cpu()
