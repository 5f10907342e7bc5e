"""Converts one parameter's moments from one storage format to another."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _sharding
from torchfast.ops.optim.moments import PACKED, PACKED_KEY, MomentFormat
from torchfast.ops.optim.rules import Adam
from torchfast.ops.rounding import convert

_SLICE = 1 << 20  # the elements converted at a time, since each takes 48 bytes of temporaries


def converted(
    state: Mapping[str, Any], names: Sequence[str], format: MomentFormat, parameter: Tensor
) -> dict[str, Tensor]:
    """Returns the moments `names` of one parameter's optimizer `state`, stored as `format`.

    They are rounded to nearest and on the parameter's device; a tensor that needs no change is
    returned as it is. Moments under torch's keys, such as `exp_avg`, take precedence over a packed
    tensor of both moments, since they were put there to replace it.
    """
    device, dtype = parameter.device, format.dtype(parameter)
    moments = {name: state[name] for name in names if state.get(name) is not None}
    if state.get(PACKED_KEY) is not None and not moments:
        words = state[PACKED_KEY].to(device, torch.bfloat16)
        if format is PACKED:
            return {PACKED_KEY: words}
        moments = unpacked(words, dtype)
    elif format is PACKED and moments:
        return {PACKED_KEY: _packed(*(moments[name].to(device) for name in Adam.moments))}
    return {name: convert(moment, device, dtype) for name, moment in moments.items()}


def as_plain_moment(moment: Tensor, parameter: Tensor) -> Tensor:
    """Dequantises a loaded moment if it is torchao's, and shards it like its parameter."""
    values = _sharding.local(moment)
    if type(values).__module__.startswith("torchao."):
        values = values.dequantize()
        if _sharding.is_sharded(moment):
            plain = torch.empty_like(parameter, dtype=values.dtype)
            _sharding.local(plain).copy_(values)
            values = plain
        moment = values
    is_whole = _sharding.is_sharded(parameter) and not (
        _sharding.is_sharded(moment) or moment.is_sparse
    )
    return _sharding.placed_like(parameter, moment) if is_whole else moment


def convert_(
    state: dict[str, Any], names: Sequence[str], format: MomentFormat, parameter: Tensor
) -> None:
    moments = converted(state, names, format, parameter)
    for key in {*names, PACKED_KEY}.difference(moments):
        state.pop(key, None)
    state.update(moments)


def unpacked(words: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Decodes `words`, one tensor that packs both of Adam's moments, into two tensors of `dtype`.

    They are returned under torch's keys `exp_avg` and `exp_avg_sq`, sharded as `words` is.
    """
    moments = {name: torch.empty_like(words, dtype=dtype) for name in Adam.moments}
    for source, *targets in _slices(words, *moments.values()):
        for target, values in zip(targets, PACKED.load([source], dtype), strict=True):
            target.copy_(values)
    return moments


def _packed(first: Tensor, second: Tensor) -> Tensor:
    words = torch.zeros_like(first, dtype=torch.bfloat16)
    half = torch.full((), -(2**31), dtype=torch.int32, device=first.device)  # rounds to nearest
    for target, *moments in _slices(words, first, _sharding.placed_like(first, second)):
        target.copy_(PACKED.store(moments, [half, half])[0])
    return words


def _slices(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Splits this rank's shard of each tensor into matching slices of rows."""
    shards = [torch.atleast_1d(_sharding.local(each)) for each in tensors]
    rows = max(1, _SLICE // max(1, shards[0].shape[1:].numel()))
    return zip(*(shard.split(rows) for shard in shards), strict=True)
