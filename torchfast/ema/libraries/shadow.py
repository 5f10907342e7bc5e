"""Reads the state of diffusers' EMAModel and of torch-ema, which list parameters without names."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from torchfast.common import _sharding
from torchfast.ema.slots import slots_of


def is_shadow_state(state: object) -> bool:
    return isinstance(state, Mapping) and isinstance(state.get("shadow_params"), list | tuple)


def named(state: Mapping[str, Any], model: nn.Module, others: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the state of diffusers' EMAModel or of torch-ema to a state_dict for `model`.

    Tensors that those libraries do not average are taken from `model`, as they do. `others` adds
    entries that are neither parameters nor buffers.
    """
    _sharding.reshard(model)
    slots, shadows = slots_of(model), state["shadow_params"]
    every = list(model.parameters())
    trainable = [parameter for parameter in every if parameter.requires_grad]
    if len(shadows) not in (len(every), len(trainable)):
        raise ValueError(
            f"the state has {len(shadows)} shadow_params, but the model has {len(every)} "
            f"parameters, of which {len(trainable)} are trainable"
            + ". If this EMA was unpickled, load the state into one made from the model"
            * (not trainable)
        )
    parameters = every if len(shadows) == len(every) else trainable
    by_id = dict(zip(map(id, parameters), shadows, strict=True))
    return {**others, **{n: by_id.get(id(s.tensor), s.tensor.detach()) for n, s in slots.items()}}


def updates_in(state: Mapping[str, Any]) -> int | None:
    return state.get("optimization_step", state.get("num_updates"))
