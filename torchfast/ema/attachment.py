"""Turns the steps of the optimizers that an EMA is attached to into its updates."""

from collections.abc import Callable, Sequence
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
from torchfast.ema.rounds import Rounds
from torchfast.ema.witnesses import Witnesses
from torchfast.ops.fusion import AnyOptimPlan, EmaUpdate, FusingOptimizer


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


def can_follow(optimizer: Any) -> bool:
    return isinstance(getattr(optimizer, "optimizer", None), Optimizer) or isinstance(
        optimizer, Optimizer
    )


class Attachment:
    """Updates an EMA once after its optimizers have all stepped.

    Args:
        engine: That of the EMA.
        own_update: Returns the EMA's `update` if that is overridden, and so must be called.
        optimizers: The optimizers, with or without wrappers.
    """

    def __init__(
        self,
        engine: Engine,
        own_update: Callable[[], Callable[[], None] | None],
        optimizers: Sequence[Any],
    ) -> None:
        self.engine, self._own_update = engine, own_update
        optimizers = list(dict.fromkeys(map(stepping_optimizer, optimizers)))
        self._rounds = Rounds(optimizers)
        self._due: list[Tensor | None] = []  # for an overridden `update`: whether it was skipped
        self._is_stepping = False  # from `begin_step` until that step has ended
        self._has_ended_round = False  # from `join_step` until `finish_step`
        self._has_seen_step = False  # from any optimizer's step until `end_trainer_step`
        self._has_trainer = False  # a trainer's step may go on after the update
        with ExitStack() as stack:
            for index, optimizer in enumerate(optimizers):
                follower = _Follower(self, index, optimizer)
                if isinstance(optimizer, FusingOptimizer):
                    optimizer._attached_emas.append(follower)
                    stack.callback(optimizer._attached_emas.remove, follower)
                else:
                    stack.callback(StepHooks(optimizer, follower).remove)
            self.witnesses = Witnesses(engine.last_model, engine.rules, optimizers)
            stack.callback(self.witnesses.remove)
            self.remove = stack.pop_all().close

    def before_read(self) -> None:
        self.witnesses.before_read(self._is_stepping or self._rounds.is_open or self._has_trainer)

    def begin_step(self) -> None:
        self.finish_step()
        self.engine.refuse_while_applied()
        self._is_stepping = True

    def join_step(self, index: int, plan: AnyOptimPlan | None, skipped: Tensor | None) -> EmaUpdate:
        self._has_seen_step = True
        if not self._rounds.add_step(index, skipped):
            return EmaUpdate()
        skipped, self._has_ended_round = self._rounds.end(), True
        if self._own_update():
            return EmaUpdate(after=[partial(setattr, self, "_due", [skipped])])
        return self.engine.join(plan, skipped)

    def finish_step(self) -> None:
        if self.engine.deferred:
            self.engine.submit_deferred()
        if self._due:
            self._update(self._due.pop(), from_optimizer=True)
        elif self._has_ended_round:
            self.witnesses.after_update()
        self._is_stepping = self._has_ended_round = False

    def after_step(self, index: int, skipped: Tensor | None) -> None:
        self._has_seen_step, self._is_stepping = True, False
        if self._rounds.add_step(index, skipped):
            self._update(self._rounds.end(), from_optimizer=True)

    def end_trainer_step(self, has_stepped: bool) -> None:
        """Updates if some optimizers have stepped, or if the trainer has done so without them."""
        has_seen_step, self._has_seen_step, self._has_trainer = self._has_seen_step, False, True
        if self._rounds.is_open:
            self._update(self._rounds.end(), from_optimizer=False)
        elif has_stepped and not has_seen_step:
            self._update(None, from_optimizer=False)

    def _update(self, skipped: Tensor | None, from_optimizer: bool) -> None:
        self.witnesses.after_update()
        if (update := self._own_update()) is None:
            self.engine.submit(UpdateRequest(None, skipped, from_optimizer))
        elif skipped is None or not skipped:
            update()


class _Follower:
    """Follows one optimizer. It is an `AttachedEma` for torchfast's, and else a `StepListener`."""

    def __init__(self, attachment: Attachment, index: int, optimizer: Optimizer) -> None:
        self._attachment, self._index, self._engine = attachment, index, attachment.engine
        self.lock = self._engine.lock
        self._first_parameter: Tensor | None = None
        self._is_real_step = True
        self._refuse_deepspeed_parameters(optimizer)

    def begin_step(self, optimizer: Optimizer) -> None:
        if _deepspeed.is_in_use():
            self._refuse_deepspeed_parameters(optimizer)
        self._attachment.begin_step()
        self._is_real_step = not is_checkpoint_init_step(optimizer)

    def join_step(self, plan: AnyOptimPlan | None, skipped: Tensor | None) -> EmaUpdate:
        if not self._is_real_step:
            return EmaUpdate()
        return self._attachment.join_step(self._index, plan, skipped)

    def finish_step(self) -> None:
        self._attachment.finish_step()

    def before_weights_change(self) -> None:
        self._engine.before_weights_change()

    def after_step(self, skipped: Tensor | None) -> None:
        if self._is_real_step:
            call_uncompiled(self._attachment.after_step, self._index, skipped)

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
