"""Hears of each step that an optimizer really takes."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

from torch.optim import Optimizer


class StepListener:
    def __init__(
        self, optimizer: Any, before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            if "_optimizer_step_post_hooks" in vars(optimizer):
                break
            optimizer = optimizer.optimizer  # the wrappers of accelerate and Lightning
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
        self._before, self._after, self._pending = before, after, False
        self._stack = ExitStack()
        if getattr(type(optimizer).step, "hooked", False):
            self._stack.enter_context(optimizer.register_step_pre_hook(self._begin))
            self._stack.enter_context(optimizer.register_step_post_hook(self._end))
        else:  # one that skips Optimizer.__init__, as timm's Lookahead does, runs no hooks
            self._wrap_step(optimizer)

    def _wrap_step(self, optimizer: Any) -> None:
        original, listening = optimizer.step, [self]

        @functools.wraps(original)
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            for listener in listening:
                listener._begin()
            result = original(*args, **kwargs)
            for listener in listening:
                listener._end(optimizer)
            return result

        optimizer.step = MethodType(step, optimizer)
        self._stack.callback(listening.clear)  # a scheduler may have wrapped it in turn

    def _begin(self, *_: Any) -> None:
        self._before()
        self._pending = True

    def _end(self, optimizer: Optimizer, *_: Any) -> None:
        # The hooks run twice if step() calls that of a base class.
        pending, self._pending = self._pending, False
        # GradScaler calls a fused optimizer even for a step to skip, and tells it so.
        if pending and not getattr(optimizer, "found_inf", False):
            self._after()

    def remove(self) -> None:
        self._stack.close()
