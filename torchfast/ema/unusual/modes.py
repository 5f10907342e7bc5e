"""Modules whose `train()` does more than set a flag.

Some cache tables in eval mode, as LeViT's attention does, and others merge weights, as loralib's
layers do. Both kinds stay correct only if their weights change in training mode. So the EMA writes
a model in its *training form*: these modules are switched to training mode, and back again before
the model next runs.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common import _sharding
from torchfast.common._internals import OperatorMode, written_by
from torchfast.ema.slots import Slot, slots_of
from torchfast.ops import memory

# The `train` methods of these packages touch neither weights nor anything derived from them.
_PLAIN_TRAIN_PACKAGES = ("torch.nn.", "torch._dynamo.", "transformers.modeling_utils")


def _with_descendants(modules: list[nn.Module]) -> list[nn.Module]:
    """The modules and all their submodules, parents first. This may run in every step, and is
    several times faster than `modules()`."""
    found = list(modules)
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return list(dict.fromkeys(found))


def mode_dependent(model: nn.Module) -> list[nn.Module]:
    """The modules that override `train()`, outer ones first."""
    return [
        module
        for module in _with_descendants([model])
        if (train := type(module).train) is not nn.Module.train
        and not getattr(train, "__module__", "").startswith(_PLAIN_TRAIN_PACKAGES)
    ]


@contextmanager
def _without_side_effects(modules: list[nn.Module]) -> Iterator[None]:
    """On exit, restores the modules' `training` flags and `requires_grad`, and the CPU RNG state.

    This undoes the side effects of calling `train()` in the block, for submodules too.
    """
    below = _with_descendants(modules)
    parameters = [p for module in below for p in module._parameters.values() if p is not None]
    modes, trainable = [m.training for m in below], [p.requires_grad for p in parameters]
    random_state = torch.get_rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(random_state)
        for module, mode in zip(below, modes, strict=True):
            vars(module)["training"] = mode
        for parameter, requires_grad in zip(parameters, trainable, strict=True):
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)


def _switch(modules: list[nn.Module], modes: list[bool]) -> None:
    for module, mode in zip(modules, modes, strict=True):
        if module.training != mode:  # an outer module may have switched this one already
            module.train(mode)


class TrainingForm:
    """Calls `train()` on the submodules that override it, and switches them back at `leave`.

    This drops their eval-mode caches and unmerges weights such as a LoRA's. The `training` flags
    keep their values, so BatchNorm and dropout behave as before. With `is_fresh_copy`, `leave` puts
    the whole model into eval mode instead.
    """

    def __init__(self, model: nn.Module, is_fresh_copy: bool = False) -> None:
        self._modules = mode_dependent(model)
        with _without_side_effects(self._modules):
            _switch(self._modules, [True] * len(self._modules))
        self._fresh_copy = model if is_fresh_copy else None  # it has yet to enter eval mode

    def leave(self) -> None:
        modes = [module.training for module in self._modules]
        with _without_side_effects(self._modules) if self._fresh_copy is None else nullcontext():
            for module in self._modules:
                vars(module)["training"] = True
            if self._fresh_copy is None:
                _switch(self._modules, modes)
            else:
                self._fresh_copy.eval()


class UnmergedWeights:
    """Copies of the tensors that `train()` edits, taken before `eval()` merges them.

    Merging and unmerging rounds, so without the copies a frozen weight would drift a little with
    each use of the average.
    """

    def __init__(self, model: nn.Module, edited: Collection[str]) -> None:
        self._model, slots = model, slots_of(model)
        floats = [
            name for name in edited if name in slots and slots[name].tensor.is_floating_point()
        ]
        self._saved = {name: slots[name].tensor.detach().clone() for name in floats}

    @contextmanager
    def restored_after_unmerging(self) -> Iterator[None]:
        """Removes the rounding error of a block that unmerges weights, such as a LoRA's.

        On exit it writes back the copies that were saved before the merge. An element that differs
        by more than a rounding error was edited by the user, and is kept.
        """
        slots = slots_of(self._model)
        merged = {name: slots[name].tensor.abs() for name in self._saved if name in slots}
        yield
        slots = slots_of(self._model)
        for name in merged.keys() & slots.keys():
            now, saved = slots[name].tensor.data, self._saved[name]
            if (now.shape, now.dtype, now.device) == (saved.shape, saved.dtype, saved.device):
                rounding = torch.finfo(now.dtype).eps * (merged[name] + saved.abs())
                now.copy_(saved.where((now - saved).abs() <= rounding, now))


@contextmanager
def training_form(model: nn.Module, edited: Collection[str] | None) -> Iterator[None]:
    """For a block, calls `train()` on the submodules that override it, keeping `training` flags.

    This drops their eval-mode caches and unmerges weights such as a LoRA's. It does nothing if
    `edited`, the result of `tensors_edited_by_train`, is None.
    """
    if edited is None or all(module.training for module in mode_dependent(model)):
        yield
        return
    form = TrainingForm(model)
    try:
        yield
    finally:
        form.leave()


@contextmanager
def exact_merged_weights(model: nn.Module, edited: Collection[str] | None) -> Iterator[None]:
    """On exit, restores bit for bit the weights that `eval()` had merged, such as a LoRA's.

    `edited` has their names. A block that unmerges and merges them again would otherwise leave
    rounding error. Nothing is restored if the block has left the modules in another mode.
    """
    modules = mode_dependent(model) if edited else []
    modes = [module.training for module in modules]
    slots = {} if all(modes) else slots_of(model)
    saved = {name: slots[name].tensor.detach().clone() for name in edited or () if name in slots}
    try:
        yield
    finally:
        if saved and modes == [module.training for module in modules]:
            slots = slots_of(model)
            for name, values in saved.items():
                slots[name].tensor.data.copy_(values)


def tensors_edited_by_train(model: nn.Module) -> frozenset[str] | None:
    """Finds the tensors that `train()` or `eval()` writes or replaces, without changing them.

    Returns their names, or None if the model has no training form: no module overrides `train()`,
    or one raises when it is switched.
    """
    if not (modules := mode_dependent(model)):
        return None
    before = slots_of(model)
    values = {name: slot.tensor.data for name, slot in before.items()}
    blocker, edited = _WriteBlocker(before), set[str]()
    series = [False] * len(modules), [True] * len(modules), [module.training for module in modules]
    with _without_side_effects(modules):
        try:
            for modes in series:
                with blocker, torch.no_grad():
                    _switch(modules, modes)
                now = slots_of(model)
                edited |= now.keys() ^ before.keys()
                edited |= {
                    n for n in now.keys() & before.keys() if _moved(now[n].tensor, values[n])
                }
        except Exception:  # whatever a module that must stay in one mode raises
            return None
        finally:
            for name in edited & before.keys():
                before[name].tensor.data = values[name]
                before[name].put(before[name].tensor)
    return frozenset(edited | blocker.names)


def _storage_of(tensor: Tensor) -> object:
    tensor = _sharding.local(tensor)
    return tensor.untyped_storage().data_ptr() if memory.is_plain(tensor) else None


def _moved(tensor: Tensor, before: Tensor) -> bool:
    return _storage_of(tensor) != _storage_of(before)


class _WriteBlocker(OperatorMode):
    """Skips each operator that would write one of the given tensors, and records their names."""

    def __init__(self, slots: dict[str, Slot]) -> None:
        super().__init__()
        self.names: set[str] = set()
        self._by_storage: dict[object, list[str]] = {}
        for name, slot in slots.items():
            if storage := _storage_of(slot.tensor):
                self._by_storage.setdefault(storage, []).append(name)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = written_by(op, args, kwargs or {})
        if names := [n for t in written for n in self._by_storage.get(_storage_of(t), ())]:
            self.names.update(names)
            return None if isinstance(args[0], list) else written[0]
        return op(*args, **(kwargs or {}))
