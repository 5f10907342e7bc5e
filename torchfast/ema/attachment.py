"""Turns the steps of the optimizers that train a model into updates of its EMA."""

import gc
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchfast.common import _deepspeed
from torchfast.ema import internals
from torchfast.ema.engine import Engine, PendingUpdate
from torchfast.ema.libraries.hooks import StepHooks
from torchfast.ema.rounds import Member, Rounds, parameters_of
from torchfast.ema.slots import slots_of
from torchfast.ops.attached import FusingOptimizer, discovery
from torchfast.ops.ema.update import EmaUpdate


def stepping_optimizer(optimizer: Any) -> Optimizer:
    """Returns the optimizer that really steps, inside any wrapper of accelerate or Lightning."""
    if _deepspeed.wraps_an_optimizer(optimizer):
        raise TypeError(_deepspeed.ATTACH_ADVICE)
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        if internals.step_post_hooks(optimizer) is not None:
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
    """Hooks into the optimizers of one EMA, and schedules its updates after their steps.

    Args:
        ema: The ModelEMA.
        stock_update: `ModelEMA.update`. If the EMA has another `update`, that is called.
        optimizers: The optimizers, with or without wrappers.
        discovers: Also follows any other optimizer that is seen to step the model.
    """

    def __init__(
        self,
        ema: Any,
        stock_update: Callable[..., None],
        optimizers: Sequence[Any],
        discovers: bool,
    ) -> None:
        self.ema, self.stock_update = ema, stock_update
        self.engine: Engine = ema._engine
        self.stepping: Member | None = None  # from the start of a step until its end
        self.has_seen_step = False  # from any optimizer's step until `end_trainer_step`
        self.must_search = discovers
        # How many parameters each optimizer had when it was seen, or -1 if it is followed.
        self._seen: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        with ExitStack() as self._undo:
            optimizers = list(dict.fromkeys(map(stepping_optimizer, optimizers)))
            self.rounds = Rounds([self._follow(each, is_attached=True) for each in optimizers])
            if discovers:
                self._undo.callback(discovery.listen(self._discover))
            self._undo = self._undo.pop_all()

    def remove(self) -> None:
        self._undo.close()

    def _follow(self, optimizer: Optimizer, is_attached: bool) -> Member:
        follower = _Follower(self, member := Member(optimizer, is_attached))
        follower.refuse_deepspeed_parameters(optimizer)
        if isinstance(optimizer, FusingOptimizer):
            optimizer._attached_emas.append(follower)
            self._undo.callback(optimizer._attached_emas.remove, follower)
        else:
            self._undo.callback(StepHooks(optimizer, follower).remove)
        self._seen[optimizer] = -1
        return member

    def _discover(self, optimizer: Optimizer, *_: Any) -> None:
        """A global step hook that follows `optimizer` if it has a parameter of the model."""
        seen = self._seen.get(optimizer)
        size = -1 if seen == -1 else sum(len(group["params"]) for group in optimizer.param_groups)
        if size == seen or internals.is_traced():
            return
        self._seen[optimizer] = size
        held = (value for value in vars(optimizer).values() if isinstance(value, Optimizer))
        is_wrapper = any(self._seen.get(value) == -1 for value in held)
        if not (
            is_wrapper or self._averaged().keys().isdisjoint(map(id, parameters_of(optimizer)))
        ):
            self.rounds.add_member(self._follow(optimizer, is_attached=False))
            self.must_search = True

    def _averaged(self) -> dict[int, Tensor]:
        model, rules = self.engine.last_model, self.engine.rules
        slots = {} if model is None else rules.followed(slots_of(model))
        return {id(slot.tensor): slot.tensor for slot in slots.values()}

    def search(self) -> None:
        """Finds the model's optimizers that have not stepped yet, so that the update waits for
        them.

        No step hook has reported them, so this scans all Python objects, but only if some trainable
        parameter belongs to no known optimizer.
        """
        self.must_search = False
        left = {key for key, tensor in self._averaged().items() if tensor.requires_grad}
        for member in (*self.rounds.required, *self.rounds.steps):
            left -= member.parameter_ids
        for each in gc.get_objects() if left and not internals.is_traced() else ():
            is_optimizer = issubclass(type(each), Optimizer) and "param_groups" in vars(each)
            is_new = is_optimizer and self._seen.get(each) != -1
            if is_new and not left.isdisjoint(map(id, parameters_of(each))):
                self.rounds.add_member(member := self._follow(each, is_attached=False))
                member.is_late = True

    def end_round(self, member: Member, skipped: Tensor | None) -> tuple[bool, Tensor | None]:
        """Records a step of the optimizer `member`. Returns (is an EMA update due, skip flag).

        An EMA update is due once all required optimizers have stepped. `skipped` is nonzero if this
        step was skipped; the returned flag is None, or is nonzero if all of those steps were.
        """
        if not self.rounds.add_step(member, skipped):
            return False, None
        if self.must_search:
            self.search()
        return True, self.rounds.end()

    def set_pending(self, skipped: Tensor | None, from_optimizer: bool) -> None:
        update = self.ema.update
        override = None if getattr(update, "__func__", None) is self.stock_update else update
        self.engine.pending_update = PendingUpdate(skipped, from_optimizer, override)

    def end_trainer_step(self, has_stepped: bool) -> None:
        """Updates the EMA at the end of a trainer's step, if the optimizers' hooks have not.

        That is needed if only some of the optimizers stepped, or if the trainer reports a step
        (`has_stepped`) that no hook has seen.
        """
        has_seen_step, self.has_seen_step = self.has_seen_step, False
        if self.rounds.steps or (has_stepped and not has_seen_step):
            self.set_pending(self.rounds.end() if self.rounds.steps else None, from_optimizer=False)
            self.engine.make_pending_update()


class _Follower:
    """Receives the step notifications of one optimizer, and turns them into updates of an EMA.

    It implements `AttachedEma`. It keeps the EMA alive only if the optimizer was passed to
    `attach`, and not if the optimizer was discovered by a global step hook.
    """

    def __init__(self, attachment: Attachment, member: Member) -> None:
        self._weak, self._member, self.lock = (
            weakref.ref(attachment),
            member,
            attachment.engine.lock,
        )
        # Else set only during a step.
        self._attachment: Any = attachment if member.is_attached else None
        self._has_stepped = False

    def begin_step(self, optimizer: Optimizer) -> bool:
        if (attachment := self._weak()) is None:
            return False
        engine, member, outer = attachment.engine, self._member, attachment.stepping
        if engine.is_applied:
            engine.refuse_while_applied()
        if not self._has_stepped:
            self.refuse_deepspeed_parameters(optimizer)
        if not getattr(optimizer, "state", True) and internals.is_checkpoint_init_step():
            return False
        may_be_inner = outer is not None and outer is not member and not member.is_attached
        if outer and may_be_inner and internals.is_in_step_of(outer.optimizer()):  # as SAM's is
            return False
        if attachment.rounds.awaited and member not in attachment.rounds.awaited:
            attachment.rounds.stop_waiting()
        if engine.pending_update and not attachment.rounds.awaited:
            engine.make_pending_update()
        self._attachment, self._has_stepped, attachment.stepping = attachment, True, member
        return True

    def prepare_update(self, kernels: Any, skipped: Tensor | None) -> EmaUpdate | None:
        attachment = self._attachment
        engine, rounds = attachment.engine, attachment.rounds
        is_stock = getattr(attachment.ema.update, "__func__", None) is attachment.stock_update
        # The scan for non-finite values and the unmerging of adapters need the final new weights.
        if not is_stock or engine.skip_nonfinite or engine.forms.edited:
            return None
        if attachment.must_search and rounds.members == rounds.required:
            attachment.search()
        if rounds.only is not self._member:
            is_new = attachment.must_search or self._member not in rounds.required
            if is_new or any(member.is_late for member in rounds.members):
                return None
            is_due, skipped = attachment.end_round(self._member, skipped)
            if not is_due:
                attachment.has_seen_step = True
                return EmaUpdate()
        attachment.has_seen_step = True
        return engine.prepare(None, skipped, True, kernels)

    def before_pass(self, update: EmaUpdate) -> None:
        self._attachment.engine.before_pass(update)

    def after_pass(self, update: EmaUpdate) -> None:
        self._attachment.engine.after_pass(update)

    def before_weights_change(self) -> None:
        self._attachment.engine.before_weights_change()

    def add_step(self, skipped: Tensor | None) -> None:
        attachment = self._attachment
        attachment.has_seen_step = True
        is_due, skipped = attachment.end_round(self._member, skipped)
        if is_due:
            attachment.set_pending(skipped, from_optimizer=True)

    def finish_step(self) -> None:
        attachment = self._attachment
        attachment.stepping, self._attachment = (
            None,
            attachment if self._member.is_attached else None,
        )
        if attachment.engine.pending_update and not attachment.rounds.awaited:
            attachment.engine.make_pending_update()

    def refuse_deepspeed_parameters(self, optimizer: Optimizer) -> None:
        """Raises if DeepSpeed has replaced the optimizer's parameters, even after `attach`."""
        model = self._attachment and self._attachment.engine.last_model
        if _deepspeed.is_in_use() and model is not None:
            own = set(parameters_of(optimizer))
            if own and own.isdisjoint(model.parameters()):
                raise TypeError(
                    f"the optimizer has no parameter of the model. {_deepspeed.ATTACH_ADVICE}"
                )
