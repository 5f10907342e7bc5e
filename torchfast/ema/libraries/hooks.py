"""Notifies an attached EMA of the steps of an optimizer that is not from torchfast."""

import functools
from contextlib import ExitStack
from types import MethodType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchfast.common._internals import call_uncompiled
from torchfast.ema.internals import is_inside_own_step
from torchfast.ops.attached import clear_scaler_attributes


class StepHooks:
    """Notifies an EMA before and after each step of an optimizer that is not from torchfast.

    It uses the optimizer's step hooks, or wraps `step` if the optimizer does not run hooks.
    """

    def __init__(self, optimizer: Optimizer, ema: Any) -> None:
        self._ema, self._is_stepping = ema, False
        self._stack = ExitStack()
        if getattr(type(optimizer).step, "hooked", False):
            self._stack.enter_context(optimizer.register_step_pre_hook(self._begin))
            self._stack.enter_context(optimizer.register_step_post_hook(self._end))
        else:  # the optimizer skips Optimizer.__init__, as timm's Lookahead does
            self._wrap_step(optimizer)

    def _wrap_step(self, optimizer: Any) -> None:
        original, active = optimizer.step, [self]

        @functools.wraps(original)
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            for hooks in active:
                hooks._begin(optimizer)
                if hooks._is_stepping:  # torch's global hooks do not run either
                    hooks._ema.before_weights_change()
            result = original(*args, **kwargs)
            for hooks in active:
                hooks._end(optimizer)
            return result

        optimizer.step = MethodType(step, optimizer)
        # An LR scheduler may wrap `step` again, so `remove` only disables this wrapper.
        self._stack.callback(active.clear)

    def _begin(self, optimizer: Optimizer, *_: Any) -> None:
        try:
            self._is_stepping = call_uncompiled(self._ema.begin_step, optimizer)
        except Exception:
            clear_scaler_attributes(optimizer)
            raise

    def _end(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_stepping and not is_inside_own_step(optimizer):
            self._is_stepping = False
            # A GradScaler calls a fused optimizer even for a skipped step, and sets `found_inf`.
            call_uncompiled(self._finish, getattr(optimizer, "found_inf", None))

    def _finish(self, found_inf: Any) -> None:
        if isinstance(found_inf, Tensor) or not found_inf:
            self._ema.add_step(found_inf if isinstance(found_inf, Tensor) else None)
        self._ema.finish_step()

    def remove(self) -> None:
        self._stack.close()
