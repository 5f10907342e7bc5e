"""Runs an EMA's updates, and makes every read of an average wait for them.

An update goes from `Engine` to `ModelPlan` (plan.py), `EmaPlan` (ops/ema/plan.py), the bindings
(csrc/bindings/device.h) and the kernel (csrc/cpu/ema.cpp or csrc/cuda/ema.cu).
"""

import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchfast.common import _deepspeed, _sharding
from torchfast.common._wrappers import require_module
from torchfast.ema.capture import CapturedUpdates
from torchfast.ema.conform import move, separate_mirrors
from torchfast.ema.counts import UpdateCounts
from torchfast.ema.decision import Decider
from torchfast.ema.forms import AverageForms
from torchfast.ema.internals import intercept_use, trigger_interception
from torchfast.ema.offload import Transfer
from torchfast.ema.plan import ModelPlan
from torchfast.ema.rules import TensorRules
from torchfast.ema.slots import slots_of
from torchfast.ema.timing import Timing
from torchfast.ops import backends
from torchfast.ops.ema.blend import EmaStep
from torchfast.ops.fusion import AnyOptimPlan, EmaUpdate
from torchfast.ops.interrupts import Call, run_uninterrupted
from torchfast.ops.watch import ModelSnapshot


class UpdateRequest(NamedTuple):
    """Asks for one update, after or during one training step."""

    model: nn.Module | None = None  # by default the last one
    skipped: Tensor | None = None  # nonzero if the optimizer has skipped this step
    # If so, the weights will not change before the next optimizer step.
    from_optimizer: bool = False


class Engine:
    """`submit` starts an update, and `wait` finishes it. Every read of an average waits first.

    Attributes:
        device: Where the user has asked for the averages to be, if anywhere.
        deferred: An update that is due once the optimizer's step, with its hooks, is over.
    """

    def __init__(
        self,
        averages: list[nn.Module],
        timing: Timing,
        rules: TensorRules,
        counts: UpdateCounts,
        skip_nonfinite: bool,
        device: torch.device | None,
    ) -> None:
        self.decider = Decider(timing, counts, skip_nonfinite, rules.dtype is torch.bfloat16)
        self.forms, self.device = AverageForms(averages), device
        self.rules = rules.without_sharing(self.forms.edited or ())
        for average in averages:
            separate_mirrors(average, self.rules)
        self.lock = threading.RLock()
        self.is_applied = False
        self.deferred: UpdateRequest | None = None
        self.plan: ModelPlan | None = None
        self.last_model: nn.Module | None = None
        self._averages = averages
        self._transfer: Transfer | None = None
        self._interceptions: ExitStack | None = None
        self._captured = CapturedUpdates()
        self._has_warned_of_devices = False

    def begin(self, model: nn.Module) -> None:
        """Puts fresh copies of `model` into eval mode, and plans their first update."""
        self.forms.begin()
        with self.weights(), self.forms.live_weights_unmerged(model):
            self._current_plan(model)

    def submit(self, request: UpdateRequest, first: Sequence[Call] = ()) -> None:
        """Counts an update and launches it. With a valid plan, it need not wait for the GPU."""
        with self.lock:
            self.refuse_while_applied()
            if self.forms.edited is None:
                update = self._prepare(request, None)
                return run_uninterrupted([*first, *update.before, *update.after])
            self._enter_training_form()
            try:
                with self.forms.live_weights_unmerged(self.model_or_last(request.model)):
                    update = self._prepare(request, None)
                    run_uninterrupted([*first, *update.before, *update.after])
            finally:
                self._prepare_for_use()

    def join(self, optimizer: AnyOptimPlan | None, skipped: Tensor | None) -> EmaUpdate:
        """See `AttachedEma.join_step`. The caller holds the lock."""
        request = UpdateRequest(None, skipped, True)
        # The scan for non-finite values and the unmerging need the finished new weights.
        if optimizer is None or self.decider.skip_nonfinite or self.forms.edited:
            return EmaUpdate(after=[partial(setattr, self, "deferred", request)])
        self.refuse_while_applied()
        update = self._prepare(request, optimizer)
        if self.forms.edited is None:
            return update
        return update._replace(
            before=[partial(self._enter_training_form), *update.before],
            after=[*update.after, partial(self._prepare_for_use)],
        )

    def submit_deferred(self) -> None:
        """The update stays due if a signal comes first, but not if it raises an error."""
        with self.lock:
            if self.deferred is not None:
                try:
                    self.submit(self.deferred, [partial(setattr, self, "deferred", None)])
                except Exception:
                    self.deferred = None
                    raise

    def wait(self) -> list[nn.Module]:
        """Finishes any pending update, and returns the averages, ready for a forward pass."""
        if self.deferred or self._interceptions or self._captured:
            with self.lock:
                self.submit_deferred()
                self._complete_update()
                if self._captured:  # a replay may have outdated what eval mode has cached
                    self._enter_training_form()
                self.forms.leave_training_form()
        return self._averages

    @contextmanager
    def weights(self) -> Iterator[list[nn.Module]]:
        """The averages, complete and in their training form, to be saved, loaded or copied."""
        with self.lock:
            self.submit_deferred()
            self._complete_update()
            self._enter_training_form()
            try:
                yield self._averages
            finally:
                self._prepare_for_use()

    def read_counts(self) -> tuple[int, int]:
        """The numbers of updates and of skipped updates."""
        self.submit_deferred()
        return self.decider.counts.read()

    def move_to(self, device: torch.device) -> None:
        with self.weights(), torch.inference_mode(False):
            live = slots_of(self.plan.model) if self.plan else {}
            for average in self._averages:
                move(average, device, self.rules, live)
            self.device = device
            if self.plan:  # averages that were on the CPU already may now count as offloaded
                self.plan.is_stale = True

    def before_weights_change(self) -> None:
        if self._transfer:
            self._transfer.before_weights_change()

    def refuse_while_applied(self) -> None:
        if self.is_applied:
            raise RuntimeError(
                "inside `with ema.applied()` the model holds the average, not its live weights; "
                "update, step, save or load after the block"
            )

    def model_or_last(self, model: nn.Module | None) -> nn.Module:
        if model is not None:
            require_module(model)
            return model
        if self.last_model is None:
            raise ValueError("a copied or unpickled ModelEMA has no model; call update(model)")
        return self.last_model

    def _prepare(self, request: UpdateRequest, optimizer: AnyOptimPlan | None) -> EmaUpdate:
        """Does all that can fail, and returns the writes. They use the optimizer's pass if any."""
        self.before_weights_change()
        plan, keep_alive, is_capturing = self._current_plan(request.model)
        plan.require_still_frozen()
        fused = plan.fused_with(optimizer, may_plan=not is_capturing) if optimizer else None
        if is_capturing:
            progress = self.decider.counts.progress
            self._captured.hold(plan, self.forms.edited, keep_alive, fused, progress)
        count, step = self.decider.decide(plan, request.skipped, is_capturing)
        if step is None:
            return EmaUpdate(count)
        plan.bump_versions()
        calls = plan.buffers.calls(step)
        if self._transfer:
            calls.append(partial(self._start_transfer, plan, step, keep_alive, request))
        else:
            calls += (fused.rest if fused else plan.parameters).calls(step)
        if plan.staging and not self.decider.skip_nonfinite:  # else the scan has fetched them
            calls.insert(0, partial(plan.staging.fetch))
        return EmaUpdate(count, fused.tables if fused else (), step, calls, keep_alive)

    def _start_transfer(
        self, plan: ModelPlan, step: EmaStep, keep_alive: object, request: UpdateRequest
    ) -> None:
        assert self._transfer is not None
        may_overlap = request.from_optimizer and not self.forms.edited
        self._transfer.start(
            plan.parameters, step, keep_alive, plan.read_late if may_overlap else {}
        )
        if request.from_optimizer:
            self._prepare_for_use()
        else:  # the caller may read the average next, by any means
            self._transfer.wait()

    def _current_plan(self, model: nn.Module | None) -> tuple[ModelPlan, object, bool]:
        """Returns a valid plan, an object that keeps its tensors' memory alive, and whether a CUDA
        graph is being captured."""
        plan, model = self.plan, self.model_or_last(model)
        trigger_interception(model)  # it may be another EMA's average
        is_capturing = plan is not None and backends.capturing(plan.device)
        if plan is not None and plan.is_for(model, self._averages):
            # A captured graph has the tensors' addresses built in, so they must not move.
            keep_alive = plan.watch.pin(allow_moves=not (is_capturing or self._captured))
            if keep_alive is not None:
                return plan, keep_alive, is_capturing
        if is_capturing:
            raise RuntimeError("the model has changed; take one step before the capture")
        snapshot = ModelSnapshot()  # it holds the memory that the new plan reads
        return self._make_plan(model, snapshot), snapshot, False

    def _make_plan(self, model: nn.Module, snapshot: ModelSnapshot) -> ModelPlan:
        self._complete_update()
        _sharding.reshard(model)
        _sharding.refuse_fsdp1(model)
        _deepspeed.refuse_stage_3(model)
        plan = ModelPlan(model, self._averages, self.rules, snapshot, self.device is not None)
        self.decider.counts.move_to(plan.device)
        if plan.streams is not (self._transfer and self._transfer.streams):
            self._transfer = Transfer(plan.streams) if plan.streams else None
        self.forms.remember_live_model(model)
        self.plan, self.last_model = plan, model
        if plan.device_mismatch and self.device is None and not self._has_warned_of_devices:
            self._has_warned_of_devices = True
            there, here = plan.device_mismatch
            warnings.warn(
                f"the model is on {there}, but its average is still on {here}, so each update "
                f'copies all weights and waits. Call ema.to("{there}") to move the average, or '
                f'ema.to("{here}") to keep it there on purpose',
                RuntimeWarning,
                stacklevel=2,
            )
        return plan

    def _enter_training_form(self) -> None:
        if self.forms.must_switch_to_write:
            self._complete_update()
            self.forms.enter_training_form()

    def _prepare_for_use(self) -> None:
        """Makes the averages safe to use through a reference that bypasses `wait`.

        Eval-mode caches are rebuilt at once. Merging weights after every update would be too slow,
        and an offloaded update may still be running. In those two cases the averages' methods are
        intercepted, so that their next use calls `wait`.
        """
        if not (self.forms.edited or (self._transfer and self._transfer.is_running)):
            self.forms.leave_training_form()
        elif self._interceptions is None:
            wait = weakref.WeakMethod(self.wait)  # the averages must not keep the model alive
            modules = {module for average in self._averages for module in average.modules()}
            self._interceptions = ExitStack()
            for module in modules:
                self._interceptions.enter_context(intercept_use(module, lambda: wait()()))  # type: ignore[misc]

    def _complete_update(self) -> None:
        """Completes the last update, and removes the interceptions of `_prepare_for_use`."""
        if interceptions := self._interceptions:
            self._interceptions = None
            interceptions.close()
        if self._transfer:
            self._transfer.wait()

    def __del__(self) -> None:
        """Finishes a pending update, since the averages may outlive the EMA."""
        if vars(self).get("_interceptions") and not sys.is_finalizing():
            self.deferred = None
            self.wait()
