"""A ModelEMA whose life a framework directs: what the callbacks have in common."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchfast import ModelEMA
from torchfast.common import _deepspeed, _files, _sharding
from torchfast.common._modules import unwrap
from torchfast.ema import transfer

KIND, FORMAT = "EMA checkpoint", 1


class ManagedEMA:
    """Creates the EMA once the framework has placed the model, and follows the real steps."""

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

    def start(self, model: nn.Module, optimizer: Any, outer_model: object) -> None:
        """Follows the steps of `optimizer`, or those of `outer_model` if that is DeepSpeed's."""
        self.stop()
        goes_on = self.is_for(model) and not self._warn_if_replaced("the EMA begins anew")
        ema = self.ema if self.ema is not None and goes_on else self.create(model)
        ema._engine.last_model = self._model  # an unpickled EMA has none
        if _deepspeed.is_engine(outer_model):
            self._deepspeed = outer_model
            self._deepspeed_steps = _deepspeed.steps_taken(outer_model)
        else:
            ema.attach(optimizer)
        self.is_following, self._left_at = True, None

    def after_batch(self) -> None:
        if self.ema is not None and self._deepspeed is not None:
            before, self._deepspeed_steps = (
                self._deepspeed_steps,
                _deepspeed.steps_taken(self._deepspeed),
            )
            if self._deepspeed_steps > before:
                self.ema.update()

    def stop(self) -> None:
        self.restore_live_weights()
        self._deepspeed = None
        if self.ema is not None:
            self.ema.detach()
        if self.is_following and self._model is not None:
            self._left_at = _samples(self._model)
        self.is_following = False

    def _warn_if_replaced(self, consequence: str) -> bool:
        """Whether the model was given other weights after training, as by `load_state_dict`."""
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

    def apply_average(self, model: nn.Module) -> None:
        """Does nothing for another model, such as one that was loaded from a checkpoint."""
        if self.ema is not None and self.is_for(model) and self._applied is None:
            if self._warn_if_replaced("they are used as they are, and not its average"):
                return
            self.ema._engine.last_model = self._model
            with ExitStack() as stack:
                stack.enter_context(self.ema.applied())
                self._applied = stack.pop_all()

    def restore_live_weights(self) -> None:
        applied, self._applied = self._applied, None
        if applied is not None:
            applied.close()

    @contextmanager
    def holding(self, model: nn.Module, *, average: bool) -> Iterator[None]:
        """Puts the average or the live weights into the model, and then what it held before."""

        def switch(to_average: bool) -> None:
            self.apply_average(model) if to_average else self.restore_live_weights()

        held_average = self._applied is not None
        switch(average)
        try:
            yield
        finally:
            switch(held_average)

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs whose model holds the average. All ranks must call this."""
        assert self.ema is not None and self._model is not None
        with self.holding(self._model, average=False):
            engine, ema = self.ema._engine, self.ema.state_dict()
            live = transfer.live_weights(self._model, engine.rules, engine.forms.edited)
        for weights in ema["averages"]:
            weights.update({k: _gathered(v) for k, v in weights.items() if _sharding.is_sharded(v)})
        return {"kind": KIND, "format": FORMAT, "ema": ema, "live_weights": live}

    def load(self, model: nn.Module, state: Mapping[str, Any], *, live_weights: bool) -> ModelEMA:
        """Makes the EMA anew from `state`. With `live_weights`, the model gets those too."""
        _files.require_format(state["format"], FORMAT, f"the {KIND}")
        ema = self.create(model)
        ema.load_state_dict(state["ema"])
        if live_weights:
            transfer.load_live_weights(
                unwrap(model), state["live_weights"], ema._engine.forms.edited
            )
        return ema


def _samples(model: nn.Module) -> list[Tensor]:
    """A few elements of each parameter. Unlike version counters, they outlast a move or a cast."""
    _sharding.reshard(model)
    flat = (_sharding.local(parameter.detach()).flatten() for parameter in model.parameters())
    return [values[:: len(values) // 64 + 1].to("cpu", copy=True) for values in flat]


def _same_values(now: Tensor, before: Tensor) -> bool:
    return torch.equal(now.nan_to_num(), before.to(now.dtype).nan_to_num())


def _gathered(tensor: Tensor) -> Tensor:
    return _sharding.whole(tensor).cpu()
