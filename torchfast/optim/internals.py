"""Wraps the private torch APIs that the optimizers need."""

import sys
import traceback
from itertools import islice
from typing import Any

import torch

from torchfast.common._internals import is_called_from
from torchfast.ops.attached import GlobalStepHook, discovery

_torch = sys.modules[torch.optim.Optimizer.__module__]
_is_profiling = torch.autograd._profiler_enabled


def hooks_of(optimizer: torch.optim.Optimizer) -> tuple[bool, bool]:
    """Returns whether step hooks or the profiler are active, and whether there is a post-hook."""
    has_post_hooks = bool(
        optimizer._optimizer_step_post_hooks or _torch._global_optimizer_post_hooks
    )
    shared = _torch._global_optimizer_pre_hooks.values()
    has_pre_hooks = optimizer._optimizer_step_pre_hooks or len(shared) > (discovery in shared)
    return bool(has_post_hooks or has_pre_hooks or _is_profiling()), has_post_hooks


def has_user_hooks(optimizer: torch.optim.Optimizer) -> bool:
    hooks = (
        *optimizer._optimizer_step_pre_hooks.values(),
        *_torch._global_optimizer_pre_hooks.values(),
    )
    return hooks_of(optimizer)[1] or any(type(hook) is not GlobalStepHook for hook in hooks)


def is_asked_by_scaler() -> bool:
    """True if `GradScaler.step` called this function's caller, directly or through a wrapper."""
    frames = islice(traceback.walk_stack(sys._getframe(2)), 4)
    return any(frame.f_code is torch.amp.GradScaler.step.__code__ for frame, _ in frames)


def without_hooks(step: Any) -> Any:
    """The `step` of one of torch's classes, without the wrapper that runs the hooks."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def is_built_for_a_shard() -> bool:
    """Whether the optimizer under construction gets only this rank's share of the parameters."""
    return is_called_from(
        "torch.distributed.optim.zero_redundancy_optimizer", "fairscale.optim.oss"
    )


def is_saved_by_distributed_checkpoint() -> bool:
    return is_called_from("_get_optim_state_dict")


def is_loaded_by_distributed_checkpoint() -> bool:
    return is_called_from("_load_optim_state_dict")
