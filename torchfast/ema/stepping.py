"""Runs the EMA after each step of an optimizer, or inside the step of one of torchfast's."""

import functools
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from types import MethodType
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from torchfast.common import _deepspeed
from torchfast.ema.internals import (
    is_checkpoint_init_step,
    is_inside_own_step,
    step_post_hooks,
)
from torchfast.ops.ema.blend import EmaStep
from torchfast.ops.optim.plan import OptimPlan


class OptimizerPass:
    """The last stage of an optimizer's step, which writes the weights. It runs exactly once.

    An attached EMA runs it with its averages if it can, and otherwise the optimizer runs it.
    """

    def __init__(self, plan: OptimPlan) -> None:
        self.plan, self._has_run = plan, False

    def run_with_averages(self, tables: Sequence[Any], step: EmaStep) -> None:
        self._has_run = True
        self.plan.finish(tables, step)

    def run_without_averages(self) -> None:
        if not self._has_run:
            self._has_run = True
            self.plan.finish()


class FusingOptimizer(Optimizer):
    """An optimizer that lets an attached EMA join its pass over the weights."""

    # None if the last step could not be skipped; else a tensor that is nonzero if it was.
    _last_step_skipped: Tensor | None = None

    def _offer_to_ema(self, optimizer_pass: OptimizerPass) -> None:
        """Lets the first attached EMA run the pass, with its averages.

        If the user has a step post-hook, which might edit the weights, the EMA updates after it.
        """
        owners = [getattr(hook, "__self__", None) for hook in step_post_hooks(self).values()]
        if owners and all(isinstance(owner, StepHooks) for owner in owners):
            owners[0].run_fused(self._last_step_skipped, optimizer_pass)  # type: ignore[union-attr]


def clear_scaler_attributes(optimizer: Optimizer) -> None:
    """Removes what a GradScaler leaves if a step raises. The next step would unscale twice."""
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)


class StepListener(Protocol):
    """What `StepHooks` calls on the EMA. `skipped` is None, or nonzero for a skipped step."""

    def before_step(self) -> None: ...

    def averages_any_of(self, parameters: Iterable[Tensor]) -> bool: ...

    def before_weights_change(self) -> None:
        """Called only for an optimizer that runs no step hooks, not even torch's global ones."""

    def after_step(self, skipped: Tensor | None, optimizer_pass: OptimizerPass | None) -> None: ...

    def defer(self, skipped: Tensor | None) -> None:
        """As `after_step`, but put off until `submit_deferred` or until the EMA is read."""

    def submit_deferred(self) -> None: ...


class StepHooks:
    """Notifies an EMA once per optimizer step, through step hooks or a wrapper of `step`."""

    def __init__(self, optimizer: Any, listener: StepListener) -> None:
        if _deepspeed.wraps_an_optimizer(optimizer):
            raise TypeError(_deepspeed.ATTACH_ADVICE)
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            if step_post_hooks(optimizer) is not None:
                break
            optimizer = optimizer.optimizer  # the wrappers of accelerate and Lightning
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
        self._listener, self._pending = listener, False
        self._first_parameter: Tensor | None = None
        self._refuse_deepspeed_parameters(optimizer)
        self._stack = ExitStack()
        if not getattr(type(optimizer).step, "hooked", False):
            self._wrap_step(optimizer)  # it skips Optimizer.__init__, as timm's Lookahead does
            return
        self._stack.enter_context(optimizer.register_step_pre_hook(self._begin))
        self._stack.enter_context(optimizer.register_step_post_hook(self._end))
        if isinstance(optimizer, FusingOptimizer):
            self._last_hook = optimizer.register_step_post_hook(self._after_all_hooks)
            self._stack.enter_context(self._last_hook)

    def _refuse_deepspeed_parameters(self, optimizer: Optimizer) -> None:
        """Raises if DeepSpeed has replaced the optimizer's parameters, which may follow
        `attach`."""
        if not _deepspeed.is_in_use():
            return
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        if (first := next(parameters, None)) is not None and first is not self._first_parameter:
            if not self._listener.averages_any_of([first, *parameters]):
                raise TypeError(
                    f"the optimizer has no parameter of the model. {_deepspeed.ATTACH_ADVICE}"
                )
            self._first_parameter = first

    def _wrap_step(self, optimizer: Any) -> None:
        original, active = optimizer.step, [self]

        @functools.wraps(original)
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            for hooks in active:
                hooks._begin(optimizer)
                hooks._listener.before_weights_change()
            result = original(*args, **kwargs)
            for hooks in active:
                hooks._end(optimizer)
            return result

        optimizer.step = MethodType(step, optimizer)
        # An LR scheduler may wrap `step` again, so this wrapper is only disabled.
        self._stack.callback(active.clear)

    def _begin(self, optimizer: Optimizer, *_: Any) -> None:
        try:
            self._refuse_deepspeed_parameters(optimizer)
            self._listener.before_step()
        except Exception:
            clear_scaler_attributes(optimizer)
            raise
        self._pending = not is_checkpoint_init_step(optimizer)
        if isinstance(optimizer, FusingOptimizer):
            step_post_hooks(optimizer).move_to_end(self._last_hook.id)

    def run_fused(self, skipped: Tensor | None, optimizer_pass: OptimizerPass) -> None:
        if self._pending:
            self._pending = False
            self._listener.after_step(skipped, optimizer_pass)

    def _end(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._pending or is_inside_own_step(optimizer):
            return
        self._pending = False
        # A GradScaler calls a fused optimizer even for a skipped step, and sets `found_inf`.
        found_inf = getattr(optimizer, "found_inf", None)
        if isinstance(optimizer, FusingOptimizer):
            self._listener.defer(optimizer._last_step_skipped)  # later hooks may edit the weights
        elif isinstance(found_inf, Tensor):
            self._listener.after_step(found_inf, None)
        elif not found_inf:
            self._listener.after_step(None, None)

    def _after_all_hooks(self, *_: Any) -> None:
        self._listener.submit_deferred()

    def remove(self) -> None:
        self._stack.close()
