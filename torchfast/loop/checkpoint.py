"""Saves and restores, in one file, everything that a training run needs to resume."""

import warnings
import zlib
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _files, _random, _ranks, _text
from torchfast.common._internals import tree_map_only
from torchfast.common._states import load_state, state_of, storable

_KIND, _FORMAT = "checkpoint", 1


def save_checkpoint(path: _files.PathLike, /, *, all_ranks: bool = False, **parts: Any) -> None:
    """Saves the parts and the random state. The old file stays until the new one is complete.

        save_checkpoint("last.pt", model=model, optimizer=optimizer, ema=ema, epoch=3)

    Args:
        path: The file to write.
        all_ranks: Save the random state of every rank. Every rank must then make this call, and
            only rank 0 writes.
        **parts: What to save, by name. Each is an object with a `state_dict`, a `torch.Generator`,
            or a plain value such as a number, a string, a tensor, a list or a dict.
    """
    generators = {
        k: part.get_state() for k, part in parts.items() if isinstance(part, torch.Generator)
    }
    own = _random.get_state() | {"generators": generators}
    random = dict(enumerate(_ranks.gather(own))) if all_ranks else {_ranks.rank(): own}
    with _ranks.together() if all_ranks else nullcontext():
        states = {name: state_of(part) for name, part in parts.items() if _has_state(part)}
        values = {name: part for name, part in parts.items() if name not in states}
        content = {"states": storable(states), "values": storable(values)}
        content["outlines"] = {name: _describe(parts[name]) for name in states}
        if not all_ranks or _ranks.rank() == 0:
            _files.save({"kind": _KIND, "format": _FORMAT, "random": random, **content}, path)


def load_checkpoint(
    path: _files.PathLike, /, *, random_state: bool = True, **parts: Any
) -> dict[str, Any]:
    """Restores the given parts in place. If one does not fit the checkpoint, none changes.

        epoch = load_checkpoint("last.pt", model=model, optimizer=optimizer, ema=ema)["epoch"]

    Args:
        path: A file that `save_checkpoint` wrote.
        random_state: Also restore the global random state of Python, numpy and torch.
        **parts: The objects to restore, under the names that they were saved with. None is skipped.

    Returns:
        The plain values that were saved, by name.
    """
    saved = _files.load(path, _KIND, _FORMAT)
    parts = {name: part for name, part in parts.items() if part is not None}
    for name, part in parts.items():
        if not _has_state(part):
            raise TypeError(
                f"{name} has no state to restore with load_state_dict; leave it out, and read "
                "plain values from the returned dict"
            )
        if name not in saved["states"]:
            raise ValueError(f"{path} has no {name}, only {_text.some(saved['states'])}")
        if (found := saved["outlines"][name]) != _describe(part):
            raise ValueError(f"the saved {name} does not fit: it is {found}, not {_describe(part)}")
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
    """Loads each `(part, state)` pair. If one fails, every part gets its old state back."""
    touched = []
    for name, (part, state) in parts.items():
        try:
            touched.append(
                (part, tree_map_only(Tensor, lambda t: t.to("cpu", copy=True), state_of(part)))
            )
            load_state(part, state)
        except BaseException as error:
            for pair in touched:
                load_state(*pair)
            if isinstance(error, Exception):
                raise ValueError(f"the saved {name} does not fit: {error}") from error
            raise


def _has_state(part: Any) -> bool:
    return hasattr(part, "state_dict") or isinstance(part, torch.Generator)


def _describe(part: Any) -> str:
    """Describes the class and shapes of an optimizer, or the class of a scheduler.

    torch's `load_state_dict` checks neither, so `load_checkpoint` compares these descriptions.
    """
    if isinstance(part, torch.optim.Optimizer):
        shapes = [tuple(p.shape) for group in part.param_groups for p in group["params"]]
        digest = zlib.crc32(str(shapes).encode())
        return f"{type(part).__name__} of {len(shapes)} parameters (shapes {digest:x})"
    return type(part).__name__ if isinstance(part, torch.optim.lr_scheduler.LRScheduler) else ""
