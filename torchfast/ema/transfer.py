"""Puts an average into a model, for good or for a while."""

from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from torchfast import _sharding
from torchfast.ema.conform import require_fit
from torchfast.ema.recipe import SHARE, Recipe
from torchfast.ema.slots import Slot, slots_of
from torchfast.ops import memory
from torchfast.ops.rounding import narrow

# For each module that holds an average: the copies that state_dicts were given, by tensor.
_on_loan: WeakKeyDictionary[nn.Module, MutableMapping[int, Tensor]] = WeakKeyDictionary()


def _pairs(average: nn.Module, model: nn.Module, recipe: Recipe) -> list[tuple[Slot, Tensor]]:
    _sharding.reshard(model)
    live, slots = slots_of(model), slots_of(average)
    require_fit(average, live, recipe)
    for name in recipe.followed(live):
        if memory.overlaps_itself(live[name].tensor):
            raise ValueError(f"{name} is expanded, and cannot be written; clone it or ignore it")
    return [(slot, slots[name].tensor) for name, slot in recipe.followed(live).items()]


def _write(model: nn.Module, pairs: list[tuple[Slot, Tensor]]) -> None:
    _sharding.reshard(model)
    with memory.writing(any(slot.tensor.is_inference() for slot, _ in pairs)):
        for slot, values in pairs:
            values = _sharding.local(_sharding.placed_like(slot.tensor, values))
            target = _sharding.local(slot.tensor)
            target.copy_(narrow(values, target.dtype))
    torch.clear_autocast_cache()  # it holds casts of the old values


def copy_into(average: nn.Module, model: nn.Module, recipe: Recipe) -> None:
    pairs, live = _pairs(average, model, recipe), slots_of(model)
    for name, slot in slots_of(average).items():  # another instance lacks the shared tensors too
        if recipe.rule(name) == SHARE and memory.identity(slot.tensor) != memory.identity(
            live[name].tensor
        ):
            pairs.append((live[name], slot.tensor))
    _write(model, pairs)


@contextmanager
def lent(average: nn.Module, model: nn.Module, recipe: Recipe) -> Iterator[None]:
    """The weights are overwritten, not swapped: FSDP and CUDA graphs hold their addresses."""
    pairs = _pairs(average, model, recipe)
    distinct = {id(slot.tensor): (slot, values.device) for slot, values in pairs}
    for name, slot in slots_of(model).items():  # a pass in training mode would move these
        if recipe.rule(name) == SHARE and slot.table == "_buffers":
            distinct[id(slot.tensor)] = slot, slot.tensor.device
    saved = [(s, s.tensor.detach().to(device, copy=True)) for s, device in distinct.values()]
    homes = [(slot, slot.tensor.detach()) for slot, _ in pairs]
    if any(slot.owner in _on_loan for slot, _ in pairs):
        raise RuntimeError("the model already holds an average; leave that `applied()` block first")
    with ExitStack() as stack:
        stack.callback(_write, model, saved)
        stack.callback(_move_back, model, homes)
        copies: MutableMapping[int, Tensor] = WeakValueDictionary()
        for module in {slot.owner for slot, _ in pairs}:
            _on_loan[module] = copies
            stack.callback(_on_loan.pop, module, None)
            stack.enter_context(module.register_state_dict_post_hook(_detach_state))
        _write(model, pairs)
        yield


def _move_back(model: nn.Module, homes: list[tuple[Slot, Tensor]]) -> None:
    """Undoes a `.half()`, `.cpu()` or reassignment, which would leave the average in the model."""
    _sharding.reshard(model)
    for slot, home in homes:
        if memory.is_plain(home) and memory.identity(slot.tensor) != memory.identity(home):
            slot.tensor.data = home
            if slot.tensor.is_leaf and slot.tensor.grad is not None:
                slot.tensor.grad = slot.tensor.grad.to(home)
        if getattr(slot.owner, slot.key, None) is not slot.tensor:
            slot.put(slot.tensor)


def _detach_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A state_dict holds views, which would turn back into the live weights after the loan."""
    if (copies := _on_loan.get(module)) is None:  # a module that was copied meanwhile
        return
    for key, tensor in (*module._parameters.items(), *module._buffers.items()):
        if isinstance(view := state.get(prefix + key), Tensor) and view is not tensor:
            copy = copies.get(id(tensor))  # tied tensors stay tied
            state[prefix + key] = copies[id(tensor)] = view.clone() if copy is None else copy
