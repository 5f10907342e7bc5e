"""Runs an EMA's updates, and makes every read of an average wait for them.

An update goes from `Engine` to ops/ema/update.py, csrc/bindings/device.h and the kernel.
"""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfast.common import _deepspeed, _sharding
from torchfast.common._signals import SignalsHeld
from torchfast.common._wrappers import require_module
from torchfast.ema.cache import ModelCache
from torchfast.ema.conform import copy_from_model_, move, separate_mirrors
from torchfast.ema.counts import UpdateCounts
from torchfast.ema.internals import intercept_use
from torchfast.ema.offload import Transfer
from torchfast.ema.rules import TensorRules
from torchfast.ema.slots import slots_of
from torchfast.ema.timing import Timing
from torchfast.ema.unusual.attributes import copy_extra_state
from torchfast.ema.unusual.forms import AverageForms
from torchfast.ops import backends
from torchfast.ops.change_detection import ModelSnapshot
from torchfast.ops.ema.blend import EmaStep
from torchfast.ops.ema.progress import NONFINITE, Clock
from torchfast.ops.ema.update import Counting, EmaUpdate, Tables
from torchfast.ops.memory import is_plain


class PendingUpdate(NamedTuple):
    """An update that is due, but must wait for a hook, a subclass or another optimizer."""

    skipped: Tensor | None  # nonzero if the optimizer has skipped its step
    from_optimizer: bool  # if true, the weights will not change before the next optimizer step
    override: Callable[[], None] | None  # the EMA's `update`, if that is overridden


class Engine:
    """Runs the updates of a ModelEMA, and holds its averages, the averaged copies of the model.

    `update` launches an update, and `wait` finishes it. Every read of an average waits first.

    Attributes:
        device: Where the user has asked for the averages to be, if anywhere.
        pending_update: The update that is due but not yet launched, if any.
        unloaded: The names of the tensors that a loaded state lacked. They take the model's values
            until the next update.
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
        self.timing, self.counts, self.skip_nonfinite = timing, counts, skip_nonfinite
        self.forms, self.device = AverageForms(averages), device
        self.rules = rules.without_sharing(self.forms.edited or ())
        for average in averages:
            separate_mirrors(average, self.rules)

        self.lock = threading.RLock()
        self.is_applied = self._has_warned_of_devices = self._is_extra_state_old = False
        self.pending_update: PendingUpdate | None = None
        self.unloaded: Collection[str] = ()
        self.cache: ModelCache | None = None
        self.last_model: nn.Module | None = None
        self._averages = averages
        self._transfer: Transfer | None = None
        self._interceptions: ExitStack | None = None
        self._held_for_graphs: list[object] = []  # keeps alive the memory that CUDA graphs use

    def begin(self, model: nn.Module) -> None:
        """Puts a new EMA's modules into eval mode, and pairs their tensors with `model`'s."""
        self.forms.begin()
        with self.weights(), self.forms.live_weights_unmerged(model):
            self._rebuild_cache(model, ModelSnapshot())

    def update(
        self, model: nn.Module | None, skipped: Tensor | None = None, from_optimizer: bool = False
    ) -> None:
        """Counts an EMA update and launches it, from `model` or, for None, from the last one given.

        A nonzero `skipped` cancels the update, and `from_optimizer` promises that the weights will
        not change before the next optimizer step. While the cache of the model's tensors is valid,
        this does not synchronize.
        """
        with self.lock:
            if self.forms.edited is None:
                update = self.prepare(model, skipped, from_optimizer)
                if update.is_native and update.rest_table:
                    return update.rest_table.update(update.step, False, update.counting)
                return self._write(update)
            self.refuse_while_applied()
            self._enter_training_form()
            try:
                with self.forms.live_weights_unmerged(self.model_or_last(model)):
                    self._write(self.prepare(model, skipped, from_optimizer))
            finally:
                self._prepare_for_use()

    def _write(self, update: EmaUpdate) -> None:
        with SignalsHeld():
            self.before_pass(update)
            self.after_pass(update)

    def make_pending_update(self) -> None:
        with self.lock:
            if self.pending_update is not None:
                with SignalsHeld():
                    skipped, from_optimizer, override = self.pending_update
                    self.pending_update = None
                    if override is None:
                        self.update(None, skipped, from_optimizer)
                    elif skipped is None or not skipped:
                        override()

    def prepare(
        self,
        model: nn.Module | None,
        skipped: Tensor | None,
        from_optimizer: bool,
        fused: Any = None,
    ) -> EmaUpdate:
        """Validates an EMA update from `model` and returns it, without applying it yet.

        The caller holds `lock`.

        Args:
            model: The model that is being trained, or None for the last one given.
            skipped: If given, nonzero if the optimizer skipped its step, which cancels the update.
            from_optimizer: Whether the weights stay unchanged until the next optimizer step.
            fused: The kernels of an optimizer that should update the EMA within its own step.
        """
        if self.is_applied:
            self.refuse_while_applied()
        if self._transfer:
            self._transfer.before_weights_change()
        model = self.last_model if model is None else model
        if model is None or model is not self.last_model:
            model = self.model_or_last(model)
        if "named_modules" in model.__dict__:  # another EMA's average: see `intercept_use`
            model.named_modules()
        cache, keep_alive = self.cache, None
        is_capturing = cache is not None and backends.capturing(cache.device)
        if cache is not None:
            # A captured graph has the tensors' addresses built in, so they must not move.
            may_move = not (is_capturing or self._held_for_graphs)
            keep_alive = cache.check(model, self._averages, may_move)
        if cache is None or keep_alive is None:
            if is_capturing:
                raise RuntimeError(
                    "the model has changed, and the EMA cannot adapt to it while a CUDA graph is "
                    "captured; take one step before the capture"
                )
            cache = self._rebuild_cache(model, keep_alive := ModelSnapshot())
        if self.unloaded:
            copy_from_model_(self.unloaded, model, self._averages, self.rules)
            self.unloaded = ()

        tables: Tables = (None,)
        rest = cache.kernels
        if fused is not None and not cache.is_elsewhere:
            _, tables, rest = cache.divide(fused, is_capturing)
        if is_capturing:
            self._hold_for_graph(cache, keep_alive)
        counting, step, is_native = self._decide(cache, skipped, is_capturing)
        self._is_extra_state_old = bool(cache.with_extra_state)
        is_native = is_native and cache.is_one_table and self.forms.edited is None
        is_native = is_native and (fused is None or fused.record.device == cache.device)
        if step is None:
            return EmaUpdate(counting, is_native=is_native)
        cache.bump_versions()
        table = rest.native[0][1] if is_native and rest.native else None
        return EmaUpdate(counting, step, tables, rest, is_native, table, keep_alive, from_optimizer)

    def _decide(
        self, cache: ModelCache, skipped: Tensor | None, is_capturing: bool
    ) -> tuple[Counting | None, EmaStep | None, bool]:
        """Decides whether the next EMA update counts, and with which decays it moves the averages.

        It returns the change to the update counts, the `EmaStep` (None if nothing moves), and
        whether native code can apply that change. During a CUDA graph capture, or if the decision
        depends on a GPU value such as the optimizer's `skipped` flag, it is left to a kernel where
        possible, so that nothing synchronizes.
        """
        counts, timing, is_stochastic = self.counts, self.timing, self.rules.dtype is torch.bfloat16
        depends_on_device = skipped is not None or self.skip_nonfinite or counts.on_device
        if is_capturing or (
            depends_on_device and cache.can_decide_on_device and timing.takes_tensors
        ):
            clock, progress = timing.clock(counts.host_updates, is_stochastic), counts.progress
            if self.skip_nonfinite:
                self._scan(cache, clock)
            counts.on_device = True
            skip = None if skipped is None else skipped.to(progress.device, torch.float32)
            step = EmaStep((), 0 if is_stochastic else -1, progress)
            return Counting(counts, clock=clock, skip=skip), step, bool(clock.formulas)

        # Not a fake tensor.
        if skipped is not None and is_plain(_sharding.local(skipped)) and skipped:
            return None, None, True
        done, skips = (
            counts.read() if counts.on_device else (counts.host_updates, counts.host_skipped)
        )
        weights = timing.weights(done + 1)
        if weights and self.skip_nonfinite:
            cache.staging.fetch()
            if self._scan(cache, Clock()):
                counts.progress[NONFINITE].zero_()
                return Counting(counts, done, skips + 1), None, False
        moves = EmaStep(weights, done + 1 if is_stochastic else -1) if weights else None
        return Counting(counts, done + 1, skips), moves, not counts.on_device

    def _scan(self, cache: ModelCache, clock: Clock) -> Tensor:
        """Returns a flag tensor that is nonzero if a weight of the model is inf or NaN on any rank.

        `cache` lists the weights, and `clock` is the EMA's timing in the form that the kernels
        take.
        """
        for kernels in (cache.late_kernels, cache.kernels):
            kernels.scan(self.counts.progress, clock)
        _sharding.all_reduce_(flag := self.counts.progress[NONFINITE], cache.process_groups, "MAX")
        return flag

    def before_pass(self, update: EmaUpdate) -> None:
        if update.counting:
            self._enter_training_form()
            self.counts.count(update.counting, self.timing.decays)

    def after_pass(self, update: EmaUpdate) -> None:
        """Updates the averages that no fused optimizer step has updated."""
        if update.rest and (cache := self.cache):
            if not self.skip_nonfinite:  # otherwise the scan has fetched the weights
                cache.staging.fetch()
            update.rest.update(update.step)
            if self._transfer:
                may_overlap = update.from_optimizer and not self.forms.edited
                read_late = cache.read_late if may_overlap else {}
                self._transfer.start(cache.late_kernels, update.step, update.keep_alive, read_late)
                if not update.from_optimizer:  # the caller may read the average next, by any means
                    self._transfer.wait()
        self._prepare_for_use()

    def wait(self) -> list[nn.Module]:
        """Finishes any pending update, and returns the averages, ready for a forward pass."""
        is_behind = self.pending_update or self._is_extra_state_old or self.unloaded
        if is_behind or self._interceptions or self._held_for_graphs:
            with self.lock:
                self._catch_up()
                if self._held_for_graphs:  # a graph replay may have made eval-mode caches stale
                    self._enter_training_form()
                self.forms.leave_training_form()
        return self._averages

    @contextmanager
    def weights(self) -> Iterator[list[nn.Module]]:
        """Finishes any pending update, and yields the EMA modules for saving, loading or copying.

        During the block, submodules that override `train()` are as in training mode, so that
        weights which `eval()` merges, such as a LoRA's, are unmerged.
        """
        with self.lock:
            self._catch_up()
            self._enter_training_form()
            try:
                yield self._averages
            finally:
                self._prepare_for_use()

    def _catch_up(self) -> None:
        self.make_pending_update()
        self._complete_update()
        if self._is_extra_state_old and self.cache:
            copy_extra_state(self.cache.with_extra_state)
            self._is_extra_state_old = False
        if self.unloaded and self.last_model is not None and not self.is_applied:
            copy_from_model_(self.unloaded, self.last_model, self._averages, self.rules)

    def read_counts(self) -> tuple[int, int]:
        """The numbers of updates and of skipped updates."""
        self.make_pending_update()
        return self.counts.read()

    def move_to(self, device: torch.device) -> None:
        with self.weights(), torch.inference_mode(False):
            live = slots_of(self.cache.model) if self.cache else {}
            for average in self._averages:
                move(average, device, self.rules, live)
            if self.cache:  # averages that were on the CPU already may now count as offloaded
                self.cache.is_stale = True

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

    def _hold_for_graph(self, cache: ModelCache, keep_alive: object) -> None:
        if cache.is_elsewhere:
            raise RuntimeError("an average on another device cannot be updated in a CUDA graph")
        if self.forms.edited:
            raise RuntimeError(
                f"train() edits {min(self.forms.edited)}, and the replay of a CUDA graph "
                "cannot call train(); update the EMA outside the graph"
            )
        self._held_for_graphs.append((cache, cache.division, keep_alive, self.counts.progress))

    def _rebuild_cache(self, model: nn.Module, snapshot: ModelSnapshot) -> ModelCache:
        """Pairs the tensors of `model` with the EMA's anew, and stores and returns that cache.

        `snapshot` collects the tensors that are read, to keep them alive and to detect changes.
        """
        self._complete_update()
        _sharding.reshard(model)
        _sharding.refuse_fsdp1(model)
        _deepspeed.refuse_stage_3(model)
        cache = ModelCache(model, self._averages, self.rules, snapshot, self.device is not None)
        self.counts.move_to(cache.device)
        if cache.streams is not (self._transfer and self._transfer.streams):
            self._transfer = Transfer(cache.streams) if cache.streams else None
        self.forms.remember_live_model(model)
        self.cache, self.last_model = cache, model
        if cache.device_mismatch and self.device is None and not self._has_warned_of_devices:
            self._has_warned_of_devices = True
            there, here = cache.device_mismatch
            warnings.warn(
                f"the model is on {there}, but its average is still on {here}, so each update "
                f'copies all weights and synchronizes. Call ema.to("{there}") to move the '
                f'average, or ema.to("{here}") to keep it there on purpose',
                RuntimeWarning,
                stacklevel=2,
            )
        return cache

    def _enter_training_form(self) -> None:
        if self.forms.must_switch_to_write:
            self._complete_update()
            self.forms.enter_training_form()

    def _prepare_for_use(self) -> None:
        """Makes the EMA modules safe to run for a user who holds a direct reference to one.

        Submodules that override `train()` return to eval mode at once, which rebuilds their caches.
        If that would merge weights, which is too slow after every update, or if an offloaded update
        is still running, the modules' methods are instead patched to call `wait` at their next use.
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
        """Waits for a running update of an offloaded EMA, and unpatches the EMA modules' methods.

        `_prepare_for_use` patches those methods so that their next use waits for the update.
        """
        if interceptions := self._interceptions:
            self._interceptions = None
            interceptions.close()
        if self._transfer:
            self._transfer.wait()

    def __del__(self) -> None:
        """Finishes a pending update, since the averages may outlive the EMA."""
        if vars(self).get("_interceptions") and not sys.is_finalizing():
            self.pending_update = None
            self.wait()
