"""Lends an average to the live model for the duration of a `with` block."""

import warnings
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from torchfast.common import _sharding, _text
from torchfast.common._wrappers import unwrap
from torchfast.ema.libraries.schedule_free import is_schedule_free, standing_in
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
    """Given by a callback, around whose block the training must go on as it would without it.

    Attributes:
        optimizers: Their `eval` and `train` work on the live weights meanwhile.
        receives_buffers: Whether DDP sends another rank's buffers before a forward pass.
        kept: Receives the names of the untrained tensors that the block wrote, which stay so.
    """

    optimizers: Sequence[Any]
    receives_buffers: bool
    kept: list[str]


class _Loan(NamedTuple):
    name: str
    slot: Slot
    average: Tensor | None  # None for a buffer that the average shares with the model
    memory: Tensor  # an alias of what the slot's tensor was
    live: Tensor  # a copy of its values


@contextmanager
def applied(
    average: nn.Module,
    model: nn.Module,
    rules: TensorRules,
    edited_by_train: Collection[str] | None,
    training: Training | None = None,
) -> Iterator[None]:
    """The weights are overwritten, not swapped: FSDP and CUDA graphs hold their addresses."""
    with ExitStack() as stack:
        stack.enter_context(exact_merged_weights(model, edited_by_train))
        with training_form(model, edited_by_train):
            pairs = pairs_of(average, model, rules)
            if any(slot.owner in _holding_average for slot, _ in pairs):
                raise RuntimeError(
                    "the model already holds an average; leave that `applied()` block first"
                )
            loans = _loans(average, model, rules, training)
            lent: dict[str, Tensor] = {}  # the values that the model was given
            written: dict[str, bool] = {}  # the dropped writes, and whether each may be a forward's
            stack.callback(_restore, model, loans, lent, edited_by_train, training, written)
            copies: MutableMapping[int, Tensor] = WeakValueDictionary()
            for module in {slot.owner for slot, _ in pairs}:
                _holding_average[module] = copies
                stack.callback(_holding_average.pop, module, None)
                stack.enter_context(module.register_state_dict_post_hook(_clone_state_views))
                if training is None:
                    stack.enter_context(module.register_load_state_dict_pre_hook(_refuse_load))
            write_(model, pairs)
        lent |= {loan.name: loan.average for loan in loans if loan.average is not None}
        if training:
            stand_ins = {loan.slot.tensor: loan.live for loan in loans}
            stack.enter_context(standing_in(training.optimizers, stand_ins))
        if training and training.receives_buffers:

            def note_received_buffers(*_: Any) -> None:
                hook.remove()
                buffers = (loan for loan in loans if loan.slot.table == "_buffers")
                lent.update({loan.name: loan.slot.tensor.detach().clone() for loan in buffers})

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
    if module in _holding_average:  # a copy of it may be loaded
        raise RuntimeError("the model holds the EMA's average; load it outside `ema.applied()`")


def _loans(
    average: nn.Module, model: nn.Module, rules: TensorRules, training: Training | None
) -> list[_Loan]:
    slots, averages = slots_of(model), slots_of(average)
    values: dict[str, Tensor | None] = {n: averages[n].tensor for n in rules.followed(slots)}
    if training is None:  # a forward pass in training mode would change these
        values |= {
            n: None for n, s in slots.items() if rules.of(n) == SHARE and s.table == "_buffers"
        }
    stays = training is not None and any(map(is_schedule_free, training.optimizers))
    loans, copies = [], {}
    for name, value in values.items():
        tensor = slots[name].tensor
        if id(tensor) not in copies:
            device = tensor.device if value is None or stays else value.device
            copies[id(tensor)] = tensor.detach().to(device, copy=True)
        loans.append(_Loan(name, slots[name], value, tensor.detach(), copies[id(tensor)]))
    return loans


def _restore(
    model: nn.Module,
    loans: list[_Loan],
    lent: Mapping[str, Tensor],
    edited_by_train: Collection[str] | None,
    training: Training | None,
    written: dict[str, bool],
) -> None:
    """`lent` is empty if the average was not written whole."""
    mixed: list[str] = []  # changed by the training, and now by the evaluation too
    with training_form(model, edited_by_train):
        try:
            _sharding.reshard(model)
            for loan in loans:
                if loan.name not in lent or loan.name in (edited_by_train or ()):
                    continue
                is_parameter = loan.slot.table == "_parameters"
                if (training or is_parameter) and _was_written(loan, lent[loan.name]):
                    is_trained = is_parameter and loan.slot.tensor.requires_grad
                    if is_trained or not training:
                        written |= _classified(loan, lent[loan.name])
                        continue
                    training.kept.append(loan.name)
                    if differs(loan.live, lent[loan.name]):
                        mixed.append(loan.name)
        finally:
            loans = [loan for loan in loans if not (training and loan.name in training.kept)]
            _move_back(loans)
            write_(model, list({id(loan.live): (loan.slot, loan.live) for loan in loans}.values()))
    if mixed:
        warnings.warn(
            f"the evaluation changed {_text.some(mixed)}, which the training changes too. It began "
            "from the EMA's average, and the training goes on from its result. To begin from the "
            f"live value, pass policy={{{mixed[0]!r}: 'copy'}}",
            RuntimeWarning,
            stacklevel=2,
        )


def _was_written(loan: _Loan, lent: Tensor) -> bool:
    """Compares the values, because a write through `.data` leaves no other trace.

    A conversion to another dtype or device is no write.
    """
    now = getattr(loan.slot.owner, loan.slot.table).get(loan.slot.key)
    if now is not None and now.dtype != loan.memory.dtype:
        lent = round_to_nearest(lent, loan.memory.dtype).to(now.dtype)
    return now is not None and differs(now, lent)


def _classified(loan: _Loan, lent: Tensor) -> dict[str, bool]:
    """By the loan's name, whether its write may be the forward pass's. Empty for mere rounding."""
    now = getattr(loan.slot.owner, loan.slot.table)[loan.slot.key].detach()
    if now.shape != lent.shape or not now.is_floating_point():
        return {loan.name: False}
    after, live = _sharding.local(now), _sharding.local(loan.live)
    before = convert(_sharding.local(_sharding.placed_like(now, lent)), after.device, after.dtype)
    if projections.is_rounding(before, after):
        return {}
    return {loan.name: projections.is_projection(before, after, live)}


def differs(tensor: Tensor, values: Tensor) -> bool:
    """Whether `tensor` holds something else than it would after a copy from `values`."""
    if tensor.shape != values.shape:
        return True
    found = _sharding.local(tensor.detach())
    if not memory.is_plain(found):
        return False
    expected = _sharding.local(_sharding.placed_like(tensor, values))
    if torch.equal(found, expected := convert(expected, found.device, found.dtype)):
        return False
    return bool(((found != expected) & ((found == found) | (expected == expected))).any())


def _move_back(loans: list[_Loan]) -> None:
    """Undoes a `.half()`, `.cpu()` or reassignment, which would leave the average in the model."""
    for _, slot, average, original, _ in loans:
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
    """A state_dict hook that clones the views, which `applied()` would overwrite on exit."""
    if (copies := _holding_average.get(module)) is None:  # a module that was copied meanwhile
        return
    for key, tensor in (*module._parameters.items(), *module._buffers.items()):
        if isinstance(view := state.get(prefix + key), Tensor) and view is not tensor:
            copy = copies.get(id(tensor))  # tied tensors stay tied
            state[prefix + key] = copies[id(tensor)] = view.clone() if copy is None else copy
