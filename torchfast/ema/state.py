"""The saved form of an EMA, and those of other libraries."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfast import _checks, _files, _sharding, _text
from torchfast.ema.cadence import Cadence
from torchfast.ema.conform import convert
from torchfast.ema.recipe import SHARE, Recipe
from torchfast.ema.slots import require_match, slots_of
from torchfast.ops import memory

_FORMAT = 1


class State(NamedTuple):
    averages: Sequence[Mapping[str, Any]]
    updates: int
    skipped: int
    cadence: Cadence

    def to_dict(self) -> dict[str, Any]:
        return {"format": _FORMAT, **self._asdict(), "cadence": self.cadence.to_json()}


def weights_of(average: nn.Module, recipe: Recipe) -> dict[str, Any]:
    weights = average.state_dict()
    for name in [name for name in weights if recipe.rule(name) == SHARE]:
        del weights[name]
    return weights


def read(saved: Any, updates: int | None, current: State, recipe: Recipe) -> State:
    """Checks a state of either form against the current one."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"the state must be a dict, not a {type(saved).__name__}")
    if isinstance(saved.get("format"), int):
        state = _read_own(saved, current)
        _require_all_digits(current.averages[0], state.averages[0], recipe)
    else:
        state = _read_plain(saved, updates, current, recipe)
    for expected, found in zip(current.averages, state.averages, strict=True):
        require_match(expected, found, "the state")
        _require_loadable(expected, found)
    return state._replace(
        updates=_checks.integer("the update count", state.updates if updates is None else updates),
        skipped=_checks.integer("the count of skipped updates", state.skipped),
    )


def _read_own(saved: Mapping[str, Any], current: State) -> State:
    _files.require_format(saved["format"], _FORMAT, "the state")
    if missing := [key for key in State._fields if key not in saved]:
        raise ValueError(f"the state lacks {_text.some(missing)}")
    if (count := len(saved["averages"])) != len(current.averages):
        raise ValueError(f"the state has {count} averages, not {len(current.averages)}")
    try:
        cadence = current.cadence.restored(saved["cadence"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"the state's schedules cannot be restored ({_text.brief(error)})"
        ) from error
    return State(saved["averages"], saved["updates"], saved["skipped"], cadence)


def _require_all_digits(expected: Mapping[str, Any], found: Any, recipe: Recipe) -> None:
    for name, tensor in expected.items():
        saved = found.get(name)
        floats = all(isinstance(t, Tensor) and t.is_floating_point() for t in (tensor, saved))
        if floats and saved.itemsize > recipe.dtype_for(tensor).itemsize:
            raise ValueError(f"{name} would lose digits; create the EMA with dtype={saved.dtype}")


def _read_plain(saved: Mapping[str, Any], updates: Any, current: State, recipe: Recipe) -> State:
    expected, weights = current.averages[0], dict(saved)
    if "n_averaged" in weights and "n_averaged" not in expected:  # AveragedModel
        updates = weights.pop("n_averaged")
    if updates is None:
        raise ValueError(
            "a model's state_dict holds no update count; write load_state_dict(state, updates=n)"
        )
    weights = {f".{k}".replace("._orig_mod.", ".")[1:]: value for k, value in weights.items()}
    while weights and all(k.startswith("module.") for k in weights):
        if expected.keys() <= weights.keys():
            break
        weights = {k.removeprefix("module."): value for k, value in weights.items()}
    weights = {name: value for name, value in weights.items() if recipe.rule(name) != SHARE}
    return State([weights] * len(current.averages), updates, 0, current.cadence)


def _require_loadable(expected: Mapping[str, Any], found: Mapping[str, Any]) -> None:
    first: dict[object, str] = {}
    for name, tensor in expected.items():
        if not isinstance(tensor, Tensor):
            continue
        memory.require_readable(found[name], f"the state's {name}")
        tied = first.setdefault(memory.identity(tensor), name)
        if tied != name and not _same_values(found[tied], found[name]):
            raise ValueError(f"{tied} and {name} are tied in the average, but differ in the state")


def _same_values(a: Tensor, b: Tensor) -> bool:
    return memory.identity(a) == memory.identity(b) or bool(((a == b) | (a != a) & (b != b)).all())


def write(weights: Mapping[str, Any], average: nn.Module, recipe: Recipe) -> None:
    slots = recipe.followed(slots_of(average))
    with torch.inference_mode(False):
        for slot in slots.values():  # after `.half()`, loading would lose digits
            if slot.tensor.dtype != (dtype := recipe.dtype_for(slot.tensor)):
                convert(slot.tensor, dtype, slots)
    targets = average.state_dict()
    for name, target in list(targets.items()):  # edited in place, to keep its metadata
        if name in weights:
            targets[name] = _sharding.placed_like(target, weights[name])
        else:
            del targets[name]
    with memory.writing(any(slot.tensor.is_inference() for slot in slots.values())):
        average.load_state_dict(targets, strict=False)
