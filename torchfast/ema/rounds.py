"""Decides after which optimizer step the EMA updates, when a model has several optimizers."""

import math
import weakref
from collections import Counter
from collections.abc import Iterator

from torch import Tensor
from torch.optim import Optimizer

from torchfast.ops.internals import version_of

# If an optimizer takes more steps than this without an EMA update, the update stops waiting for the
# optimizers that have not stepped.
_PATIENCE = 16


def parameters_of(optimizer: Optimizer | None) -> Iterator[Tensor]:
    return (p for group in getattr(optimizer, "param_groups", ()) for p in group["params"])


class Member:
    """An optimizer whose steps an EMA observes, with what is known about when it steps.

    Attributes:
        is_attached: Whether it was given to `attach`. Otherwise it was discovered by a step hook.
        is_late: Whether it steps after the optimizers that trigger the EMA update, so that the
            update waits for it.
        replaced_at: The number of EMA updates that had become due when another optimizer last took
            its place.
        partners: Optimizers that share parameters with this one but step in the same iterations, so
            that this one does not replace them.
    """

    def __init__(self, optimizer: Optimizer, is_attached: bool) -> None:
        self.optimizer, self.is_attached = weakref.ref(optimizer), is_attached
        self.parameter_ids = set(map(id, parameters_of(optimizer)))
        self.is_late, self.replaced_at = False, -math.inf
        self.partners: set[Member] = set()
        self._recorded: tuple[weakref.ref[Tensor], int] | None = None

    @property
    def is_freed(self) -> bool:
        return self.optimizer() is None

    def overlaps(self, other: "Member") -> bool:
        return not self.parameter_ids.isdisjoint(other.parameter_ids)

    def gradient(self) -> Tensor | None:
        gradients = (p.grad for p in parameters_of(self.optimizer()))
        return next((gradient for gradient in gradients if gradient is not None), None)

    def record_gradient(self) -> None:
        gradient = self.gradient()
        is_versioned = gradient is not None and not gradient.is_inference()
        self._recorded = (weakref.ref(gradient), version_of(gradient)) if is_versioned else None  # type: ignore[arg-type]

    def has_recorded_gradient(self, unwritten: bool = True) -> bool:
        gradient = self.gradient()
        if gradient is None or self._recorded is None or self._recorded[0]() is not gradient:
            return False
        return not unwritten or self._recorded[1] == version_of(gradient)


class Rounds:
    """Groups optimizer steps into rounds. The EMA updates once at the end of each round.

    A round ends when all required optimizers have stepped. At first the attached optimizers are
    required; a new optimizer of the same parameters replaces them. Any other optimizer of the
    model causes no update, and can only delay one until it has stepped too.

    Attributes:
        only: The one optimizer, if there is no other. Each of its steps is then a round.
        awaited: The late optimizers that have yet to step before the last round's update.
        steps: The number of steps of each optimizer in this round.
    """

    def __init__(self, attached: list[Member]) -> None:
        self.members = list(attached)
        self.awaited: set[Member] = set()
        self.steps: Counter[Member] = Counter()
        self.only = attached[0] if len(attached) == 1 else None
        self._skipped: Tensor | None = None
        self._rounds = 0
        self._require(attached)

    def add_member(self, member: Member) -> None:
        self.members = [each for each in self.members if not each.is_freed] + [member]
        self.only = None

    def _require(self, members: list[Member]) -> None:
        # The first round shows which optimizer steps last. That choice is kept, so that a step
        # which a GradScaler skips in one optimizer cannot move the updates into the middle of an
        # iteration.
        self.required = members
        self._last = members[0] if len(members) == 1 else None

    def stop_waiting(self) -> None:
        while self.awaited:
            self.awaited.pop().is_late = False

    def add_step(self, member: Member, skipped: Tensor | None) -> bool:
        """Records a step of the optimizer `member`, and returns True if an EMA update is now due.

        It is due once all required optimizers have stepped. `skipped` is nonzero for a skipped
        step.
        """
        if member in self.awaited:
            self.awaited.remove(member)
            return False
        if not self.steps:
            self._skipped = None if skipped is None else skipped.clone()
        elif skipped is None or self._skipped is None:
            self._skipped = None
        else:
            self._skipped = self._skipped.to(skipped.device) * skipped
        self.steps[member] += 1

        if member not in self.required:
            self._place(member)
        if self.steps[member] > _PATIENCE:
            self._require(list(self.steps))
            self._last = member
        if self._last is None and member in self.required:
            self._find_last(member)
        return member is self._last and all(map(self.steps.__contains__, self.required))

    def _place(self, member: Member) -> None:
        overlapping = [
            each for each in self.required if each.overlaps(member) and each not in member.partners
        ]
        replaced = [each for each in self.required if each.is_freed or each in overlapping]
        staying = [each for each in self.required if each not in replaced]
        if replaced:
            self._require([*staying, member])
            for other in self.members:  # may take over other parameters of the replaced optimizers
                takes_a_part = any(map(other.overlaps, replaced)) and not other.overlaps(member)
                other.is_late = takes_a_part and other not in self.steps
            for other in replaced:
                other.replaced_at = self._rounds
                if self._rounds - member.replaced_at <= _PATIENCE:  # the two optimizers alternate
                    other.partners.add(member)
                    other.is_late = True
        elif member.is_attached:
            self._require([*staying, member])
        else:  # it steps late if its gradient already existed at the last update
            member.is_late = member.has_recorded_gradient()

    def _find_last(self, member: Member) -> None:
        member.record_gradient()
        if all(map(self.steps.__contains__, self.required)):
            # An optimizer that is listed later and has new gradients last stepped in an earlier
            # iteration, so it is really the last one.
            self._last = member
            for later in self.required[self.required.index(member) + 1 :]:
                if later.gradient() is not None and not later.has_recorded_gradient(
                    unwritten=False
                ):
                    self._last = later

    def end(self) -> Tensor | None:
        """Closes the group of optimizer steps that lead to one EMA update, and starts the next.

        Returns None, or a tensor that is nonzero if all of those steps were skipped.
        """
        for member in self.members:
            if member not in self.required:
                member.record_gradient()
                if member.is_late and not member.is_freed:
                    self.awaited.add(member)
        self.steps.clear()
        self._rounds += 1
        return self._skipped
