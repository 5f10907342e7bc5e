"""Loads an average into the live model for the duration of a `with` block."""

import warnings
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from torchfast.common import _sharding, _text
from torchfast.common._wrappers import unwrap
from torchfast.ema.libraries.schedule_free import is_schedule_free, redirected_to_copies
from torchfast.ema.rules import SHARE, TensorRules
from torchfast.ema.slots import Slot, slots_of
from torchfast.ema.transfer import pairs_of, write_
from torchfast.ema.unusual import projections
from torchfast.ema.unusual.modes import exact_merged_weights, training_form
from torchfast.ops import memory
from torchfast.ops.rounding import convert, round_to_nearest

# The modules that are inside `applied()`. Each has the clones that `_clone_state_views` has made,
# by the id of the tensor.
_holding_average: WeakKeyDictionary[nn.Module, MutableMapping[int, Tensor]] = WeakKeyDictionary()


class Training(NamedTuple):
    """The options with which a trainer callback loads EMA weights into a model for evaluation.

    They keep the evaluation inside `applied` from altering the training.

    Attributes:
        optimizers: During the block, the `eval()` and `train()` of schedule-free optimizers among
            these act on the backup of the model's own weights.
        receives_buffers: Whether DDP broadcasts another rank's buffers before a forward pass.
        kept: Collects the names of buffers and frozen parameters that the block wrote. Those writes
            persist.
    """

    optimizers: Sequence[Any]
    receives_buffers: bool
    kept: list[str]


class _Backup(NamedTuple):
    name: str
    slot: Slot
    average: Tensor | None  # None for a buffer that the average shares with the model
    memory: Tensor  # an alias of the slot's original storage
    live: Tensor  # a copy of the live values


@contextmanager
def applied(
    average: nn.Module,
    model: nn.Module,
    rules: TensorRules,
    edited_by_train: Collection[str] | None,
    training: Training | None = None,
) -> Iterator[None]:
    """Copies the EMA weights of `average` into `model` for a block, then restores the model's own.

    The weights are overwritten, not swapped: FSDP and CUDA graphs hold their addresses.

    Args:
        average: The averaged copy of the model.
        model: The model that is being trained.
        rules: Which tensors are averaged, copied, shared or ignored.
        edited_by_train: The names of the tensors that `train()` or `eval()` writes, as a LoRA merge
            does. None if the model needs no switch to training mode before it is written.
        training: A trainer callback's options, if one is the caller.
    """
    with ExitStack() as stack:
        stack.enter_context(exact_merged_weights(model, edited_by_train))
        with training_form(model, edited_by_train):
            pairs = pairs_of(average, model, rules)
            if any(slot.owner in _holding_average for slot, _ in pairs):
                raise RuntimeError(
                    "the model already holds an average; leave that `applied()` block first"
                )
            backups = _make_backups(average, model, rules, training)
            loaded: dict[str, Tensor] = {}  # the values that were written into the model
            written: dict[str, bool] = {}  # undone writes: True if a forward pass may have made it
            stack.callback(_restore, model, backups, loaded, edited_by_train, training, written)
            copies: MutableMapping[int, Tensor] = WeakValueDictionary()
            for module in {slot.owner for slot, _ in pairs}:
                _holding_average[module] = copies
                stack.callback(_holding_average.pop, module, None)
                stack.enter_context(module.register_state_dict_post_hook(_clone_state_views))
                if training is None:
                    stack.enter_context(module.register_load_state_dict_pre_hook(_refuse_load))
            write_(model, pairs)
        loaded |= {backup.name: backup.average for backup in backups if backup.average is not None}
        if training:
            stand_ins = {backup.slot.tensor: backup.live for backup in backups}
            stack.enter_context(redirected_to_copies(training.optimizers, stand_ins))
        if training and training.receives_buffers:

            def note_received_buffers(*_: Any) -> None:
                hook.remove()
                buffers = (backup for backup in backups if backup.slot.table == "_buffers")
                loaded.update(
                    {backup.name: backup.slot.tensor.detach().clone() for backup in buffers}
                )

            hook = stack.enter_context(
                unwrap(model).register_forward_pre_hook(note_received_buffers)
            )
        yield
    if written:
        lost = [name for name, may_be_own in written.items() if not may_be_own]
        message = (
            f"{_text.some(lost or written)} changed while the model held the EMA's average. The "
            "live weights are back as they were, without that change. Make it outside "
            "`ema.applied()`, and with a callback outside the evaluation and its hooks"
        )
        if lost:
            raise RuntimeError(message)
        warnings.warn(f"{message}, unless the forward pass made it", RuntimeWarning, stacklevel=2)


def _refuse_load(module: nn.Module, *_: Any) -> None:
    if module in _holding_average:  # a deep copy inherits this hook, but may be loaded
        raise RuntimeError("the model holds the EMA's average; load it outside `ema.applied()`")


def _make_backups(
    average: nn.Module, model: nn.Module, rules: TensorRules, training: Training | None
) -> list[_Backup]:
    slots, averages = slots_of(model), slots_of(average)
    values: dict[str, Tensor | None] = {n: averages[n].tensor for n in rules.followed(slots)}
    if training is None:  # a forward pass in training mode would change these
        values |= {
            n: None for n, s in slots.items() if rules.of(n) == SHARE and s.table == "_buffers"
        }
    keeps_device = training is not None and any(map(is_schedule_free, training.optimizers))
    backups, copies = [], {}
    for name, value in values.items():
        tensor = slots[name].tensor
        if id(tensor) not in copies:
            device = tensor.device if value is None or keeps_device else value.device
            copies[id(tensor)] = tensor.detach().to(device, copy=True)
        backups.append(_Backup(name, slots[name], value, tensor.detach(), copies[id(tensor)]))
    return backups


def _restore(
    model: nn.Module,
    backups: list[_Backup],
    loaded: Mapping[str, Tensor],
    edited_by_train: Collection[str] | None,
    training: Training | None,
    written: dict[str, bool],
) -> None:
    """Writes the model's own weights back from `backups` at the end of an `applied` block.

    A tensor that differs from `loaded`, the values that the model was given, was changed in the
    block, and `written` receives its name if that change is lost; `loaded` is empty if loading
    failed partway. With a trainer's `training` options, changes to buffers and frozen parameters
    are kept. `edited_by_train` names tensors that `train()` itself writes, which are not compared.
    """
    mixed: list[str] = []  # changed by both the training and the evaluation
    with training_form(model, edited_by_train):
        try:
            _sharding.reshard(model)
            for backup in backups:
                if backup.name not in loaded or backup.name in (edited_by_train or ()):
                    continue
                is_parameter = backup.slot.table == "_parameters"
                if (training or is_parameter) and _was_written(backup, loaded[backup.name]):
                    is_trained = is_parameter and backup.slot.tensor.requires_grad
                    if is_trained or not training:
                        written |= _classify_write(backup, loaded[backup.name])
                        continue
                    training.kept.append(backup.name)
                    if differs(backup.live, loaded[backup.name]):
                        mixed.append(backup.name)
        finally:
            backups = [
                backup for backup in backups if not (training and backup.name in training.kept)
            ]
            _undo_moves(backups)
            write_(
                model,
                list({id(backup.live): (backup.slot, backup.live) for backup in backups}.values()),
            )
    if mixed:
        warnings.warn(
            f"the evaluation changed {_text.some(mixed)}, which the training changes too. It began "
            "from the EMA's average, and the training goes on from its result. To begin from the "
            f"live value, pass policy={{{mixed[0]!r}: 'copy'}}",
            RuntimeWarning,
            stacklevel=2,
        )


def _was_written(backup: _Backup, loaded: Tensor) -> bool:
    """True if the model's tensor that `backup` belongs to no longer has the values `loaded`.

    It compares values, since nothing else shows a write through `.data`. A conversion to another
    dtype or device does not count as a write.
    """
    now = getattr(backup.slot.owner, backup.slot.table).get(backup.slot.key)
    if now is not None and now.dtype != backup.memory.dtype:
        loaded = round_to_nearest(loaded, backup.memory.dtype).to(now.dtype)
    return now is not None and differs(now, loaded)


def _classify_write(backup: _Backup, loaded: Tensor) -> dict[str, bool]:
    """Classifies how the tensor of `backup` has changed since it was given the EMA values `loaded`.

    It returns {name: True} for a change that a forward pass may make, such as masking, clamping or
    renormalising, {name: False} for any other, and {} for mere rounding error.
    """
    now = getattr(backup.slot.owner, backup.slot.table)[backup.slot.key].detach()
    if now.shape != loaded.shape or not now.is_floating_point():
        return {backup.name: False}
    after, live = _sharding.local(now), _sharding.local(backup.live)
    before = convert(_sharding.local(_sharding.placed_like(now, loaded)), after.device, after.dtype)
    if projections.is_rounding(before, after):
        return {}
    return {backup.name: projections.is_projection(before, after, live)}


def differs(tensor: Tensor, values: Tensor) -> bool:
    """True if copying `values` into `tensor` would change it. NaNs count as equal."""
    if tensor.shape != values.shape:
        return True
    found = _sharding.local(tensor.detach())
    if not memory.is_plain(found):
        return False
    expected = _sharding.local(_sharding.placed_like(tensor, values))
    if torch.equal(found, expected := convert(expected, found.device, found.dtype)):
        return False
    return bool(((found != expected) & ((found == found) | (expected == expected))).any())


def _undo_moves(backups: list[_Backup]) -> None:
    """Points each backed-up parameter and buffer at its original memory again.

    This undoes a `.half()`, `.cpu()` or reassignment inside an `applied` block, which would
    otherwise leave the EMA weights in the model.
    """
    for _, slot, average, original, _ in backups:
        if average is None:
            continue
        if memory.is_plain(original) and memory.identity(slot.tensor) != memory.identity(original):
            slot.tensor.data = original
            if slot.tensor.is_leaf and slot.tensor.grad is not None:
                slot.tensor.grad = slot.tensor.grad.to(original)
        if getattr(slot.owner, slot.key, None) is not slot.tensor:
            slot.put(slot.tensor)


def _clone_state_views(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any
) -> None:
    """A state_dict hook that replaces the module's entries by clones while it holds EMA weights.

    The entries are views of the weights, which `applied()` overwrites when its block ends.
    """
    if (copies := _holding_average.get(module)) is None:  # a deep copy made inside the block
        return
    for key, tensor in (*module._parameters.items(), *module._buffers.items()):
        if isinstance(view := state.get(prefix + key), Tensor) and view is not tensor:
            copy = copies.get(id(tensor))  # tied tensors stay tied
            state[prefix + key] = copies[id(tensor)] = view.clone() if copy is None else copy
