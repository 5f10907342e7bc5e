"""The private parts of torch that the optimizers need."""

import sys
from typing import Any

import torch

from torchfast.common._internals import is_called_from

_torch = sys.modules[torch.optim.Optimizer.__module__]
_is_profiling = torch.autograd._profiler_enabled


def has_post_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_post_hooks or _torch._global_optimizer_post_hooks)


def has_user_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """An offloaded EMA has a global hook, which does not count."""
    hooks = (
        *optimizer._optimizer_step_pre_hooks.values(),
        *_torch._global_optimizer_pre_hooks.values(),
    )
    homes = (str(getattr(hook, "__module__", "")) for hook in hooks)
    return has_post_hooks(optimizer) or any(not home.startswith("torchfast.") for home in homes)


def is_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether torch's wrapper of `step` has anything to do: a hook to run, or a profile to mark."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _torch._global_optimizer_pre_hooks
        or _torch._global_optimizer_post_hooks
        or _is_profiling()
    )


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
