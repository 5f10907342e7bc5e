"""Copies an average, or saved live weights, into a model."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from torchfast.common import _sharding
from torchfast.ema.conform import require_fit
from torchfast.ema.rules import SHARE, TensorRules
from torchfast.ema.slots import Slot, buffer_names, require_match, slots_of
from torchfast.ema.unusual.modes import exact_merged_weights, training_form
from torchfast.ops import memory
from torchfast.ops.rounding import convert


def pairs_of(average: nn.Module, model: nn.Module, rules: TensorRules) -> list[tuple[Slot, Tensor]]:
    _sharding.reshard(model)
    live, slots = slots_of(model), slots_of(average)
    require_fit(average, live, rules)
    for name in rules.followed(live):
        if memory.overlaps_itself(live[name].tensor):
            raise ValueError(
                f"{name} is expanded (its elements share memory), and cannot be written; clone it, "
                'or give it the policy "ignore"'
            )
    return [(slot, slots[name].tensor) for name, slot in rules.followed(live).items()]


def write_(model: nn.Module, pairs: list[tuple[Slot, Tensor]]) -> None:
    _sharding.reshard(model)
    _wait_for_readers([_sharding.local(slot.tensor) for slot, _ in pairs])
    with memory.writing(any(slot.tensor.is_inference() for slot, _ in pairs)):
        for slot, values in pairs:
            if slot.tensor.shape != values.shape:  # only a buffer's can differ
                slot.tensor.data = slot.tensor.new_empty(values.shape)
            values = _sharding.local(_sharding.placed_like(slot.tensor, values))
            target = _sharding.local(slot.tensor)
            target.copy_(convert(values, target.device, target.dtype))
    torch.clear_autocast_cache()  # it holds casts of the old values


def _wait_for_readers(tensors: list[Tensor]) -> None:
    """Synchronizes if a weight is pinned, as under FSDP2's offload: a GPU may still read it."""
    on_host = [tensor for tensor in tensors if tensor.is_cpu and memory.is_plain(tensor)]
    if on_host and torch.cuda.is_initialized() and any(map(Tensor.is_pinned, on_host)):
        torch.cuda.synchronize()


def copy_into(
    average: nn.Module,
    model: nn.Module,
    rules: TensorRules,
    edited_by_train: Collection[str] | None,
) -> None:
    """Overwrites the parameters and buffers of `model` with those of the EMA module `average`.

    `rules` tells which to leave out. Weights that `eval()` merges, such as a LoRA's, must be
    unmerged in `average`. `edited_by_train` has their names; unless it is None, submodules of
    `model` that override `train()` are switched to training mode for the copy.
    """
    with training_form(model, edited_by_train):
        pairs, live = pairs_of(average, model, rules), slots_of(model)
        # Another instance also needs the shared tensors.
        for name, slot in slots_of(average).items():
            is_shared = rules.of(name) == SHARE
            if is_shared and memory.identity(slot.tensor) != memory.identity(live[name].tensor):
                pairs.append((live[name], slot.tensor))
        write_(model, pairs)


def live_weights(
    model: nn.Module, rules: TensorRules, edited_by_train: Collection[str] | None
) -> dict[str, Tensor]:
    """Returns unsharded CPU copies, by name, of the model's tensors that its EMA would overwrite.

    `rules` selects the tensors, and tied ones stay tied. Weights that `eval()` merges, named in
    `edited_by_train`, are copied unmerged.
    """
    _sharding.reshard(model)
    with exact_merged_weights(model, edited_by_train), training_form(model, edited_by_train):
        slots = rules.followed(slots_of(model))
        distinct = {id(slot.tensor): slot.tensor for slot in slots.values()}
        copies = {k: _sharding.whole(t.detach()).to("cpu", copy=True) for k, t in distinct.items()}
    return {name: copies[id(slot.tensor)] for name, slot in slots.items()}


def load_live_weights(
    model: nn.Module, weights: Mapping[str, Tensor], edited_by_train: Collection[str] | None
) -> None:
    _sharding.reshard(model)
    with training_form(model, edited_by_train):
        slots = {name: slot for name, slot in slots_of(model).items() if name in weights}
        tensors = {name: slot.tensor for name, slot in slots.items()}
        require_match(tensors, weights, "the checkpoint", buffer_names(slots))
        write_(model, [(slot, weights[name]) for name, slot in slots.items()])
