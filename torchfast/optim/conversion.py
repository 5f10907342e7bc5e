"""Converts one parameter's moments from the format that they have into another."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _sharding
from torchfast.ops.optim.moments import PACKED, PACKED_KEY, MomentFormat, MomentNoise
from torchfast.ops.optim.rules import Adam


def converted(
    state: Mapping[str, Any], names: Sequence[str], format: MomentFormat, parameter: Tensor
) -> dict[str, Tensor]:
    """Those of the named moments that the state has, in `format` and on the parameter's device.

    They are rounded to nearest. A tensor that needs no change is returned as it is.
    """
    device, dtype = parameter.device, format.dtype(parameter)
    moments = {name: state[name] for name in names if state.get(name) is not None}
    if state.get(PACKED_KEY) is not None:
        words = state[PACKED_KEY].to(device, torch.bfloat16)
        if format is PACKED:
            return {PACKED_KEY: words}
        moments = unpacked(words, dtype)
    elif format is PACKED and moments:
        return {PACKED_KEY: _packed(*(moments[name].to(device) for name in Adam.moments))}
    return {name: moment.to(device, dtype) for name, moment in moments.items()}


def unpacked(words: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Adam's two moments under torch's keys, sharded as `words` is."""
    values = PACKED.load([_sharding.local(words)], dtype)
    return {name: _like(words, each) for name, each in zip(Adam.moments, values, strict=True)}


def _packed(first: Tensor, second: Tensor) -> Tensor:
    shards = [_sharding.local(each) for each in (first, _sharding.placed_like(first, second))]
    fresh = shards[0].new_zeros((), dtype=torch.bfloat16)
    [words] = PACKED.store(shards, [fresh], MomentNoise.to_nearest(fresh.device))
    return _like(first, words)


def _like(whole: Tensor, shard: Tensor) -> Tensor:
    """A tensor with the shape, the layout and the sharding of `whole`, holding `shard` here."""
    result = torch.empty_like(whole, dtype=shard.dtype)
    _sharding.local(result).copy_(shard)
    return result
