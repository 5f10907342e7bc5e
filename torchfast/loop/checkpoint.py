"""One file for all that a run needs to go on."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchfast import _files, _random, _ranks, _sharding, _text
from torchfast._internals import tree_map_only
from torchfast._modules import unwrap
from torchfast.ema.slots import require_match

_KIND, _FORMAT = "checkpoint", 1
_PLAIN = type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size


def save_checkpoint(path: _files.PathLike, /, *, all_ranks: bool = False, **parts: Any) -> None:
    """Saves the parts and the random state. Until the new file is whole, the old one stays.

        save_checkpoint("last.pt", model=model, optimizer=optimizer, ema=ema, epoch=epoch)

    A part has a `state_dict`, or is a `torch.Generator`, or a plain value. With `all_ranks` every
    rank calls this: each one's random state is kept, and rank 0 writes.
    """
    own = _random.get_state()
    random = dict(enumerate(_ranks.gather(own))) if all_ranks else {_ranks.rank(): own}
    with _ranks.together() if all_ranks else nullcontext():
        states = {name: _state_of(part) for name, part in parts.items() if _has_state(part)}
        values = {name: part for name, part in parts.items() if name not in states}
        content = {"states": _storable(states, ""), "values": _storable(values, "")}
        if not all_ranks or _ranks.rank() == 0:
            _files.save({"kind": _KIND, "format": _FORMAT, "random": random, **content}, path)


def load_checkpoint(
    path: _files.PathLike, /, *, random_state: bool = True, **parts: Any
) -> dict[str, Any]:
    """Restores the parts that are given, all or none, and returns the plain values.

    epoch = load_checkpoint("last.pt", model=model, optimizer=optimizer, ema=ema)["epoch"]
    """
    saved = _files.load(path, _KIND, _FORMAT)
    parts = {name: part for name, part in parts.items() if part is not None}
    for name, part in parts.items():
        if not _has_state(part):
            raise TypeError(f"{name} has no state to restore; plain values are returned")
        if name not in saved["states"]:
            raise ValueError(f"{path} has no {name}, only {_text.some(saved['states'])}")
    restore({name: (part, saved["states"][name]) for name, part in parts.items()})
    if random_state and _ranks.rank() in saved["random"]:
        _random.set_state(saved["random"][_ranks.rank()])
    return saved["values"]


def restore(parts: Mapping[str, tuple[Any, Any]]) -> None:
    """Loads each part's state. If one does not fit, those that were touched get their old one."""
    touched = []
    for name, (part, state) in parts.items():
        try:
            touched.append(
                (part, tree_map_only(Tensor, lambda t: t.to("cpu", copy=True), _state_of(part)))
            )
            _load(part, state)
        except BaseException as error:
            for pair in touched:
                _load(*pair)
            if isinstance(error, Exception):
                raise ValueError(f"the saved {name} does not fit: {error}") from error
            raise


def _has_state(part: Any) -> bool:
    return hasattr(part, "state_dict") or isinstance(part, torch.Generator)


def _without_compile(key: str) -> str:
    return f".{key}".replace("._orig_mod.", ".")[1:]


def _state_of(part: Any) -> Any:
    if isinstance(part, nn.Module):
        return {_without_compile(key): value for key, value in unwrap(part).state_dict().items()}
    return part.get_state() if isinstance(part, torch.Generator) else part.state_dict()


def _load(part: Any, state: Any) -> None:
    if isinstance(part, torch.Generator):
        part.set_state(state)
    elif isinstance(part, nn.Module):
        require_match(_state_of(part), state, "the checkpoint", "the model")
        own = unwrap(part).state_dict()  # it has the wrappers' names, and the modules' versions
        own.update({key: state[_without_compile(key)] for key in own})
        unwrap(part).load_state_dict(own)
    else:
        part.load_state_dict(state)


def _storable(value: Any, where: str) -> Any:
    """Refuses now what `weights_only=True` would refuse on the day of the resume."""
    if _sharding.is_sharded(value):
        raise TypeError(f"{where} is sharded; save it with torch.distributed.checkpoint")
    if isinstance(value, np.generic):  # such as a learning rate from np.interp
        return value.item()
    if isinstance(value, np.ndarray):
        return torch.tensor(value.copy())
    if type(value) in _PLAIN or isinstance(value, Tensor):
        return value
    if type(value) in (list, tuple, set):
        return type(value)(_storable(item, f"{where}[{i}]") for i, item in enumerate(value))
    if not isinstance(value, dict):
        raise TypeError(
            f"{where} is a {type(value).__name__}, which a checkpoint cannot hold; "
            "use numbers, strings, tensors, lists and dicts"
        )
    stored = copy.copy(value) if type(value) in (OrderedDict, Counter) else {}
    stored.clear()
    for key, item in value.items():
        stored[_storable(key, f"a key of {where}")] = _storable(
            item, f"{where}[{key!r}]" if where else key
        )
    return stored
