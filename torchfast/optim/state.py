"""A parameter's optimizer state: checked, and brought into the form that the kernels need."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _sharding
from torchfast.ops import memory
from torchfast.ops.optim.walk import counting_device


def moment_dtype(parameter: Tensor) -> torch.dtype:
    """The moments are at least float32, because 16 bits would round small updates away."""
    return torch.promote_types(parameter.dtype, torch.float32)


def new_moment(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, dtype=moment_dtype(parameter))


def new_count(parameter: Tensor, value: float = 0) -> Tensor:
    device = counting_device(_sharding.local(parameter))
    return torch.full((), value, dtype=torch.float32, device=device)


def require_fit(
    state: Mapping[str, Any], keys: Sequence[str], parameter: Tensor, name: str
) -> None:
    """Raises unless the step count and the moments under `keys` match the parameter."""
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
    count = state.get("step", 0)
    if not (count.numel() == 1 if isinstance(count, Tensor) else isinstance(count, int | float)):
        raise ValueError(f"the step count of {name} must be one number, not {count!r}")


def conform_(state: dict[str, Any], keys: Sequence[str], parameter: Tensor) -> None:
    """Replaces each entry that has another dtype, device or layout than the parameter calls for."""
    weights = _sharding.local(parameter)
    for key in keys:
        if (moment := state.get(key)) is None:
            continue
        moment = _sharding.placed_like(parameter, moment.to_dense() if moment.is_sparse else moment)
        own = _sharding.local(moment)
        if own.dtype != moment_dtype(parameter) or not _has_layout_of(own, weights):
            moment = new_moment(parameter)
            _sharding.local(moment).copy_(own)
        state[key] = moment
    if (count := state.get("step")) is not None:
        wanted = torch.float32, counting_device(weights), ()
        if not memory.is_plain(count) or (count.dtype, count.device, count.shape) != wanted:
            state["step"] = new_count(parameter, float(count))


def _has_layout_of(moment: Tensor, weights: Tensor) -> bool:
    if not (memory.is_plain(moment) and memory.is_plain(weights)):
        return moment.device == weights.device
    strides = torch.empty_like(weights, device="meta").stride()
    return moment.device == weights.device and moment.stride() == strides and not moment.is_conj()
