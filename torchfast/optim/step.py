"""An optimizer's step: `Stepper.step` does the work, and `whole_step` adds hooks and EMAs.

The kernels are reached through ops/optim/step.py and csrc/bindings/optim.h.
"""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchfast.common import _sharding
from torchfast.common._internals import call_uncompiled
from torchfast.common._signals import SignalsHeld
from torchfast.ops import backends, memory
from torchfast.ops.attached import AttachedEma, clear_scaler_attributes, discovery
from torchfast.ops.ema.update import EmaUpdate
from torchfast.ops.optim.record import NORM, StepOptions, counting_device, new_record
from torchfast.optim import internals, trainers
from torchfast.optim.cache import ParameterCache, entries_of
from torchfast.optim.hyperparameters import Hyperparameters
from torchfast.optim.options import ONLY_A_SHARD

_NO_UPDATE = EmaUpdate()


class Stepper:
    """Owns all that an optimizer keeps between steps, besides its groups and its state.

    Attributes:
        lock: Held during a step, hooks included.
        is_running: Whether a step is under way, so that a nested call is a `super().step()`.
        may_fuse: False if a hook or a subclass may edit the weights after the pass.
        has_written: Whether a step that may not fuse has written the weights.
        notified_listeners: The listeners of `discovery` that have seen this optimizer.
        awaits_scale: Whether a GradScaler was told that the next step would unscale.
        has_overflowed: Whether a GradScaler has checked the gradients, and no step has followed.
        unclipped_norm: The gradient norm of the next step, from a trainer that clips them first.
        knows_of_clipping: Whether a trainer that clips will give `unclipped_norm`.
        sees_only_a_shard: Whether other ranks step the other parameters.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_running = self.has_written = self.awaits_scale = self.has_overflowed = False
        self.sees_only_a_shard = self.knows_of_clipping = False
        self.notified_listeners: object = None
        self.unclipped_norm: Tensor | None = None
        self.cache: ParameterCache | None = None
        self.record: Tensor | None = None
        self.skip_flag: Tensor | None = None  # of the last step, if that could be skipped
        self.emas: list[AttachedEma] = []  # the EMAs that `step` must notify
        self.may_fuse = True
        self._checked_limit: object = math.inf
        self._settings: Hyperparameters | None = None
        self._norm_dtype: torch.dtype | None = None  # None if the last step took no norm
        self._held_for_graphs: list[object] = []  # keeps alive the memory that CUDA graphs use

    def step(self, optimizer: Any) -> None:
        # Validate. Whatever can fail does so before a weight, a moment or an average is written.
        if self._settings is None or not self._settings.refresh(optimizer):
            self._settings = Hyperparameters(optimizer)
        settings, cache = self._settings, self.cache
        is_capturing = type(self.record) is Tensor and backends.capturing(self.record.device)
        # A captured graph has the tensors' addresses built in, so they must not move.
        may_move = not (is_capturing or self._held_for_graphs)
        keep_alive = cache.check(optimizer, settings, may_move) if cache else None
        is_new = cache is None or keep_alive is None or cache.has_new_grads()
        if is_new or cache is None:
            cache, keep_alive = self._rebuild_cache(optimizer, settings, keep_alive)
        elif is_capturing:
            self._held_for_graphs.append((cache.kernels, keep_alive))
        options = self._options(optimizer, settings.options, cache)
        kernels: Any = cache.kernels
        step = kernels.validate(cache.gradients(), settings.rules, options)

        # Compute the norm, and decide on the parameters' device whether to clip or skip.
        kernels.take_norm(step)
        self._norm_dtype = cache.norm_dtype if options.has_norm else None
        self.skip_flag = skipped = kernels.skip_flag if options.may_skip else None

        # Write the counts, the weights and the first EMA's averages, all or none of them.
        emas = self.emas
        with emas[0].lock if emas else self.lock:
            fused = emas[0].prepare_update(kernels, skipped) if emas and self.may_fuse else None
            update, later = (fused, emas[1:]) if fused else (_NO_UPDATE, emas)
            cache.bump_versions(step.gradients)
            if step.table and update.is_native and self.may_fuse and not later:
                table, rest = update.tables[0], update.rest_table
                step.table.step(step.record, update.step, table, rest, update.counting)
            else:
                with SignalsHeld():
                    if fused:
                        emas[0].before_pass(fused)
                    kernels.write(step, update.step, update.tables)
                    self.has_written = True
                    if fused:
                        emas[0].after_pass(fused)
                    for ema in later:
                        ema.add_step(skipped)

        if cache.unstarted and not is_capturing:
            cache.remove_started_flags(settings.rules, may_synchronize=is_new)

    def _options(self, optimizer: Any, options: StepOptions, cache: ParameterCache) -> StepOptions:
        """Returns the clipping and skipping `options`, plus a GradScaler's scale and overflow flag.

        The flag is also set if a trainer has reported a gradient norm above the limit for skipping.
        Raises if a global norm is needed and only shards are visible, or if the scale was lost.
        """
        if options.has_norm and self.sees_only_a_shard:
            raise ValueError(ONLY_A_SHARD)
        if options.has_norm and cache.has_hidden_shards:
            raise TypeError(
                "FullyShardedDataParallel hides that its parameters are shards, so their global "
                "norm is unknown; use fully_shard, or neither clip nor skip by the norm"
            )
        if options.skip_norm is not self._checked_limit and not self.knows_of_clipping:
            trainers.refuse_clipping_before_skip(options.skip_norm)
            self._checked_limit = options.skip_norm
        scale, found = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        awaits_scale, self.awaits_scale = self.awaits_scale, False
        if awaits_scale and not isinstance(found, Tensor):
            raise RuntimeError(
                "a GradScaler cannot unscale float16 gradients, and has left its scale with a "
                "wrapper of the optimizer; call scaler.step(torchfast.optim.unwrap(optimizer))"
            )
        norm, self.unclipped_norm = self.unclipped_norm if options.skip_nonfinite else None, None
        if scale is None and found is None and norm is None:
            return options
        scale, found = (
            _sharding.local(t) if isinstance(t, Tensor) else None for t in (scale, found)
        )
        if norm is not None:
            is_too_large = (norm > options.skip_norm).float()
            found = is_too_large if found is None else found + is_too_large.to(found.device)
        return dataclasses.replace(options, grad_scale=scale, found_inf=found)

    def _rebuild_cache(
        self, optimizer: Optimizer, settings: Hyperparameters, keep_alive: object
    ) -> tuple[ParameterCache, object]:
        """Adds the parameters with a first gradient to the cache of the tensors that are stepped.

        `keep_alive` is the result of the cache's check; None means stale, and starts a new cache.
        Returns the cache, and an object that keeps its tensors alive.
        """
        cache, self.cache = self.cache if keep_alive is not None else None, None
        record = self.record if cache else new_record(_main_device(optimizer))
        assert record is not None
        if type(record) is Tensor and backends.capturing(record.device):
            raise RuntimeError(
                "the optimizer cannot build its tables while a CUDA graph is captured; take one "
                "step before the capture, with a gradient for each parameter that will have one. "
                "A step that a GradScaler skips counts only with capturable=True or fused=True"
            )
        # The old record stays if it can, since a graph may go on writing the norm there.
        old = self.record
        if (
            old is not None
            and old.device == record.device
            and all(map(memory.is_plain, (old, record)))
        ):
            record = old
        self.record = record
        cache = cache or ParameterCache(optimizer, settings, record)
        added = cache.add_params(settings.rules)
        self.cache = cache
        return cache, (keep_alive, added)

    def grad_norm(self, clips_or_skips: bool) -> Tensor | None:
        if self.has_overflowed:
            return torch.full((), math.inf, device=self._device()) if clips_or_skips else None
        if self.record is None or self._norm_dtype is None:
            return None
        return self.record[NORM].to(self._norm_dtype, copy=True)

    def grad_norms(self) -> Tensor | None:
        if self.cache is None or self._norm_dtype is None:
            return None
        norms = self.cache.gradient_norms()
        return norms.fill_(math.nan) if self.has_overflowed else norms

    def skipped(self) -> Tensor:
        if self.has_overflowed or self.skip_flag is None:
            return torch.full((), self.has_overflowed, device=self._device())
        return self.skip_flag != 0

    def is_capturing(self) -> bool:
        return type(self.record) is Tensor and backends.capturing(self.record.device)

    def _device(self) -> torch.device:
        return backends.CPU if self.record is None else self.record.device


def _main_device(optimizer: Optimizer) -> torch.device:
    """Returns the device for the tensor that holds a step's gradient norm and skip flag.

    That is a GPU if any parameter is on one, else the CPU, else meta.
    """
    parameters = (_sharding.local(entry.parameter) for entry in entries_of(optimizer))
    devices = dict.fromkeys(map(counting_device, parameters))
    return min(devices, key=lambda d: ("cuda", "cpu", "meta").index(d.type), default=backends.CPU)


def whole_step(step: Callable[..., Any], is_overridden: bool = False) -> Callable[..., Any]:
    """Wraps a `step` method, in place of torch's wrapper.

    Only the outermost call runs the hooks and notifies the EMAs, so a subclass's `super().step()`
    counts once. Even if the step raises, pending EMA updates run and the loss scale is removed.
    """

    def step_then_notify(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Notifies the EMAs only after the step, which may be a subclass's and edit the weights."""
        stepper = optimizer._stepper
        emas, stepper.emas = stepper.emas, []
        stepper.may_fuse = stepper.has_written = False
        try:
            loss = step(optimizer, *args, **kwargs)
            if not stepper.has_written:
                stepper.has_written, stepper.skip_flag = True, None
            return loss
        finally:
            for ema in emas if stepper.has_written else ():
                ema.add_step(stepper.skip_flag)

    with_hooks = {each: Optimizer.profile_hook_step(each) for each in (step, step_then_notify)}

    def run(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stepper, emas = optimizer._stepper, []
        with stepper.lock:
            if stepper.is_running:
                return step(optimizer, *args, **kwargs)
            is_plain = type(optimizer).step is wrapper and not is_overridden
            inner = (
                step
                if is_plain and not optimizer.defaults.get("differentiable")
                else step_then_notify
            )
            try:
                stepper.is_running, stepper.has_overflowed = True, False
                if stepper.notified_listeners is not discovery.listeners:
                    stepper.notified_listeners = discovery.listeners
                    discovery(optimizer, args, kwargs)
                for ema in optimizer._attached_emas:
                    if ema.begin_step(optimizer):
                        emas.append(ema)
                is_observed, has_post_hooks = internals.hooks_of(optimizer)
                stepper.emas, stepper.may_fuse = emas, not has_post_hooks
                return (with_hooks[inner] if is_observed else inner)(optimizer, *args, **kwargs)
            finally:
                stepper.is_running, stepper.emas = False, []
                for ema in emas:
                    ema.finish_step()

    @functools.wraps(step)
    def wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return call_uncompiled(run, optimizer, args, kwargs)  # the compiler cannot trace it
        except BaseException:
            clear_scaler_attributes(optimizer)
            raise

    vars(wrapper)["hooked"] = True  # so torch does not wrap it again
    return wrapper
