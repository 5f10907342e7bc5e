"""Pairs the parameters of a saved state with an optimizer's by their names, if both have names."""

from typing import Any

from torch.optim import Optimizer

from torchfast.common import _text
from torchfast.common._wrappers import uncompiled_key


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
                f"the state has other parameters, and {_text.some(moved)} in another place"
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


def _has_names(group: dict[str, Any]) -> bool:
    return len(group.get("param_names", ())) == len(group["params"])


def _without_names(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "param_names"}


def _names_in(groups: list[dict[str, Any]]) -> list[str]:
    """The names as they are without the wrappers of torch.compile, checkpointing and DDP."""
    names = [uncompiled_key(name) for group in groups for name in group.get("param_names", ())]
    names = [name.replace("_checkpoint_wrapped_module.", "") for name in names]
    is_wrapped = all(name.startswith("module.") for name in names)
    return [name.removeprefix("module.") for name in names] if is_wrapped else names
