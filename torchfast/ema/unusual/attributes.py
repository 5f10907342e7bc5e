"""Copies the extra state and the plain attributes of modules to an average."""

import copy
import enum
from collections.abc import Collection, Iterable, Iterator, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common._contents import public_attributes
from torchfast.common._wrappers import named_modules
from torchfast.ema.internals import non_persistent_keys

Pair = tuple[nn.Module, nn.Module]  # a module, and the one of the same name in another model


def module_pairs(source: nn.Module, target: nn.Module) -> Iterator[Pair]:
    sources = {names[0]: module for module, names in named_modules(source).items()}
    for module, (name, *_) in named_modules(target).items():
        if name in sources:
            yield sources[name], module


def pairs_with_extra_state(source: nn.Module, targets: Sequence[nn.Module]) -> list[Pair]:
    def has_extra_state(module: nn.Module) -> bool:
        return type(module).set_extra_state is not nn.Module.set_extra_state

    if not any(map(has_extra_state, source.modules())):
        return []
    pairs = (pair for target in targets for pair in module_pairs(source, target))
    return [pair for pair in pairs if all(map(has_extra_state, pair))]


def copy_extra_state(pairs: Iterable[Pair]) -> None:
    for source, target in pairs:
        target.set_extra_state(copy.deepcopy(source.get_extra_state()))


def copy_settings(
    source: nn.Module, target: nn.Module, include: Collection[str], exclude: Collection[str]
) -> None:
    """Copies the public attributes of `source` that are numbers, strings or scalars to `target`.

    Containers of numbers and strings count too, and `include` and `exclude` filter by name. If any
    value changes, tensors that may be cached from it, such as a rotary table, are also copied.
    """
    changed = {
        name: value
        for name, value in public_attributes(source, include, exclude).items()
        if name != "training" and _differs(value, vars(target).get(name, ...))
    }
    vars(target).update(copy.deepcopy(changed))
    if not changed:
        return
    # A setting may describe a cached tensor, such as the length of a rotary embedding's table.
    tensors = {name: source._buffers.get(name) for name in non_persistent_keys(source)}
    for name, tensor in (tensors | public_attributes(source, (), exclude)).items():
        if type(tensor) is Tensor and tensor.is_leaf and not tensor.requires_grad:
            old = getattr(target, name, None)
            is_alike = isinstance(old, Tensor) and old.is_floating_point() and old.numel() > 0
            like = old if is_alike and tensor.is_floating_point() else tensor
            setattr(target, name, tensor.to(like, copy=True))


def _differs(value: Any, old: Any) -> bool:
    if type(value) is Tensor and value.ndim == 0 and not value.requires_grad:
        return not (type(old) is Tensor and torch.equal(value, old.to(value)))
    return _is_plain(value) and not (_is_plain(old) and old == value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | set | dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, Number | str | enum.Enum | None)
