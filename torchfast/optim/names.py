"""Pairs the parameters of a saved state with an optimizer's by their names, if both have names."""

import gc
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchfast.common import _text
from torchfast.common._wrappers import uncompiled_key

_PER_GROUP = "base_lrs", "max_lrs", "min_lrs", "lr_lambdas", "_last_lr"


def in_own_order(saved: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """Returns the state with the optimizer's groups and order, since torch loads by position."""
    groups, own_groups = saved["param_groups"], optimizer.param_groups
    if not all(map(_has_names, (*groups, *own_groups))):
        return saved
    if any(isinstance(key, str) for group in groups for key in group["params"]):
        # torch.distributed.checkpoint has reordered all but the names.
        return saved | {"param_groups": [_without_names(group) for group in groups]}
    names, own_names = _names_in(groups), _names_in(own_groups)
    if len(set(names)) < len(names) or len(set(own_names)) < len(own_names):
        return saved
    if set(names) != set(own_names):  # renamed parameters still pair up by position
        if moved := [
            a for a, b in zip(names, own_names, strict=False) if a != b and a in own_names
        ]:
            raise ValueError(
                f"the state has other parameters than the optimizer, and {_text.some(moved)} in "
                "another place, so they can be matched neither by name nor by position"
            )
        return saved

    saved_places = ((i, key) for i, group in enumerate(groups) for key in group["params"])
    if len(groups) != len(own_groups):  # the optimizer's own options would be lost
        raise ValueError(f"the state has {len(groups)} parameter groups, not {len(own_groups)}")
    places, remaining = dict(zip(names, saved_places, strict=True)), iter(own_names)
    reordered = []
    for index, own in enumerate(own_groups):
        found = [places[next(remaining)] for _ in own["params"]]
        if len(sources := {i for i, _ in found} or {index}) > 1:
            raise ValueError(
                f"the parameters of group {index} are in the groups {sorted(sources)} of the "
                "state, so it is unknown whose options they should get"
            )
        reordered.append(_without_names(groups[min(sources)]) | {"params": [k for _, k in found]})
    return saved | {"param_groups": reordered}


def grouped_as_saved(saved: dict[str, Any], optimizer: Optimizer) -> list[dict[str, Any]] | None:
    """Returns the optimizer's parameters, regrouped by name as in the state_dict `saved`.

    Each new group has the options of the group that its first parameter is in now. Returns None
    unless both sides have the same, unique parameter names.
    """
    groups, own_groups = saved["param_groups"], optimizer.param_groups
    is_plain = all(g["params"] and type(g["params"][0]) is int for g in groups)
    if not (is_plain and all(map(_has_names, (*groups, *own_groups)))):
        return None
    names, own_names = _names_in(groups), _names_in(own_groups)
    if sorted(names) != sorted(own_names) or len(set(names)) < len(names):
        return None
    members = (
        (g, *each) for g in own_groups for each in zip(g["params"], g["param_names"], strict=True)
    )
    own = dict(zip(own_names, members, strict=True))
    remaining, regrouped = iter(names), []
    for group in groups:
        sources, parameters, labels = zip(
            *(own[next(remaining)] for _ in group["params"]), strict=True
        )
        regrouped.append(sources[0] | {"params": list(parameters), "param_names": list(labels)})
    return regrouped


def regroup_schedulers_(optimizer: Optimizer, old_groups: list[dict[str, Any]]) -> None:
    """Gives a scheduler's lists an entry for each new group. LambdaLR does not save all of them."""
    if optimizer.param_groups is old_groups or "initial_lr" not in old_groups[0]:
        return
    old = {p: index for index, group in enumerate(old_groups) for p in group["params"]}
    sources = [old[group["params"][0]] for group in optimizer.param_groups]
    if sources == list(range(len(old_groups))):
        return
    for scheduler in (each for each in gc.get_objects() if issubclass(type(each), LRScheduler)):
        for name in _PER_GROUP if vars(scheduler).get("optimizer") is optimizer else ():
            if (values := vars(scheduler).get(name)) and len(values) == len(old_groups):
                setattr(scheduler, name, [values[index] for index in sources])


def _has_names(group: dict[str, Any]) -> bool:
    return len(group.get("param_names", ())) == len(group["params"])


def _without_names(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "param_names"}


def _names_in(groups: list[dict[str, Any]]) -> list[str]:
    """Returns the groups' `param_names`, without what torch.compile, checkpointing and DDP add."""
    names = [uncompiled_key(name) for group in groups for name in group.get("param_names", ())]
    names = [name.replace("_checkpoint_wrapped_module.", "") for name in names]
    is_wrapped = all(name.startswith("module.") for name in names)
    return [name.removeprefix("module.") for name in names] if is_wrapped else names
