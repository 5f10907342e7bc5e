"""Writes and reads an EMA's state_dict. It also reads that of a model or an AveragedModel."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfast.common import _checks, _files, _held_ema, _sharding, _text
from torchfast.common._copying import has_own_class
from torchfast.common._wrappers import uncompiled_key
from torchfast.ema.conform import convert, take_shape_and_values
from torchfast.ema.rules import TensorRules, is_batch_count, is_frozen_in_norm_layer
from torchfast.ema.slots import mismatched, require_match, slots_of
from torchfast.ema.timing import Timing
from torchfast.ops import memory

_FORMAT = 1
_KEYS = "averages", "updates", "skipped", "cadence"


class State(NamedTuple):
    averages: Sequence[Mapping[str, Any]]
    updates: int
    skipped: int
    timing: Timing

    def to_dict(self) -> dict[str, Any]:
        values = self.averages, self.updates, self.skipped, self.timing.to_json()
        return {"format": _FORMAT, **dict(zip(_KEYS, values, strict=True))}


@dataclass(frozen=True)
class LoadReport:
    """The tensors that `load_state_dict(..., strict=False)` skipped. It is true if there are any.

        if report := ema.load_state_dict(model.state_dict(), updates=0, strict=False):
            print(report)

    Args:
        missing_keys: The names that are in the average, but not in the state.
        unexpected_keys: The names that are in the state, but not in the average.
        mismatched_keys: The names that are in both, with another shape or kind of dtype.
    """

    missing_keys: tuple[str, ...] = ()
    unexpected_keys: tuple[str, ...] = ()
    mismatched_keys: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, list[str]]:
        """Returns the three fields as lists, ready for JSON."""
        return {kind: list(names) for kind, names in vars(self).items()}

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        rows = [
            (n, kind.removesuffix("_keys")) for kind, names in vars(self).items() for n in names
        ]
        return _text.table(("Left out", "Reason"), rows) if rows else "Nothing was left out."


def weights_of(average: nn.Module, rules: TensorRules, to_clone: Collection[str]) -> dict[str, Any]:
    """Returns the state_dict of the EMA module `average`, without what is not to be saved.

    It omits the frozen tensors that `rules` takes from the model, quantisation constants, and
    nested EMAs. Its tensors are views, except those named in `to_clone`.
    """
    weights = average.state_dict()
    constants = _constants_of_quantised_layers(weights, average, rules) | _held_ema.keys_in(weights)
    for name in list(weights):
        if name in constants or not rules.is_saved(name):
            del weights[name]
        elif name in to_clone:
            weights[name] = weights[name].clone()
    return weights


def _constants_of_quantised_layers(
    names: Collection[str], average: nn.Module, rules: TensorRules
) -> set[str]:
    """The entries that a quantised weight adds to a state_dict, such as its scales.

    They never change, so they are neither saved nor loaded.
    """
    slots = slots_of(average)
    layers = tuple(
        name.removesuffix(slot.key)
        for name, slot in slots.items()
        if has_own_class(slot.tensor)
        and not (rules.is_saved(name) and slot.tensor.is_floating_point())
    )
    return {name for name in names if name not in slots and str(name).startswith(layers)}


def is_own(saved: Mapping[str, Any]) -> bool:
    return isinstance(saved.get("format"), int)


def read(
    saved: Any, updates: int | None, current: State, rules: TensorRules, average: nn.Module
) -> State:
    """Parses `saved`, the state_dict of a ModelEMA, a model or an AveragedModel, into a `State`.

    `updates`, if given, is the update count. `current`, `rules` and `average` are the state, the
    per-tensor rules and the first averaged module of the EMA that will load the result.
    """
    if not isinstance(saved, Mapping):
        raise TypeError(f"the state must be a dict, not a {type(saved).__name__}")
    if is_own(saved):
        state = _read_own(saved, current)
        _require_no_precision_loss(current.averages[0], state.averages[0], rules)
    else:
        state = _read_plain(saved, updates, current, rules)
    found, expected = state.averages[0], current.averages[0]
    extra = _constants_of_quantised_layers(found, average, rules) | _held_ema.keys_in(found)
    extra.update(filter(is_batch_count, found.keys() - expected.keys()))
    counts = {k: v for k, v in expected.items() if is_batch_count(k) and k not in found}
    return state._replace(
        averages=[
            counts | {k: v for k, v in each.items() if k not in extra} for each in state.averages
        ],
        updates=_checks.integer("the update count", state.updates if updates is None else updates),
        skipped=_checks.integer("the count of skipped updates", state.skipped),
    )


def unsaved_norm_tensors(saved: Mapping[str, Any], model: nn.Module | None) -> list[str]:
    """Returns the names of the frozen tensors of norm layers, if the EMA state `saved` has none.

    These are the statistics and frozen weights of layers such as BatchNorm in `model`. torchfast
    0.2 did not save them with `trainable_only`.
    """
    slots = slots_of(model) if model is not None and is_own(saved) else {}
    names = [name for name, slot in slots.items() if is_frozen_in_norm_layer(slot)]
    return names if names and saved["averages"][0].keys().isdisjoint(names) else []


def keep_what_fits(
    state: State, current: State, resizable: Collection[str]
) -> tuple[State, LoadReport]:
    """Returns a loaded `state` without the tensors that do not match the EMA's `current` state.

    It also returns a report of the missing, unexpected and mismatched names. The buffers named in
    `resizable` may differ in shape.
    """
    expected, found = current.averages[0], state.averages[0]
    # If a layer's parameters do not match, its masks and observers must not be resized either.
    layers = tuple(n[: n.rfind(".") + 1] for n in mismatched(expected, found, resizable))
    resizable = [name for name in resizable if not name.startswith(layers)]
    report = LoadReport(
        tuple(name for name in expected if name not in found),
        tuple(name for name in found if name not in expected),
        tuple(mismatched(expected, found, resizable)),
    )
    left_out = {*report.missing_keys, *report.unexpected_keys, *report.mismatched_keys}
    averages = [{k: v for k, v in each.items() if k not in left_out} for each in state.averages]
    return state._replace(averages=averages), report


def require_loadable(
    state: State, current: State, resizable: Collection[str], strict: bool
) -> None:
    for expected, found in zip(current.averages, state.averages, strict=True):
        if not strict:
            expected = {name: value for name, value in expected.items() if name in found}
        require_match(expected, found, "the state", resizable)
        _require_ties_hold(expected, found)


def _read_own(saved: Mapping[str, Any], current: State) -> State:
    _files.require_format(saved["format"], _FORMAT, "the state")
    if missing := [key for key in _KEYS if key not in saved]:
        raise ValueError(f"the state lacks {_text.some(missing)}")
    if (count := len(saved["averages"])) != len(current.averages):
        raise ValueError(f"the state has {count} averages, not {len(current.averages)}")
    try:
        timing = current.timing.restored(saved["cadence"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"the state's schedules cannot be restored ({_text.brief(error)})"
        ) from error
    return State(saved["averages"], saved["updates"], saved["skipped"], timing)


def _require_no_precision_loss(expected: Mapping[str, Any], found: Any, rules: TensorRules) -> None:
    for name, tensor in expected.items():
        saved = found.get(name)
        floats = all(isinstance(t, Tensor) and t.is_floating_point() for t in (tensor, saved))
        if floats and saved.itemsize > rules.dtype_for(tensor).itemsize:
            raise ValueError(
                f"{name} would lose precision; create the EMA with dtype={saved.dtype}"
            )


def _read_plain(
    saved: Mapping[str, Any], updates: Any, current: State, rules: TensorRules
) -> State:
    expected, weights = current.averages[0], dict(saved)
    if "n_averaged" in weights and "n_averaged" not in expected:  # AveragedModel
        updates = weights.pop("n_averaged")
    if updates is None:
        raise ValueError(
            "a model's state_dict holds no update count; write load_state_dict(state, updates=n)"
        )
    weights = {uncompiled_key(k): value for k, value in weights.items()}
    while weights and all(k.startswith("module.") for k in weights):
        if expected.keys() <= weights.keys():
            break
        weights = {k.removeprefix("module."): value for k, value in weights.items()}
    weights = {name: value for name, value in weights.items() if rules.is_saved(name)}
    return State([weights] * len(current.averages), updates, 0, current.timing)


def _require_ties_hold(expected: Mapping[str, Any], found: Mapping[str, Any]) -> None:
    first: dict[object, str] = {}
    for name, tensor in expected.items():
        if not isinstance(tensor, Tensor):
            continue
        memory.require_readable(found[name], f"the state's {name}")
        if tensor.numel() == 0:  # empty tensors all have one address
            continue
        tied = first.setdefault(memory.identity(tensor), name)
        if tied != name and not _same_values(found[tied], found[name]):
            raise ValueError(f"{tied} and {name} are tied in the average, but differ in the state")


def _same_values(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    return memory.identity(a) == memory.identity(b) or bool(((a == b) | (a != a) & (b != b)).all())


def write(weights: Mapping[str, Any], average: nn.Module, rules: TensorRules) -> None:
    with torch.inference_mode(False):
        for name, slot in slots_of(average).items():
            if name in weights and weights[name].shape != slot.tensor.shape:
                take_shape_and_values(slot, weights[name])
        slots = {n: s for n, s in rules.followed(slots_of(average)).items() if rules.is_saved(n)}
        for slot in slots.values():  # after `.half()` on the average, loading would round
            if slot.tensor.dtype != (dtype := rules.dtype_for(slot.tensor)):
                convert(slot.tensor, dtype, slots)
    targets = average.state_dict()
    for name, target in list(targets.items()):  # edited in place, to keep its metadata
        if name in weights:
            targets[name] = _sharding.placed_like(target, weights[name])
        else:
            del targets[name]
    with memory.writing(any(slot.tensor.is_inference() for slot in slots.values())):
        average.load_state_dict(targets, strict=False)


def warn_of_saved_timing(saved: Timing, given: Timing) -> None:
    def describe(timing: Timing) -> str:
        return (
            f"{', '.join(map(repr, timing.decays))} with start={timing.start}, every={timing.every}"
        )

    warnings.warn(
        f"the state's schedule, {describe(saved)}, replaces this EMA's, {describe(given)}. To keep "
        'yours, load `state | {"cadence": ema.state_dict()["cadence"]}` instead',
        UserWarning,
        stacklevel=3,
    )


def warn_of_merged_weights(name: str) -> None:
    warnings.warn(
        f"train() edits {name}, and a model's state_dict does not tell in which mode it was taken. "
        "It is loaded as one of eval mode, like that of ema.ema; take it after model.eval()",
        UserWarning,
        stacklevel=3,
    )
