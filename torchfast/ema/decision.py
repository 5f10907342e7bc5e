"""Whether the next update counts, and how far it moves the averages.

That may depend on a value on the GPU. A kernel then decides, counts and evaluates the schedules, so
that the host need not wait. Otherwise the host does.
"""

from functools import partial

from torch import Tensor

from torchfast.common import _sharding
from torchfast.ema.counts import UpdateCounts
from torchfast.ema.plan import ModelPlan
from torchfast.ema.timing import Timing
from torchfast.ops.ema import progress
from torchfast.ops.ema.blend import EmaStep
from torchfast.ops.interrupts import Call
from torchfast.ops.memory import is_plain

# The calls that count the update, and its step. That is None if the averages stay as they are.
Decision = tuple[list[Call], EmaStep | None]


class Decider:
    def __init__(
        self, timing: Timing, counts: UpdateCounts, skip_nonfinite: bool, is_stochastic: bool
    ) -> None:
        self.timing, self.counts, self.skip_nonfinite = timing, counts, skip_nonfinite
        self._is_stochastic = is_stochastic

    def decide(self, plan: ModelPlan, skipped: Tensor | None, is_capturing: bool) -> Decision:
        """`skipped` is None, or nonzero if the optimizer has skipped its step."""
        depends_on_device = skipped is not None or self.skip_nonfinite or self.counts.on_device
        if is_capturing or (
            depends_on_device and plan.can_decide_on_device and self.timing.takes_tensors
        ):
            return self._on_device(plan, skipped)
        has_value = skipped is not None and is_plain(_sharding.local(skipped))  # not a fake one
        return ([], None) if has_value and skipped else self._on_host(plan)

    def _on_device(self, plan: ModelPlan, skipped: Tensor | None) -> Decision:
        counts = self.counts
        clock = self.timing.clock(counts.host_updates, self._is_stochastic)
        if self.skip_nonfinite:
            self._scan(plan, clock)
        counts.on_device = True
        count = progress.advancing(counts.progress, clock, self.timing.decays, skipped)
        return [count], EmaStep((), 0 if self._is_stochastic else -1, counts.progress)

    def _on_host(self, plan: ModelPlan) -> Decision:
        updates, skipped = self.counts.read()
        weights = self.timing.weights(updates + 1)
        if weights and self.skip_nonfinite:
            plan.staging.fetch()
            if self._scan(plan, progress.Clock()):
                self.counts.progress[progress.NONFINITE].zero_()
                return [partial(self.counts.write, updates, skipped + 1)], None
        step = EmaStep(weights, updates + 1 if self._is_stochastic else -1) if weights else None
        return [self.counts.setting_updates(updates + 1, skipped)], step

    def _scan(self, plan: ModelPlan, clock: progress.Clock) -> Tensor:
        """Scans the weights. The returned flag is nonzero if any rank has a non-finite one."""
        for part in (plan.parameters, plan.buffers):
            part.scan(self.counts.progress, clock)
        flag = self.counts.progress[progress.NONFINITE]
        _sharding.all_reduce_(flag, plan.process_groups, "MAX")
        return flag
