"""Finds the weights of a model in a checkpoint of any layout, and chooses among them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfast.common import _text
from torchfast.common._states import mismatch, state_of, with_tied_keys
from torchfast.common._wrappers import uncompiled_key
from torchfast.ema.libraries import shadow

AVERAGE, LIVE = "average", "live"
# The last of these words in a candidate's name tells its kind.
_KINDS = dict.fromkeys(("ema", "average", "averages", "averaged", "swa", "shadow"), AVERAGE)
_KINDS |= dict.fromkeys(("live", "online", "current", "noema", "nonema"), LIVE)
# Lightning's SWA state is skipped: it starts as the initial weights, and its final result is
# copied into the model.
_LIGHTNING_SWA = "StochasticWeightAveraging"
_MAY_LEAVE_OUT_FROZEN = re.compile(r"(averages/\d+|live_weights|checkpoint-\d+/ema|ema\.pt)\b")


class Candidate(NamedTuple):
    """One set of weights found in a checkpoint: the tensors under one key prefix of one dict.

    `name` is its path, such as `state_dict/model`. `kind` is "average" (as of an EMA), "live" (the
    trained weights themselves), or None if not known.
    """

    name: str
    kind: str | None
    state: dict[str, Any]


def choose(model: nn.Module, checkpoint: Any, take: str | None) -> Candidate:
    """Returns the checkpoint's weights for `model`: by default the averaged (EMA) ones, if any.

    `take` is "average", "live" (not averaged), or a path in the checkpoint such as
    `state_dict/model`. Raises ValueError unless exactly one such set of weights fits the model.
    """
    found = list(_candidates(model, checkpoint))
    if not found:
        raise ValueError(
            f"it has none of the model's keys, such as {_text.some(state_of(model), 3)}"
        )
    whole = [each for each in found if not mismatch(model, each.state)]
    found = [_with_missing_tensors(model, each, whole) for each in found]
    fitting = [each for each in found if not mismatch(model, each.state)]
    # An average that does not fit raises an error, instead of falling back to other weights.
    has_average = any(each.kind == AVERAGE for each in found)
    if not (take or has_average) and (other := _unknown_average(model, checkpoint)):
        raise ValueError(
            f"{other} seems to belong to an average, whose names are not the model's. "
            "--take live takes the live weights"
        )
    take = take or (AVERAGE if has_average else LIVE)

    def asked_among(candidates: list[Candidate]) -> list[Candidate]:
        named = [each for each in candidates if take in (each.name, each.kind)]
        return named or [each for each in candidates if take == LIVE and each.kind is None]

    asked = _distinct(asked_among(fitting))
    if len(asked) == 1:
        return asked[0]
    names = ", ".join(each.name for each in fitting)
    if asked:
        raise ValueError(f"several of its weights fit the model. Choose with --take among: {names}")
    advice = f". --take chooses among: {names}" * bool(fitting)
    if unfit := asked_among(found):
        nearest = max(unfit, key=lambda each: len(each.state.keys() & state_of(model).keys()))
        raise ValueError(
            f"{nearest.name} does not fit the model: {mismatch(model, nearest.state)}{advice}"
        )
    raise ValueError(f"it has no weights named {take}{advice}")


def _unknown_average(model: nn.Module, checkpoint: Any) -> str | None:
    """Looks in the checkpoint for averaged (EMA) weights whose keys are not the model's.

    Returns the path of the first matrix whose name suggests such an average, or None.
    """
    own = tuple(state_of(model))
    for path, table in _dicts_in(checkpoint, (), set()):
        for key, value in table.items():
            is_other = isinstance(value, Tensor) and value.ndim > 1 and not str(key).endswith(own)
            if is_other and _kind_of(name := "/".join((*path, str(key)))) == AVERAGE:
                return name
    return None


def _candidates(model: nn.Module, checkpoint: Any) -> Iterator[Candidate]:
    own = state_of(model)
    # Older versions of a library may have saved what the model now leaves out.
    unsaved = {uncompiled_key(name) for name, _ in model.named_buffers()} - own.keys()
    tables = dict(_dicts_in(checkpoint, (), set()))
    for path, table in tables.items():
        if shadow.is_shadow_state(table):
            parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
            named = shadow.named(table, model, {})
            state = {
                k: v
                for k, v in named.items()
                if k in parameters and v.data_ptr() != own[k].data_ptr()
            }
            yield Candidate("/".join((*path, "shadow_params")), AVERAGE, state)
        state = {uncompiled_key(k): v for k, v in table.items() if isinstance(k, str)}
        for prefix in _prefixes(state, own):
            inside = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            name = "/".join(filter(None, (*path, prefix.rstrip(".")))) or "state_dict"
            kind = _kind_of(name)
            is_lightnings = path == ("state_dict",) and ("current_model_state",) in tables
            if kind is None and ("n_averaged" in state or is_lightnings):  # of an AveragedModel
                kind = AVERAGE
            inside = {k: v for k, v in inside.items() if k not in unsaved}
            yield Candidate(name, kind, with_tied_keys(model, inside))


def _dicts_in(
    value: Any, path: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], Mapping[Any, Any]]]:
    """Each dict inside `value`, with the keys that lead to it. A pickled module gives its state."""
    if not isinstance(value, Mapping | list | tuple) or id(value) in seen or len(path) > 8:
        return
    if _LIGHTNING_SWA in path or (isinstance(value, Mapping) and value.get("n_averaged", 1) == 0):
        return
    seen.add(id(value))
    attributes = getattr(value, "__dict__", {})
    if "_modules" in attributes:
        yield path, dict(_state_of_pickled(value, ""))
        return
    if isinstance(value, Mapping):
        yield path, value
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    for key, item in (*items, *attributes.items()):
        yield from _dicts_in(item, (*path, str(key)), seen)


def _state_of_pickled(module: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    attributes = vars(module)
    for name, tensor in (attributes["_parameters"] | attributes["_buffers"]).items():
        if tensor is not None and name not in attributes.get("_non_persistent_buffers_set", ()):
            yield prefix + name, tensor
    for name, child in attributes["_modules"].items():
        if child is not None:
            yield from _state_of_pickled(child, f"{prefix}{name}.")


def _prefixes(state: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """Returns the prefixes, such as `module.`, under which `state` holds the keys of `own`.

    `own` is the model's state_dict. A prefix counts if it has the most matches, or if it has a word
    for averaged or live weights, such as `ema.`, and all its keys match.
    """
    matches = Counter[str]()
    for key in (key for key, value in state.items() if isinstance(value, Tensor)):
        starts = (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        matches.update(key[:start] for start in starts if key[start:] in own)
    sizes = {prefix: sum(key.startswith(prefix) for key in state) for prefix in matches}
    most = max(matches.values(), default=0)
    return [
        p for p, count in matches.items() if count == most or (count == sizes[p] and _kind_of(p))
    ]


def _kind_of(name: str) -> str | None:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    words = re.sub(r"\b(no|non) ema\b", r"\1ema", " ".join(words).lower()).split()
    return next((_KINDS[word] for word in reversed(words) if word in _KINDS), None)


def _with_missing_tensors(
    model: nn.Module, partial: Candidate, whole: list[Candidate]
) -> Candidate:
    """Returns the weights `partial`, with missing tensors taken from a complete set in `whole`.

    Saved averages often omit buffers, and torchfast's EMA also the frozen weights. Nothing is
    filled in unless `whole` has exactly one distinct set of another kind (averaged or live).
    """
    others = _distinct([each for each in whole if each.kind != partial.kind])
    if partial.kind is None or len(others) != 1:
        return partial
    has_all_parameters = all(
        name in partial.state for name, p in model.named_parameters() if p.requires_grad
    )
    if has_all_parameters or _MAY_LEAVE_OUT_FROZEN.search(partial.name):
        return partial._replace(state=others[0].state | partial.state)
    return partial


def _distinct(candidates: list[Candidate]) -> list[Candidate]:
    """Returns the sets of weights in `candidates`, without those that equal an earlier one."""
    kept: list[Candidate] = []
    for candidate in candidates:
        tensors = [(k, v) for k, v in candidate.state.items() if isinstance(v, Tensor)]
        if not any(all(torch.equal(v, each.state[k]) for k, v in tensors) for each in kept):
            kept.append(candidate)
    return kept
