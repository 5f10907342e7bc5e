"""One file for all that a run needs to go on."""

import copy
import warnings
import zlib
from collections import Counter, OrderedDict
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchfast import _files, _random, _ranks, _sharding, _text
from torchfast._internals import tree_map_only
from torchfast._modules import require_initialised, unwrap

_KIND, _FORMAT = "checkpoint", 1
_PLAIN = type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size


def save_checkpoint(path: _files.PathLike, /, *, all_ranks: bool = False, **parts: Any) -> None:
    """Saves the parts and the random state. Until the new file is whole, the old one stays.

        save_checkpoint("last.pt", model=model, optimizer=optimizer, ema=ema, epoch=epoch)

    A part has a `state_dict`, or is a `torch.Generator`, or a plain value. With `all_ranks` every
    rank calls this: each one's random state is kept, and rank 0 writes.
    """
    generators = {
        k: part.get_state() for k, part in parts.items() if isinstance(part, torch.Generator)
    }
    own = _random.get_state() | {"generators": generators}
    random = dict(enumerate(_ranks.gather(own))) if all_ranks else {_ranks.rank(): own}
    with _ranks.together() if all_ranks else nullcontext():
        states = {name: _state_of(part) for name, part in parts.items() if _has_state(part)}
        values = {name: part for name, part in parts.items() if name not in states}
        content = {"states": storable(states), "values": storable(values)}
        content["outlines"] = {name: _outline(parts[name]) for name in states}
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
        if (found := saved["outlines"][name]) != _outline(part):
            raise ValueError(f"the saved {name} does not fit: it is {found}, not {_outline(part)}")
    own = saved["random"].get(_ranks.rank())
    states = saved["states"] | (own["generators"] if own else {})
    restore({name: (part, states[name]) for name, part in parts.items()})
    if random_state and own:
        _random.set_state(own)
    elif random_state:
        message = f"{path} has no random state of rank {_ranks.rank()}; save with all_ranks=True"
        warnings.warn(message, stacklevel=2)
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


def _outline(part: Any) -> str:
    """What torch's own loading does not check."""
    if isinstance(part, torch.optim.Optimizer):
        shapes = [tuple(p.shape) for group in part.param_groups for p in group["params"]]
        digest = zlib.crc32(str(shapes).encode())
        return f"{type(part).__name__} of {len(shapes)} parameters (shapes {digest:x})"
    return type(part).__name__ if isinstance(part, torch.optim.lr_scheduler.LRScheduler) else ""


def _without_compile(key: str) -> str:
    return f".{key}".replace("._orig_mod.", ".")[1:]


def _state_of(part: Any) -> Any:
    if isinstance(part, nn.Module):
        require_initialised(part)
        return {_without_compile(key): value for key, value in unwrap(part).state_dict().items()}
    return part.get_state() if isinstance(part, torch.Generator) else part.state_dict()


def _load(part: Any, state: Any) -> None:
    if isinstance(part, torch.Generator):
        part.set_state(state)
    elif isinstance(part, nn.Module):
        own = unwrap(part).state_dict()  # it has the wrappers' names, and the modules' versions
        names = {_without_compile(key): key for key in own}
        own.clear()
        own.update({names.get(key, key): value for key, value in state.items()})
        unwrap(part).load_state_dict(own)
    else:
        part.load_state_dict(state)


def storable(value: Any, where: str = "") -> Any:
    """Refuses now what `weights_only=True` would refuse on the day of the resume."""
    if _sharding.is_sharded(value):
        raise TypeError(f"{where} is sharded; save it with torch.distributed.checkpoint")
    if isinstance(value, np.generic):  # such as a learning rate from np.interp
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.tensor(value.copy())
    if isinstance(value, Tensor):  # without a subclass or attributes, unless it needs them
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
