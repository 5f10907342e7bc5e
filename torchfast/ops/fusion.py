"""How an attached EMA takes part in the step of one of torchfast's optimizers.

The optimizer owns the step. Once it knows whether the step is skipped, it asks the EMA for an
`EmaUpdate`, runs its pass with that update's tables, and then tells the EMA to finish.
"""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from operator import methodcaller
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor
from torch.optim import Optimizer

from torchfast.ops.ema.blend import EmaStep
from torchfast.ops.ema.plan import EmaPlan
from torchfast.ops.interrupts import Call
from torchfast.ops.optim.muon.plan import MuonPlan
from torchfast.ops.optim.plan import OptimPlan

if TYPE_CHECKING:
    from torchfast.ops import _cpu

AnyOptimPlan = OptimPlan | MuonPlan
_follow = methodcaller("follow")


class EmaUpdate(NamedTuple):
    """All writes of one update, which have yet to be made."""

    before: Sequence[Call] = ()  # these come before the optimizer's pass
    # For each native part of the optimizer's plan, the averages that its pass moves by `step`.
    tables: Sequence["_cpu.DividedAverages | None"] = ()
    step: EmaStep = EmaStep()
    after: Sequence[Call] = ()
    keep_alive: object = None  # holds the memory that the calls read


class AttachedEma(Protocol):
    """What the optimizer calls, in this order."""

    @property
    def lock(self) -> AbstractContextManager[Any]:
        """Held from `join_step` until the update's calls have been made."""

    def begin_step(self, optimizer: Optimizer) -> None:
        """Comes before the hooks and the closure. It raises if the model must not be stepped."""

    def join_step(self, plan: AnyOptimPlan | None, skipped: Tensor | None) -> EmaUpdate:
        """Checks the model and returns the update, without counting or writing anything.

        Without a `plan`, a hook or a subclass may still edit the weights, so the calls only note
        that an update is due. `skipped` is None, or nonzero for a skipped step.
        """

    def finish_step(self) -> None:
        """Comes after the hooks, even if one has raised. It makes an update that is still due."""


class FusingOptimizer(Optimizer):
    """An optimizer that calls its attached EMAs itself. Any other is followed by step hooks."""

    _attached_emas: list[AttachedEma]


def clear_scaler_attributes(optimizer: Optimizer) -> None:
    """Removes what a GradScaler leaves if a step raises. The next step would unscale twice."""
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)


class FusedAverages:
    """An EMA's plan, divided into what an optimizer's pass updates and what is left to the EMA.

    Attributes:
        tables: See `EmaUpdate`.
        rest: Updates the remaining averages.
    """

    def __init__(self, optimizer: AnyOptimPlan, averages: EmaPlan) -> None:
        self._optimizer = weakref.ref(optimizer)  # it holds the moments
        self.tables: list[_cpu.DividedAverages | None] = []
        remaining = dict(averages.native)
        for part in optimizer.native:
            own = remaining.get(part.device)
            self.tables.append(table := None if own is None else part.plan.divide(own))
            if table is not None:
                remaining[part.device] = table.rest
        self.rest = averages.with_native([item for item in remaining.items() if item[1].taken])

    def holds_for(self, optimizer: AnyOptimPlan) -> bool:
        """Whether the division is still right. It follows the tensors that have moved."""
        if self._optimizer() is not optimizer:
            return False
        return all(map(_follow, filter(None, self.tables)))
