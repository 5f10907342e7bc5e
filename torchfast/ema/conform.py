"""Gives an average the shapes, dtypes, strides and weight ties that its update needs."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from torchfast.common import _sharding
from torchfast.common._copying import flatten_rnn_weights, has_own_class, like
from torchfast.ema.internals import convert_tensors
from torchfast.ema.rules import IGNORE, MIRROR, SHARE, TensorRules, share_
from torchfast.ema.slots import Slot, buffer_names, require_match, slots_of
from torchfast.ops import memory, rounding


def require_fit(copy: nn.Module, live: dict[str, Slot], rules: TensorRules) -> None:
    """Raises unless the module `copy` can serve as the EMA of a model.

    `live` has the model's parameters and buffers by name. Except for those that `rules` ignores,
    the tensors must match and be readable, and the two must not share a module that is updated.
    """

    def tensors(slots: dict[str, Slot]) -> dict[str, Tensor]:
        return {name: slot.tensor for name, slot in slots.items() if rules.of(name) != IGNORE}

    slots = slots_of(copy)
    rules.ignore_batch_counts(slots.keys() ^ live.keys())
    # A quantised layer may repack its weight, so a shared weight is allowed to change shape.
    repackable = {n for n, s in slots.items() if rules.of(n) == SHARE and has_own_class(s.tensor)}
    require_match(tensors(slots), tensors(live), "the model", buffer_names(slots) | repackable)
    owners = {slot.owner for slot in live.values()}
    for name, slot in rules.followed(slots).items():
        memory.require_readable(live[name].tensor, name)
        memory.require_readable(slot.tensor, f"the average of {name}")
        if slot.owner in owners:
            raise ValueError(
                f"the module of {name} is part of both the model and the average, but the average "
                "needs its own copy of it"
            )


def conform(
    copy: nn.Module, live: dict[str, Slot], sources: Mapping[str, Tensor], rules: TensorRules
) -> None:
    """Gives the EMA module `copy` the dtypes, strides and weight ties that its update needs.

    The averaged values stay, except that a buffer which the model has resized restarts from the
    model's values. `live` has the model's parameters and buffers by name, and `sources` this rank's
    shards of those that `rules` averages or copies.
    """
    in_model = {id(slot.tensor) for slot in live.values()}
    for name, slot in slots_of(copy).items():
        if rules.of(name) == SHARE:
            share_(slot, live[name])
        elif name in sources and slot.tensor.shape != live[name].tensor.shape:
            take_shape_and_values(slot, live[name].tensor)  # the model has resized this buffer
        elif name in sources and id(slot.tensor) in in_model:
            _separate(slot)

    slots = rules.followed(slots_of(copy))
    followed: dict[int, object] = {}
    for name, slot in slots.items():
        source = memory.identity(sources[name])
        if followed.setdefault(id(slot.tensor), source) != source:  # untied in the model only
            _untie(slot, name, slots)

    slots = rules.followed(slots_of(copy))
    pairs = list({id(s.tensor): (s.tensor, sources[name]) for name, s in slots.items()}.values())
    mirrors = {id(slot.tensor) for name, slot in slots.items() if rules.of(name) == MIRROR}
    everything = [average for average, _ in pairs] + list(sources.values())
    shared = {i for group in memory.overlapping(everything) for i in group}
    for i, (average, source) in enumerate(pairs):
        dtype = source.dtype if id(average) in mirrors else rules.dtype_for(source, average)
        if memory.is_plain(average) and memory.is_plain(source):
            strides = torch.empty_like(source, device="meta").stride()
            if i in shared or average.dtype != dtype or average.stride() != strides:
                fresh = torch.empty_like(source, dtype=dtype, device=average.device)
                average.data = fresh.copy_(average.detach())
        elif average.dtype != dtype:
            convert(average, dtype, slots)
    shared_ids = _shared_ids(copy, rules)
    flatten_rnn_weights(copy, keep=lambda tensor: id(tensor) in shared_ids)


def move(
    average: nn.Module, device: torch.device, rules: TensorRules, live: dict[str, Slot]
) -> None:
    """Moves an average to `device`. Tensors shared with the model stay on the model's device."""
    for name, slot in slots_of(average).items():
        if rules.of(name) == SHARE and name in live:
            share_(slot, live[name])
    shared_ids = _shared_ids(average, rules)
    convert_tensors(average, lambda t: t if id(t) in shared_ids else t.to(device))


def _shared_ids(average: nn.Module, rules: TensorRules) -> set[int]:
    if SHARE not in rules.by_name.values():
        return set()
    return {id(slot.tensor) for name, slot in slots_of(average).items() if rules.of(name) == SHARE}


def take_shape_and_values(slot: Slot, values: Tensor) -> None:
    """Replaces a buffer by one with the shape of `values`, on its own device and in its dtype."""
    slot.put(values.detach().to(slot.tensor.device).to(slot.tensor.dtype, copy=True))


def copy_from_model_(
    names: Collection[str], model: nn.Module, averages: Sequence[nn.Module], rules: TensorRules
) -> None:
    """Copies the named tensors from the model into all averages."""
    live = rules.followed(slots_of(model))
    with torch.inference_mode(False):
        for slots in map(slots_of, averages):
            for name in live.keys() & slots.keys() & set(names):
                values, own = live[name].tensor.detach(), slots[name].tensor
                if values.shape != own.shape:
                    take_shape_and_values(slots[name], values)
                else:
                    with memory.writing(own.is_inference()):
                        own.copy_(rounding.convert(values, own.device, own.dtype))


def separate_mirrors(average: nn.Module, rules: TensorRules) -> None:
    """Gives the EMA module `average` its own copy of each frozen tensor that `train()` edits.

    `rules` marks these as MIRROR. Until this call they share memory with the model's tensors.
    """
    with torch.inference_mode(False):
        for name, slot in slots_of(average).items():
            if rules.of(name) == MIRROR:
                _separate(slot)


def convert(tensor: Tensor, dtype: torch.dtype, slots: dict[str, Slot]) -> None:
    """Casts `tensor` to `dtype` in place, by assigning to its `.data`.

    A subclass such as DTensor is instead replaced by a cast copy in each module that holds it.
    `slots` lists the parameters and buffers with their modules.
    """
    if memory.is_plain(tensor) or has_own_class(tensor):
        tensor.data = tensor.data.to(dtype)
        return
    converted = like(tensor, tensor.detach().to(dtype))
    for slot in slots.values():
        if slot.tensor is tensor:
            slot.put(converted)


def require_same_sharding(copy: nn.Module, live: dict[str, Slot], rules: TensorRules) -> None:
    for name, slot in rules.followed(slots_of(copy)).items():
        if _sharding.placement(slot.tensor) != _sharding.placement(live[name].tensor):
            raise ValueError(
                f"{name} is sharded differently in the model and in the average; "
                "create the ModelEMA after sharding the model"
            )


def _separate(slot: Slot) -> None:
    slot.put(like(slot.tensor, slot.tensor.detach().clone()))


def _untie(slot: Slot, name: str, slots: dict[str, Slot]) -> None:
    first = next(n for n, other in slots.items() if other[:3] == slot[:3])
    if first != name:
        raise ValueError(
            f"the model does not match the average: {first} and {name} are one module's tensor "
            "in the average, and two in the model"
        )
    _separate(slot)
