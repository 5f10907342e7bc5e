"""Runs an EMA's updates, and owns its plan, its counts and any unfinished offloaded update.

An update goes from `Engine.submit` to `ModelPlan` (plan.py), `EmaPlan` (ops/ema/plan.py), the
bindings (csrc/bindings/device.h) and the kernel (csrc/cpu/ema.cpp or csrc/cuda/ema.cu).
"""

import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchfast.common import _deepspeed, _sharding
from torchfast.common._modules import require_module
from torchfast.ema import modes
from torchfast.ema.conform import move, separate_mirrors
from torchfast.ema.counts import UpdateCounts
from torchfast.ema.internals import intercept_use, trigger_interception
from torchfast.ema.offload import Transfer
from torchfast.ema.plan import ModelPlan
from torchfast.ema.rules import TensorRules
from torchfast.ema.slots import slots_of
from torchfast.ema.stepping import OptimizerPass
from torchfast.ema.timing import Timing
from torchfast.ops import backends
from torchfast.ops.ema import progress
from torchfast.ops.ema.blend import EmaStep
from torchfast.ops.optim.plan import OptimPlan
from torchfast.ops.watch import ModelSnapshot


class Step(NamedTuple):
    """A request for one update, after or during one training step."""

    model: nn.Module | None = None  # by default the last one
    skipped: Tensor | None = None  # nonzero if the optimizer has skipped this step
    # If so, the weights will not change before the next optimizer step.
    from_optimizer: bool = False
    # The optimizer's weight update, if it has yet to run.
    optimizer_pass: OptimizerPass | None = None


class Engine:
    """`submit` starts an update, and `wait` finishes it. Every read of an average waits first.

    Attributes:
        device: Where the user has asked for the averages to be, if anywhere.
        edited_by_train: The names of the tensors that a change of mode writes. None if the
            averages have no training form (see modes.py).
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
        self.timing, self.counts = timing, counts
        self.skip_nonfinite, self.device = skip_nonfinite, device
        self.edited_by_train = modes.tensors_edited_by_train(averages[0])
        self.rules = rules.without_sharing(self.edited_by_train or ())
        for average in averages:
            separate_mirrors(average, self.rules)
        self.lock = threading.RLock()
        self.is_applied = False
        self.deferred: Step | None = None  # waits until the optimizer's other step hooks have run
        self.plan: ModelPlan | None = None
        self.last_model: nn.Module | None = None
        self._averages = averages
        self._live_mode_dependent: list[nn.Module] = []  # empty unless `train()` edits weights
        self._forms: list[modes.TrainingForm] = []
        self._unmerged_weights: list[modes.UnmergedWeights] = []
        self._transfer: Transfer | None = None
        self._interceptions: ExitStack | None = None
        self._held_for_graphs: list[object] = []  # the memory that CUDA graphs replay on
        self._has_warned_of_devices = False

    def begin(self, model: nn.Module) -> None:
        """Puts fresh copies of `model` into eval mode, and plans their first update."""
        if self.edited_by_train:  # merging now, and unmerging for the first update, would round
            self._forms = [modes.TrainingForm(a, is_fresh_copy=True) for a in self._averages]
        else:
            for average in self._averages:
                average.eval()
        with self.weights(), self._live_weights_unmerged(model):
            self._current_plan(model)

    def submit(self, step: Step) -> None:
        """Counts an update and launches it. With a valid plan, it need not wait for the GPU."""
        with self.lock:
            self.refuse_while_applied()
            self.before_weights_change()
            if step.optimizer_pass and (self.skip_nonfinite or self.edited_by_train):
                # The scan for non-finite values and the unmerging need the finished new weights.
                step.optimizer_pass.run_without_averages()
                step = step._replace(optimizer_pass=None)
            if self.edited_by_train is None:
                return self._update(step)
            self._enter_training_form()
            try:
                with self._live_weights_unmerged(self.model_or_last(step.model)):
                    self._update(step)
            finally:
                self._prepare_for_use()

    def wait(self) -> list[nn.Module]:
        """Finishes any pending update, and returns the averages, ready for a forward pass."""
        self.submit_deferred()
        if self._interceptions or self._held_for_graphs:
            with self.lock:
                self._finish_transfer()
                if self._held_for_graphs:  # a replay may have outdated what eval mode has cached
                    self._enter_training_form()
                self._leave_training_form()
        return self._averages

    @contextmanager
    def weights(self) -> Iterator[list[nn.Module]]:
        """The averages, complete and in their training form, to be saved, loaded or copied."""
        with self.lock:
            self.submit_deferred()
            self._finish_transfer()
            self._enter_training_form()
            try:
                yield self._averages
            finally:
                self._prepare_for_use()

    def read_counts(self) -> tuple[int, int]:
        """The numbers of updates and of skipped updates."""
        self.submit_deferred()
        return self.counts.read()

    def submit_deferred(self) -> None:
        """Submits a step that was put off until the optimizer's other hooks have run."""
        if self.deferred is not None:
            step, self.deferred = self.deferred, None
            self.submit(step)

    def move_to(self, device: torch.device) -> None:
        with self.weights(), torch.inference_mode(False):
            live = slots_of(self.plan.model) if self.plan else {}
            for average in self._averages:
                move(average, device, self.rules, live)
            self.device = device
            if self.plan:  # averages that were on the CPU already may now count as offloaded
                self.plan.is_stale = True

    def forget_optimizer(self) -> None:
        """Drops the plan's reference to the optimizer, which would keep optimizer state alive."""
        with self.lock:
            self.wait()
            if self.plan is not None and self.plan.optimizer is not None:
                self.plan.optimizer = self.plan.fused = None

    def before_weights_change(self) -> None:
        if self._transfer:
            self._transfer.before_weights_change()

    def refuse_while_applied(self) -> None:
        if self.is_applied:
            raise RuntimeError(
                "inside `with ema.applied()` the model holds the average, not its live weights; "
                "update, step, save or load after the block"
            )

    def _update(self, step: Step) -> None:
        """Launches the update, unless it is skipped or falls between two of every N.

        Whether to skip may depend on a value on the GPU. A kernel then decides, counts and
        evaluates the schedules, so that the host need not synchronise. Otherwise the host does.
        """
        plan, keep_alive, is_capturing = self._current_plan(step.model, step.optimizer_pass)
        plan.require_still_frozen()
        if step.optimizer_pass and not plan.fused:
            step.optimizer_pass.run_without_averages()
        if is_capturing:
            self._require_capturable(plan)
            self._held_for_graphs.append((plan, keep_alive, self.counts.progress))
        depends_on_device = step.skipped is not None or self.skip_nonfinite or self.counts.on_device
        if is_capturing or (
            depends_on_device and plan.can_decide_on_device and self.timing.takes_tensors
        ):
            self._launch(plan, keep_alive, step, self._decide_on_device(plan, step))
        elif step.skipped is None or not step.skipped:
            self._decide_on_host_and_launch(plan, keep_alive, step)

    def _decide_on_device(self, plan: ModelPlan, step: Step) -> EmaStep:
        counts, is_stochastic = self.counts, self.rules.dtype is torch.bfloat16
        clock = self.timing.clock(counts.host_updates, is_stochastic)
        if self.skip_nonfinite:
            self._scan(plan, clock)
        counts.on_device = True
        progress.advance_(counts.progress, clock, self.timing.decays, step.skipped)
        return EmaStep((), 0 if is_stochastic else -1, counts.progress)

    def _decide_on_host_and_launch(self, plan: ModelPlan, keep_alive: object, step: Step) -> None:
        updates, skipped = self.counts.read()
        if weights := self.timing.weights(updates + 1):
            plan.staging.fetch()
            if self.skip_nonfinite and self._scan(plan, progress.Clock()):
                self.counts.progress[progress.NONFINITE].zero_()
                return self.counts.write(updates, skipped + 1)
            noise = updates + 1 if self.rules.dtype is torch.bfloat16 else -1
            self._launch(plan, keep_alive, step, EmaStep(weights, noise))
        self.counts.write(updates + 1, skipped)

    def _scan(self, plan: ModelPlan, clock: progress.Clock) -> Tensor:
        """Scans the weights. The returned flag is nonzero if any rank has a non-finite one."""
        for part in (plan.parameters, plan.buffers):
            part.scan(self.counts.progress, clock)
        flag = self.counts.progress[progress.NONFINITE]
        _sharding.all_reduce_(flag, plan.process_groups, "MAX")
        return flag

    def _launch(self, plan: ModelPlan, keep_alive: object, step: Step, ema_step: EmaStep) -> None:
        if step.optimizer_pass and plan.fused:
            tables, unfused_parameters = plan.fused
            step.optimizer_pass.run_with_averages(tables, ema_step)
            unfused_parameters.update(ema_step)
            plan.buffers.update(ema_step)
        elif self._transfer is None:
            plan.parameters.update(ema_step)
            plan.buffers.update(ema_step)
        else:
            plan.buffers.update(ema_step)
            may_overlap = step.from_optimizer and not self.edited_by_train
            read_late = plan.read_late if may_overlap else {}
            self._transfer.start(plan.parameters, ema_step, keep_alive, read_late)
            if step.from_optimizer:
                self._prepare_for_use()
            else:  # the caller may read the average next, by any means
                self._transfer.wait()
        plan.bump_versions()

    def model_or_last(self, model: nn.Module | None) -> nn.Module:
        if model is not None:
            require_module(model)
            return model
        if self.last_model is None:
            raise ValueError("a copied or unpickled ModelEMA has no model; call update(model)")
        return self.last_model

    def _current_plan(
        self, model: nn.Module | None, optimizer_pass: OptimizerPass | None = None
    ) -> tuple[ModelPlan, object, bool]:
        """Returns a valid plan, an object that keeps its tensors' memory alive, and whether a CUDA
        graph is being captured."""
        plan, model = self.plan, self.model_or_last(model)
        trigger_interception(model)  # it may be another EMA's average
        is_capturing = plan is not None and backends.capturing(plan.device)
        optimizer = optimizer_pass.plan if optimizer_pass else plan.optimizer if plan else None
        if plan is not None and plan.is_for(model, self._averages) and plan.optimizer is optimizer:
            # A captured graph has the tensors' addresses built in, so they must not move.
            keep_alive = plan.watch.pin(allow_moves=not (is_capturing or self._held_for_graphs))
            if keep_alive is not None:
                return plan, keep_alive, is_capturing
        if is_capturing:
            raise RuntimeError("the model has changed; take one step before the capture")
        snapshot = ModelSnapshot()  # it holds the memory that the new plan reads
        return self._make_plan(model, snapshot, optimizer), snapshot, False

    def _make_plan(
        self, model: nn.Module, snapshot: ModelSnapshot, optimizer: OptimPlan | None
    ) -> ModelPlan:
        self._finish_transfer()
        _sharding.reshard(model)
        _deepspeed.refuse_stage_3(model)
        plan = ModelPlan(
            model, self._averages, self.rules, snapshot, self.device is not None, optimizer
        )
        self.counts.move_to(plan.device)
        if plan.streams is not (self._transfer and self._transfer.streams):
            self._transfer = Transfer(plan.streams) if plan.streams else None
        self._live_mode_dependent = modes.mode_dependent(model) if self.edited_by_train else []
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

    def _require_capturable(self, plan: ModelPlan) -> None:
        if plan.streams or plan.staging:
            raise RuntimeError("an average on another device cannot be updated in a CUDA graph")
        if self.edited_by_train:
            raise RuntimeError(
                f"train() edits {min(self.edited_by_train)}, and the replay of a CUDA graph "
                "cannot call train(); update the EMA outside the graph"
            )

    def _live_weights_unmerged(self, model: nn.Module) -> AbstractContextManager[object]:
        """Unmerges the live model's weights for the block, if its `eval()` has merged them."""
        is_known = self.plan is not None and self.plan.model is model
        if not self.edited_by_train or (
            is_known and all(module.training for module in self._live_mode_dependent)
        ):
            return nullcontext()
        with ExitStack() as stack:
            stack.enter_context(modes.exact_merged_weights(model, self.edited_by_train))
            stack.enter_context(modes.training_form(model, self.edited_by_train))
            return stack.pop_all()

    def _enter_training_form(self) -> None:
        if self.edited_by_train is not None and not self._forms:
            self._finish_transfer()
            with ExitStack() as stack:
                while self._unmerged_weights:
                    stack.enter_context(self._unmerged_weights.pop().restored_after_unmerging())
                self._forms = [modes.TrainingForm(average) for average in self._averages]

    def _leave_training_form(self) -> None:
        if self._forms and self.edited_by_train:
            self._unmerged_weights = [
                modes.UnmergedWeights(a, self.edited_by_train) for a in self._averages
            ]
        while self._forms:
            self._forms.pop().leave()

    def _prepare_for_use(self) -> None:
        """Makes the averages safe to use through a reference that bypasses `wait`.

        Eval-mode caches are rebuilt at once. Merging weights after every update would be too slow,
        and an offloaded update may still be running. In those two cases the averages' methods are
        intercepted, so that their next use calls `wait`.
        """
        if not (self.edited_by_train or (self._transfer and self._transfer.is_running)):
            self._leave_training_form()
        elif self._interceptions is None:
            wait = weakref.WeakMethod(self.wait)  # the averages must not keep the model alive
            modules = {module for average in self._averages for module in average.modules()}
            self._interceptions = ExitStack()
            for module in modules:
                self._interceptions.enter_context(intercept_use(module, lambda: wait()()))  # type: ignore[misc]

    def __del__(self) -> None:
        """Finishes a pending update, since the averages may outlive the EMA."""
        if vars(self).get("_interceptions") and not sys.is_finalizing():
            self.deferred = None
            self.wait()

    def _finish_transfer(self) -> None:
        """Waits for an offloaded update, and removes the interceptions of `_prepare_for_use`."""
        if interceptions := self._interceptions:
            self._interceptions = None
            interceptions.close()
        if self._transfer:
            self._transfer.wait()
