"""A parameter's optimizer state: checked, created, and brought into the form that a step needs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _sharding, _text
from torchfast.ops import memory
from torchfast.ops.optim.moments import is_stored_for, new_moment, new_sparse_moment, wide_dtype
from torchfast.ops.optim.record import counting_device
from torchfast.ops.optim.rules import Rule
from torchfast.ops.optim.walk import can_step_rows

STEP = "step"
# A flag that is 0 until new moments have seen a gradient: see `History.started`. It is in the state
# only while the host does not know that, which is after a first step that a GPU has skipped.
STARTED = "started"


def new_count(parameter: Tensor, value: float | Tensor = 0) -> Tensor:
    device = counting_device(_sharding.local(parameter))
    if isinstance(value, Tensor):
        return _sharding.local(value).detach().reshape(()).to(device, torch.float32, copy=True)
    return torch.full((), value, dtype=torch.float32, device=device)


def require_fit(
    state: Mapping[str, Any], keys: Sequence[str], rule: Rule, parameter: Tensor, name: str
) -> None:
    """Raises unless the step count and the moments under `keys` match the parameter."""
    missing = [key for key in (STEP, *rule.moments) if state.get(key) is None]
    if state and missing and rule.needs_step_count:  # fresh moments would not suit an old count
        raise ValueError(f"the state of {name} lacks {_text.some(missing)}")
    for key in keys:
        if (moment := state.get(key)) is None:
            continue
        if not isinstance(moment, Tensor):
            raise TypeError(f"{key} of {name} must be a tensor, not {type(moment).__name__}")
        if moment.shape != parameter.shape or moment.is_complex() != parameter.is_complex():
            raise ValueError(
                f"{key} of {name} is {moment.dtype} of shape {tuple(moment.shape)}, but the "
                f"parameter is {parameter.dtype} of shape {tuple(parameter.shape)}"
            )
        if not moment.is_sparse:
            memory.require_readable(_sharding.local(moment), f"{key} of {name}")
    count = state.get(STEP, 0)
    if not (count.numel() == 1 if isinstance(count, Tensor) else isinstance(count, int | float)):
        raise ValueError(f"the step count of {name} must be one number, not {count!r}")


def require_steppable(state: Mapping[str, Any], rule: Rule, parameter: Tensor, name: str) -> None:
    memory.require_readable(weights := _sharding.local(parameter), name)
    if memory.overlaps_itself(weights):
        raise ValueError(f"{name} is expanded: its elements share memory. Clone it")
    require_fit(state, rule.moments, rule, parameter, name)


def keys_to_make(state: Mapping[str, Any], rule: Rule, parameter: Tensor) -> list[str]:
    """The entries that are missing, or that have another dtype, device or layout than they need."""
    # The count also seeds the stochastic rounding of bfloat16 weights.
    counts = rule.needs_step_count or parameter.dtype == torch.bfloat16 or STEP in state
    counters = [STEP] * counts + [STARTED] * (STARTED in state)
    keys = [key for key in counters if not _is_count_for(state.get(key), parameter)]
    return keys + [k for k in rule.moments if not is_moment_for(state.get(k), rule, parameter)]


def made_entries(state: Mapping[str, Any], rule: Rule, parameter: Tensor) -> dict[str, Tensor]:
    """New entries for `keys_to_make`. If an allocation fails, the state is as it was."""
    entries = {}
    for key in keys_to_make(state, rule, parameter):
        if key in (STEP, STARTED):
            entries[key] = new_count(parameter, state.get(key, 0))
            continue
        entries[key] = _made_moment(state.get(key), rule, parameter)
        if state.get(key) is None and rule.needs_started_flag:
            entries[STARTED] = new_count(parameter)
    return entries


def _is_count_for(count: Any, parameter: Tensor) -> bool:
    weights = _sharding.local(parameter)
    return (
        isinstance(count, Tensor)
        and (
            memory.is_plain(count) or not (memory.is_plain(weights) or _sharding.is_sharded(count))
        )
        and (count.dtype, count.device, count.shape)
        == (torch.float32, counting_device(weights), ())
    )


def is_moment_for(moment: Tensor | None, rule: Rule, parameter: Tensor) -> bool:
    """Whether a moment suits the parameter, and its gradient if it has one."""
    if moment is None or _sharding.placement(moment) != _sharding.placement(parameter):
        return False
    gradient = parameter.grad
    by_rows = gradient is not None and can_step_rows(parameter, gradient, rule)
    if gradient is not None and moment.is_sparse != by_rows:
        return False
    if gradient is not None and by_rows and moment.sparse_dim() != gradient.sparse_dim():
        return False
    return is_stored_for(_sharding.local(moment), _sharding.local(parameter))


def _made_moment(old: Tensor | None, rule: Rule, parameter: Tensor) -> Tensor:
    gradient = parameter.grad
    old = old.to_dense() if old is not None and old.is_sparse else old
    if gradient is not None and can_step_rows(parameter, gradient, rule):
        if old is None:
            return new_sparse_moment(parameter, gradient)
        return old.to(parameter.device, wide_dtype(parameter)).to_sparse(gradient.sparse_dim())
    if old is None:
        return new_moment(parameter)
    old = _sharding.placed_like(parameter, old)
    if is_stored_for(_sharding.local(old), _sharding.local(parameter)):
        return old
    moment = new_moment(parameter)
    _sharding.local(moment).copy_(_sharding.local(old))
    return moment
