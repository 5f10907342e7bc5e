"""Turns the steps of the optimizers that an EMA is attached to into its updates."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchfast.common import _deepspeed
from torchfast.common._internals import call_uncompiled
from torchfast.ema.engine import Engine, UpdateRequest
from torchfast.ema.hooks import StepHooks
from torchfast.ema.internals import is_checkpoint_init_step, step_post_hooks
from torchfast.ops.fusion import EmaUpdate, FusingOptimizer
from torchfast.ops.optim.plan import OptimPlan


def stepping_optimizer(optimizer: Any) -> Optimizer:
    """The optimizer whose steps are the real ones, inside accelerate's or Lightning's wrapper."""
    if _deepspeed.wraps_an_optimizer(optimizer):
        raise TypeError(_deepspeed.ATTACH_ADVICE)
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        if step_post_hooks(optimizer) is not None:
            break
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    return optimizer


class Attachment:
    """Follows one optimizer. It is an `AttachedEma` for torchfast's, and else a `StepListener`.

    Args:
        engine: That of the EMA.
        own_update: Returns the EMA's `update` if that is overridden, and so must be called.
        optimizer: The optimizer.
    """

    def __init__(
        self, engine: Engine, own_update: Callable[[], Callable[[], None] | None], optimizer: Any
    ) -> None:
        self.lock, self._engine, self._own_update = engine.lock, engine, own_update
        self._first_parameter: Tensor | None = None
        self._is_real_step = True
        self._due: list[Tensor | None] = []  # for an overridden `update`: whether it was skipped
        self._removal = ExitStack()
        optimizer = stepping_optimizer(optimizer)
        self._refuse_deepspeed_parameters(optimizer)
        if isinstance(optimizer, FusingOptimizer):
            optimizer._attached_emas.append(self)
            self._removal.callback(optimizer._attached_emas.remove, self)
        else:
            self._removal.callback(StepHooks(optimizer, self).remove)

    def remove(self) -> None:
        self._removal.close()

    def begin_step(self, optimizer: Optimizer) -> None:
        self.finish_step()
        if _deepspeed.is_in_use():
            self._refuse_deepspeed_parameters(optimizer)
        self._engine.refuse_while_applied()
        self._is_real_step = not is_checkpoint_init_step(optimizer)

    def join_step(self, plan: OptimPlan | None, skipped: Tensor | None) -> EmaUpdate:
        if not self._is_real_step:
            return EmaUpdate()
        if self._own_update():
            return EmaUpdate(after=[partial(setattr, self, "_due", [skipped])])
        return self._engine.join(plan, skipped)

    def finish_step(self) -> None:
        if self._engine.deferred:
            call_uncompiled(self._engine.submit_deferred)
        if self._due:
            self.after_step(self._due.pop())

    def before_weights_change(self) -> None:
        self._engine.before_weights_change()

    def after_step(self, skipped: Tensor | None) -> None:
        if not self._is_real_step:
            return
        if (update := self._own_update()) is None:
            call_uncompiled(self._engine.submit, UpdateRequest(None, skipped, True))
        elif skipped is None or not skipped:
            update()

    def _refuse_deepspeed_parameters(self, optimizer: Optimizer) -> None:
        """Raises if DeepSpeed has replaced the optimizer's parameters, even after `attach`."""
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        first, model = next(parameters, None), self._engine.last_model
        if not _deepspeed.is_in_use() or first is None or first is self._first_parameter:
            return
        if model is not None and set(model.parameters()).isdisjoint([first, *parameters]):
            raise TypeError(
                f"the optimizer has no parameter of the model. {_deepspeed.ATTACH_ADVICE}"
            )
        self._first_parameter = first
