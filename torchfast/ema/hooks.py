"""Tells an attached EMA of the steps of an optimizer that is not one of torchfast's."""

import functools
from contextlib import ExitStack
from types import MethodType
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from torchfast.ema.internals import is_inside_own_step
from torchfast.ops.fusion import clear_scaler_attributes


class StepListener(Protocol):
    def begin_step(self, optimizer: Optimizer) -> None: ...

    def before_weights_change(self) -> None:
        """Called only for an optimizer that runs no step hooks, not even torch's global ones."""

    def after_step(self, skipped: Tensor | None) -> None:
        """`skipped` is None, or nonzero for a step that the optimizer has skipped by itself."""


class StepHooks:
    """Calls a listener once per optimizer step, through step hooks or a wrapper of `step`."""

    def __init__(self, optimizer: Optimizer, listener: StepListener) -> None:
        self._listener, self._pending = listener, False
        self._stack = ExitStack()
        if getattr(type(optimizer).step, "hooked", False):
            self._stack.enter_context(optimizer.register_step_pre_hook(self._begin))
            self._stack.enter_context(optimizer.register_step_post_hook(self._end))
        else:  # it skips Optimizer.__init__, as timm's Lookahead does
            self._wrap_step(optimizer)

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
            self._listener.begin_step(optimizer)
        except Exception:
            clear_scaler_attributes(optimizer)
            raise
        self._pending = True

    def _end(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._pending or is_inside_own_step(optimizer):
            return
        self._pending = False
        # A GradScaler calls a fused optimizer even for a skipped step, and sets `found_inf`.
        found_inf = getattr(optimizer, "found_inf", None)
        if isinstance(found_inf, Tensor):
            self._listener.after_step(found_inf)
        elif not found_inf:
            self._listener.after_step(None)

    def remove(self) -> None:
        self._stack.close()
