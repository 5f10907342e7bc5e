"""Gives the trainer of ultralytics torchfast's optimizer, its EMA and `fuse_for_training_`."""

import math
from functools import partial
from typing import Any

import torch

from torchfast import ModelEMA, fuse_for_training_, optim
from torchfast.common._wrappers import unwrap
from torchfast.ema import ExponentialRamp

__all__ = ["use_torchfast"]

_REPLACEMENTS: dict[type, Any] = {
    torch.optim.SGD: optim.SGD,
    torch.optim.Adam: optim.Adam,
    torch.optim.AdamW: optim.AdamW,
}
_MAX_GRAD_NORM = 10.0  # the limit to which ultralytics clips


def use_torchfast(model: Any, *, fuse: bool = True) -> Any:
    """Makes the model's later calls of `train` take less memory and time.

        model = use_torchfast(YOLO("yolo11n.yaml"))
        model.train(data="coco8.yaml")

    SGD, Adam and AdamW are replaced, and then clip and update the EMA in their step. Any other
    optimizer stays. Checkpoints keep their format, and open without torchfast.

    Args:
        model: A `YOLO` or another model of ultralytics.
        fuse: Whether to apply `fuse_for_training_`.

    Returns:
        The same model.
    """
    if not hasattr(model, "add_callback"):
        raise TypeError(f"model must be a model of ultralytics, not {type(model).__name__}")
    event = "on_pretrain_routine_end"  # the first that all ranks get
    others = (each for each in model.callbacks[event] if getattr(each, "func", None) is not _set_up)
    model.callbacks[event] = [*others, partial(_set_up, fuse=fuse)]
    return model


def _set_up(trainer: Any, fuse: bool) -> None:
    if fuse:
        side, channels = trainer.args.imgsz, trainer.data.get("channels", 3)
        images = torch.zeros(2, channels, side, side, device=trainer.device)
        trainer.model.train()
        fuse_for_training_(trainer.model, images)
    is_fused = False
    if kind := _REPLACEMENTS.get(type(stock := trainer.optimizer)):
        # A trainer with a step of its own keeps it: it clips, and calls the EMA's `update`.
        is_fused = (
            getattr(trainer.optimizer_step, "__qualname__", "") == "BaseTrainer.optimizer_step"
        )
        options = {"fused": True, "max_grad_norm": _MAX_GRAD_NORM} if is_fused else {}
        optimizer = kind([dict(group) for group in stock.param_groups], **options)
        optimizer.load_state_dict(stock.state_dict())  # of a resumed run
        trainer.optimizer = trainer.scheduler.optimizer = optimizer
    trainer.optimizer_step = _Step(trainer, is_fused)


class _Step:
    """Replaces an ultralytics trainer's `optimizer_step`, and swaps its EMA for torchfast's.

    With `is_fused` the optimizer is torchfast's, and clips and updates the EMA in its own step.
    Otherwise the original `optimizer_step` runs.
    """

    def __init__(self, trainer: Any, is_fused: bool) -> None:
        self._trainer, self._stock_step, self._is_fused = trainer, trainer.optimizer_step, is_fused
        self._ema: Any = None

    def __call__(self) -> None:
        trainer = self._trainer
        if trainer.ema is not self._ema:  # at first, and after each recovery from NaN
            self._take_over_ema()
        if not self._is_fused:
            return self._stock_step()
        trainer.scaler.step(trainer.optimizer)
        trainer.scaler.update()
        trainer.optimizer.zero_grad()
        if trainer.ema and not isinstance(trainer.ema, ModelEMA):
            trainer.ema.update(trainer.model)

    def _take_over_ema(self) -> None:
        """Replaces the ultralytics trainer's EMA by a torchfast `ModelEMA` that continues it.

        The averaged module, the update count and the decay schedule carry over. An EMA of a user's
        own class stays.
        """
        trainer, model = self._trainer, unwrap(self._trainer.model)
        if isinstance(self._ema, ModelEMA):
            self._ema.detach()
        stock = self._ema = trainer.ema
        is_stock = type(stock).__module__.startswith("ultralytics.") and stock.enabled
        if is_stock and stock.ema.state_dict().keys() == model.state_dict().keys():
            ema = ModelEMA(model, _schedule_of(stock.decay), updates=stock.updates)
            ema.ema = stock.ema
            trainer.ema = self._ema = ema.attach(trainer.optimizer) if self._is_fused else ema


def _schedule_of(decay: Any) -> Any:
    """Returns `ExponentialRamp()` if it equals the EMA's decay function `decay`, or else `decay`.

    The built-in schedule is preferred, since a GPU can evaluate it by itself.
    """
    ramp = ExponentialRamp()
    return ramp if all(math.isclose(decay(n), ramp(n)) for n in (1, 1000, 10**6)) else decay
