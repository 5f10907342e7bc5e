"""One step: check the plan, decide whether to clip or skip, and make all writes with the EMA's.

From here a step goes to `OptimPlan` (ops/optim/plan.py), the bindings (csrc/bindings/optim.h) and
the kernels (csrc/cpu/optim.cpp or csrc/cuda/optim.cu). ops/fusion.py says how an EMA takes part.
"""

import math
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchfast.common import _sharding
from torchfast.ops import backends, memory
from torchfast.ops.ema.blend import EmaStep
from torchfast.ops.fusion import AnyOptimPlan, AttachedEma
from torchfast.ops.interrupts import run_uninterrupted
from torchfast.ops.optim.record import NORM, StepOptions, counting_device, new_record, skip_flag
from torchfast.ops.optim.rules import Rule
from torchfast.optim import options as shared
from torchfast.optim.internals import has_post_hooks
from torchfast.optim.plan import StepPlan, entries_of

_NO_AVERAGES = EmaStep()


class Stepper:
    """Owns all that an optimizer keeps between steps, besides its groups and its state.

    Attributes:
        lock: Held during a step, hooks included.
        is_running: Whether a step is under way, so that a further one is a `super().step()`.
        has_run: Whether the step that is under way has come as far as `run`.
        untold: For a step of which the EMAs are still to be told, whether it was skipped.
        awaits_scale: Whether a GradScaler was promised that the next step would unscale.
        sees_only_a_shard: Whether other ranks step the other parameters.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_running = self.has_run = self.awaits_scale = self.sees_only_a_shard = False
        self.untold: list[Tensor | None] = []
        self.plan: StepPlan | None = None
        self.record: Tensor | None = None
        self._norm_dtype: torch.dtype | None = None  # None if the last step took no norm
        self._may_have_skipped = False
        self._held_for_graphs: list[object] = []  # the memory that CUDA graphs replay on

    def grad_norm(self) -> Tensor | None:
        if self.record is None or self._norm_dtype is None:
            return None
        return self.record[NORM].to(self._norm_dtype, copy=True)

    def grad_norms(self) -> Tensor | None:
        return None if self.plan is None or self._norm_dtype is None else self.plan.gradient_norms()

    def skipped(self) -> Tensor:
        if self.record is None:
            return torch.zeros((), dtype=torch.bool, device=backends.CPU)
        return (skip_flag(self.record) != 0) & self._may_have_skipped

    def is_capturing(self) -> bool:
        record = self.record
        return type(record) is Tensor and backends.capturing(record.device)

    def run(
        self, optimizer: Optimizer, rules: list[Rule], emas: Sequence[AttachedEma] | None
    ) -> None:
        """Takes a step. Without `emas`, a subclass goes on with it, and `tell` must follow."""
        self.has_run = True
        options = _options_of(optimizer)
        if self.awaits_scale:
            self.awaits_scale = False
            if options.found_inf is None:
                raise RuntimeError(
                    "a GradScaler cannot unscale float16 gradients, and has left its scale with a "
                    "wrapper of the optimizer; call scaler.step(torchfast.optim.unwrap(optimizer))"
                )
        plan, keep_alive, is_new = self._current_plan(optimizer, rules)
        if options.has_norm and self.sees_only_a_shard:
            raise ValueError(shared.ONLY_A_SHARD)
        if options.has_norm and plan.has_hidden_shards:
            raise TypeError(
                "FullyShardedDataParallel hides that its parameters are shards, so their global "
                "norm is unknown; use fully_shard, or neither clip nor skip by the norm"
            )
        gradients = plan.gradients()
        step: Any = plan.kernels.decide(gradients, rules, options)
        self._norm_dtype = plan.norm_dtype if options.has_norm else None
        plan.bump_versions(gradients)
        self._may_have_skipped = options.may_skip
        skipped = plan.kernels.skip_flag if self._may_have_skipped else None
        if emas:
            # A hook may edit the weights before the EMA should see them.
            _write_with_averages(plan.kernels, step, skipped, emas, not has_post_hooks(optimizer))
        else:
            note = [partial(setattr, self, "untold", [skipped])] if emas is None else []
            run_uninterrupted([plan.kernels.writes(step, (), _NO_AVERAGES), *note])
        if plan.unstarted and not self.is_capturing():
            plan.remove_started_flags(rules, may_wait=is_new)
        del keep_alive

    def tell(self, emas: Sequence[AttachedEma]) -> None:
        """Lets the EMAs know that their update is due, if they have not been told."""
        for skipped in self.untold:
            calls = [call for ema in emas for call in ema.join_step(None, skipped).after]
            run_uninterrupted([*calls, partial(setattr, self, "untold", [])])

    def _current_plan(
        self, optimizer: Optimizer, rules: list[Rule]
    ) -> tuple[StepPlan, object, bool]:
        """Returns a valid plan, an object that keeps its memory alive, and whether it is new."""
        plan, is_capturing = self.plan, self.is_capturing()
        # A captured graph has the tensors' addresses built in, so they must not move.
        allow_moves = not (is_capturing or self._held_for_graphs)
        keep_alive = plan.pin(optimizer, rules, allow_moves) if plan else None
        if plan and keep_alive is not None and not plan.has_newcomers():
            if is_capturing:
                self._held_for_graphs.append((plan.kernels, keep_alive))
            return plan, keep_alive, False

        self.plan = None
        record = new_record(_main_device(optimizer)) if keep_alive is None else None
        if is_capturing or (type(record) is Tensor and backends.capturing(record.device)):
            raise RuntimeError(
                "the optimizer cannot plan while a CUDA graph is captured; take one step before "
                "the capture, with a gradient for each parameter that will have one. A step that "
                "a GradScaler skips counts only with capturable=True or fused=True"
            )
        if record is not None:
            # The old record stays if it can, since a graph may go on writing the norm there.
            old = self.record
            is_alike = old is not None and memory.is_plain(old) and old.device == record.device
            self.record = old if is_alike and memory.is_plain(record) else record
        assert self.record is not None
        plan = plan if plan and keep_alive is not None else StepPlan(optimizer, rules, self.record)
        admitted = plan.admit(rules)
        self.plan = plan
        return plan, (keep_alive, admitted), True


def _write_with_averages(
    kernels: AnyOptimPlan,
    step: Any,
    skipped: Tensor | None,
    emas: Sequence[AttachedEma],
    may_fuse: bool,
) -> None:
    """The pass takes the averages of the first EMA. Any other updates after the step."""
    with emas[0].lock:
        update = emas[0].join_step(kernels if may_fuse else None, skipped)
        calls = [*update.before, kernels.writes(step, update.tables, update.step), *update.after]
        for other in emas[1:]:
            calls += other.join_step(None, skipped).after
        run_uninterrupted(calls)


def _options_of(optimizer: Optimizer) -> StepOptions:
    limit = shared.read(optimizer, "max_grad_norm")
    if not (type(limit) is float and limit > 0):
        limit = shared.checked_limit(limit)
    if (skip_limit := shared.read(optimizer, "skip_grad_norm")) is not None:
        skip_limit = shared.checked_limit(skip_limit, "skip_grad_norm")
    skip_nonfinite = skip_limit is not None or bool(shared.read(optimizer, "skip_nonfinite"))
    scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    return StepOptions(
        math.inf if limit is None else limit,
        limit is not None or skip_nonfinite,
        skip_nonfinite,
        _sharding.local(scale) if isinstance(scale, Tensor) else None,
        _sharding.local(found_inf) if isinstance(found_inf, Tensor) else None,
        math.inf if skip_limit is None else skip_limit,
    )


def _main_device(optimizer: Optimizer) -> torch.device:
    """A GPU if any parameter is on one. Offloaded parameters may be on the meta device."""
    parameters = (_sharding.local(entry.parameter) for entry in entries_of(optimizer))
    devices = dict.fromkeys(map(counting_device, parameters))
    return min(devices, key=lambda d: ("cuda", "cpu", "meta").index(d.type), default=backends.CPU)
