"""Validates and creates a parameter's optimizer state, and converts it to the form a step needs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _sharding, _text
from torchfast.ops import memory
from torchfast.ops.optim.moments import PACKED_KEY, PACKED_PREFIX, MomentFormat, compute_dtype
from torchfast.ops.optim.muon import normuon
from torchfast.ops.optim.record import counting_device
from torchfast.ops.optim.rules import Adam, Muon, Rule
from torchfast.ops.optim.walk import can_step_rows, is_rounded_stochastically
from torchfast.optim.conversion import converted

STEP = "step"
# A flag that is 0 until new moments have seen a gradient: see `History.started`. It stays in the
# state only while the host cannot know its value, as after a first step that a GPU has skipped.
STARTED = "started"
ROWS = normuon.KEY


def new_count(parameter: Tensor, value: float | Tensor = 0) -> Tensor:
    device = counting_device(_sharding.local(parameter))
    if isinstance(value, Tensor):
        return _sharding.local(value).detach().reshape(()).to(device, torch.float32, copy=True)
    return torch.full((), value, dtype=torch.float32, device=device)


def normalizes_rows(rule: Any) -> bool:
    return isinstance(rule, Muon) and rule.matrices.normuon_beta is not None


def require_fit(
    state: Mapping[str, Any], keys: Sequence[str], rule: Rule, parameter: Tensor, name: str
) -> None:
    """Raises unless the step count and the moments under `keys` match the parameter."""
    present = {key for key, value in state.items() if value is not None}
    if any(str(key).startswith(PACKED_PREFIX) for key in present):
        _require_packed_words(state, present, rule, name)
        present, keys = present.union(Adam.moments), (*keys, PACKED_KEY)
    missing = [key for key in (STEP, *rule.moments) if key not in present]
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
    if isinstance(rule, Muon) and normalizes_rows(rule) and ROWS in present:
        shape = normuon.state_shape(parameter.shape, rule.matrices)
        if getattr(state[ROWS], "shape", None) != shape:
            raise ValueError(f"{ROWS} of {name} must be a tensor of shape {tuple(shape)}")
    count = state.get(STEP, 0)
    if not (count.numel() == 1 if isinstance(count, Tensor) else isinstance(count, int | float)):
        raise ValueError(f"the step count of {name} must be one number, not {count!r}")


def _require_packed_words(
    state: Mapping[str, Any], present: set[str], rule: Rule, name: str
) -> None:
    if PACKED_KEY not in present:
        raise ValueError(f"the moments of {name} were packed by a newer version of torchfast")
    if not isinstance(rule, Adam):
        raise ValueError(f"the state of {name} is one of Adam, and not of {type(rule).__name__}")
    if len(beside := present.intersection(Adam.moments)) == 1:
        raise ValueError(
            f"the state of {name} has both {PACKED_KEY} and {min(beside)}. To replace packed "
            "moments, give it exp_avg and exp_avg_sq; to reset them, fill them with zeros"
        )
    dtype = getattr(state[PACKED_KEY], "dtype", torch.bfloat16)
    if dtype not in (torch.bfloat16, torch.float32, torch.float64):  # these hold each word exactly
        raise ValueError(f"{PACKED_KEY} of {name} was cast to {dtype}, which has destroyed it")


def require_steppable(state: Mapping[str, Any], rule: Rule, parameter: Tensor, name: str) -> None:
    memory.require_readable(weights := _sharding.local(parameter), name)
    if memory.overlaps_itself(weights):
        raise ValueError(f"{name} is expanded: its elements share memory. Clone it")
    require_fit(state, rule.moments, rule, parameter, name)


def keys_to_make(
    state: Mapping[str, Any], rule: Rule, format: MomentFormat, parameter: Tensor
) -> list[str]:
    """Returns the keys of a parameter's optimizer `state` that must be made before a step.

    They are missing, or have the wrong dtype, device or layout for the update `rule` and the
    storage `format` of the moments.
    """
    counts = rule.needs_step_count or is_rounded_stochastically(parameter, format) or STEP in state
    counters = [STEP] * counts + [STARTED] * (STARTED in state)
    keys = [key for key in counters if not _is_count_for(state.get(key), parameter)]
    keys += [ROWS] * (normalizes_rows(rule) and not _are_rows_for(state.get(ROWS), parameter))
    stored = format.keys(rule.moments)
    if PACKED_KEY in state and not state.keys().isdisjoint(rule.moments):  # torch's keys win
        return [*keys, *stored]
    return keys + [k for k in stored if not _is_moment_for(state.get(k), rule, format, parameter)]


def complete_(
    table: dict[Tensor, Any], rule: Rule, format: MomentFormat, parameter: Tensor
) -> None:
    """Creates or converts the optimizer state that `parameter` needs for a step, in place.

    `table` is `optimizer.state`, `rule` the update rule, and `format` how the moments are stored.
    If this fails, the state is unchanged.
    """
    state, entries = table.get(parameter, {}), {}
    if not (keys := keys_to_make(state, rule, format, parameter)):
        return
    old = converted(state, rule.moments, format, parameter)
    for key in keys:
        if key in (STEP, STARTED):
            entries[key] = new_count(parameter, state.get(key, 0))
            continue
        if key == ROWS and isinstance(rule, Muon):
            entries[key] = rows = normuon.new_state(parameter, rule.matrices)
            if state.get(key) is not None:
                _sharding.local(rows).copy_(
                    _sharding.local(_sharding.placed_like(rows, state[key]))
                )
            continue
        entries[key] = _made_moment(old.get(key), rule, format, parameter)
        if key not in old and rule.needs_started_flag:
            entries[STARTED] = new_count(parameter)
    table[parameter].update(entries)
    for key in {*rule.moments, PACKED_KEY}.difference(format.keys(rule.moments)):
        table[parameter].pop(key, None)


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


def _are_rows_for(rows: Tensor | None, parameter: Tensor) -> bool:
    if rows is None or _sharding.is_sharded(rows) != _sharding.is_sharded(parameter):
        return False
    weights, own = _sharding.local(parameter), _sharding.local(rows)
    return (own.device, own.dtype) == (
        weights.device,
        compute_dtype(weights),
    ) and own.is_contiguous()


def _is_moment_for(
    moment: Tensor | None, rule: Rule, format: MomentFormat, parameter: Tensor
) -> bool:
    """Whether a moment suits the parameter, and its gradient if it has one."""
    if moment is None or _sharding.placement(moment) != _sharding.placement(parameter):
        return False
    gradient = parameter.grad
    by_rows = gradient is not None and can_step_rows(parameter, gradient, rule)
    if gradient is not None and moment.is_sparse != by_rows:
        return False
    if gradient is not None and by_rows and moment.sparse_dim() != gradient.sparse_dim():
        return False
    return format.is_stored_for(_sharding.local(moment), _sharding.local(parameter))


def _made_moment(old: Tensor | None, rule: Rule, format: MomentFormat, parameter: Tensor) -> Tensor:
    """Returns a moment tensor, such as `exp_avg`, with the layout and sharding `parameter` needs.

    It holds the values of `old`, which is already in the storage `format`, or zeros if that is
    None.
    """
    gradient, dtype = parameter.grad, format.dtype(parameter)
    old = old.to_dense() if old is not None and old.is_sparse else old
    if gradient is not None and can_step_rows(parameter, gradient, rule):
        if old is None:
            return torch.zeros_like(gradient, dtype=dtype)
        return old.to_sparse(gradient.sparse_dim())
    if old is None:
        return torch.zeros_like(parameter, dtype=dtype)
    old = _sharding.placed_like(parameter, old)
    if format.is_stored_for(_sharding.local(old), _sharding.local(parameter)):
        return old
    moment = torch.zeros_like(parameter, dtype=dtype)
    _sharding.local(moment).copy_(_sharding.local(old))
    return moment
