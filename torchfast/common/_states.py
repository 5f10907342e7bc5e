"""Gets and restores the state of a model, an optimizer or another object, for checkpoints."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchfast.common import _held_ema, _sharding, _text
from torchfast.common._contents import require_initialised
from torchfast.common._wrappers import uncompiled_key, unwrap

_PLAIN = type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size


def state_of(part: Any) -> Any:
    """The state of a generator, of a module without its wrappers, or of any `state_dict` owner."""
    if isinstance(part, nn.Module):
        require_initialised(part)
        return {uncompiled_key(key): value for key, value in unwrap(part).state_dict().items()}
    return part.get_state() if isinstance(part, torch.Generator) else part.state_dict()


def load_state(part: Any, state: Any) -> None:
    """Loads `state`, as `state_of` returned it, into a module, generator or `state_dict` owner.

    A module may be inside wrappers such as DDP or `torch.compile`. Its own `load_state_dict` runs.
    """
    if isinstance(part, torch.Generator):
        part.set_state(state)
    elif isinstance(part, nn.Module):
        own = unwrap(part).state_dict()  # has the wrappers' prefixes and the version metadata
        names = {uncompiled_key(key): key for key in own}
        own.clear()
        own.update({names.get(key, key): value for key, value in state.items()})
        unwrap(part).load_state_dict(own)
    else:
        part.load_state_dict(state)


def with_tied_keys(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the other names of each tied tensor, which safetensors leaves out."""
    own = {uncompiled_key(k): v for k, v in unwrap(model).state_dict(keep_vars=True).items()}
    saved = {id(tensor): state[key] for key, tensor in own.items() if key in state}
    tensors = ((key, value) for key, value in own.items() if isinstance(value, Tensor))
    return {key: saved[id(tensor)] for key, tensor in tensors if id(tensor) in saved} | dict(state)


def state_to_fill(model: nn.Module, saved: Collection[str]) -> dict[str, Any]:
    """Returns the model's state_dict, as the target for a checkpoint that has the keys `saved`.

    The entries of any ModelEMA that is a submodule are left out if the checkpoint has none of them.
    """
    own: dict[str, Any] = state_of(model)
    held = _held_ema.keys_in(own)
    return {k: v for k, v in own.items() if k not in held} if held.isdisjoint(saved) else own


def mismatch(model: nn.Module, state: Mapping[str, Any]) -> str:
    """Describes how `state` differs from the model's keys and shapes. Empty if they match."""
    own = state_to_fill(model, state)
    shared = (key for key, value in own.items() if key in state and isinstance(value, Tensor))
    problems = {
        "it lacks": [key for key in own if key not in state],
        "the model lacks": [key for key in state if key not in own],
        "the shapes differ for": [
            k for k in shared if getattr(state[k], "shape", None) != own[k].shape
        ],
    }
    return "; ".join(f"{what} {_text.some(keys, 3)}" for what, keys in problems.items() if keys)


def storable(value: Any, where: str = "") -> Any:
    """Converts a value so that it loads with `weights_only=True`, or raises if it cannot.

    `where` names the value in the error message.
    """
    if _sharding.is_sharded(value):
        raise TypeError(f"{where} is sharded; save it with torch.distributed.checkpoint")
    if isinstance(value, np.generic):  # such as a learning rate from np.interp
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.tensor(value.copy())
    # Drop the subclass and attributes, except from wrapper subclasses.
    if isinstance(value, Tensor):
        is_wrapper = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
        return value if is_wrapper else value.detach().as_subclass(Tensor)
    if type(value) in _PLAIN or isinstance(value, str):
        return str.__str__(value) if isinstance(value, str) else value
    if type(value) in (list, tuple, set):
        return type(value)(storable(item, f"{where}[{i}]") for i, item in enumerate(value))
    if not isinstance(value, dict):
        raise TypeError(
            f"{where} is a {type(value).__name__}, which a checkpoint cannot hold; "
            "use numbers, strings, tensors, lists and dicts"
        )
    stored = copy.copy(value) if type(value) in (OrderedDict, Counter) else {}
    stored.clear()
    for key, item in value.items():
        stored[storable(key, f"a key of {where}")] = storable(
            item, f"{where}[{key!r}]" if where else key
        )
    return stored
