"""The interface through which optimizers and attached EMAs call each other."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchfast.common._internals import call_uncompiled, is_called_from
from torchfast.ops.ema.update import EmaUpdate


class AttachedEma(Protocol):
    """The methods of an EMA that a torchfast optimizer calls during a step, in this order."""

    lock: Any  # held from `prepare_update` to the last write

    def begin_step(self, optimizer: Optimizer) -> bool:
        """Tells the EMA that `optimizer` begins a step, before its hooks and its closure run.

        Returns False if the EMA ignores this step.
        """

    def prepare_update(self, kernels: Any, skipped: Tensor | None) -> EmaUpdate | None:
        """Returns the EMA update for the optimizer's `kernels` to apply within their own step.

        It is None if the two cannot be fused. `skipped` is nonzero if the step is skipped.
        """

    def before_pass(self, update: EmaUpdate) -> None:
        """Counts the EMA `update`, just before the optimizer's kernels write the weights.

        `after_pass` then updates the averages that those kernels did not. Neither is called if one
        native call does the whole step.
        """

    def after_pass(self, update: EmaUpdate) -> None: ...

    def add_step(self, skipped: Tensor | None) -> None:
        """Tells the EMA of an optimizer step that did not update the EMA in its own kernel.

        `skipped` is nonzero if the step was skipped.
        """

    def finish_step(self) -> None:
        """Called after the hooks, even if one raised. Runs any pending EMA update."""


class FusingOptimizer(Optimizer):
    """The base of optimizers that notify their attached EMAs from within their own `step`.

    They can thus fuse the EMA update into the step. An EMA observes other optimizers by step hooks.
    """

    _attached_emas: list[AttachedEma]


def clear_scaler_attributes(optimizer: Optimizer) -> None:
    """Removes the attributes that GradScaler leaves if a step raises, which would unscale twice."""
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)


class GlobalStepHook:
    """A pre-hook on the steps of all optimizers, which is registered only while it has listeners.

    Attributes:
        listeners: Weak references to methods with the signature of torch's step pre-hooks. The
            tuple is replaced whenever it changes.
    """

    def __init__(self) -> None:
        self.listeners: tuple[weakref.WeakMethod[Any], ...] = ()
        self._handle: Any = None

    def listen(self, method: Any) -> Callable[[], object]:
        """Registers the bound `method` as a pre-hook on the steps of all optimizers.

        It is removed when its object is freed, or when the returned function is called.
        """
        self.listeners = (*self.listeners, listener := weakref.WeakMethod(method))
        self._handle = self._handle or register_optimizer_step_pre_hook(self)
        return weakref.finalize(method.__self__, self._remove, listener)

    def _remove(self, listener: object) -> None:
        self.listeners = tuple(each for each in self.listeners if each is not listener)
        # The garbage collector may call this while torch iterates over its hooks.
        if self._handle and not self.listeners and not is_called_from("torch.optim.optimizer"):
            self._handle.remove()
            self._handle = None

    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        return call_uncompiled(self._call_listeners, optimizer, args, kwargs)

    def _call_listeners(self, optimizer: Optimizer, *arguments: Any) -> Any:
        for method in filter(None, [listener() for listener in self.listeners]):
            arguments = method(optimizer, *arguments) or arguments
        return arguments


# Reports each optimizer step to the attached EMAs, so that they find new optimizers. torchfast's
# optimizers call it only when its listeners or their own parameter groups have changed.
discovery = GlobalStepHook()
