"""An optimizer's saved state, which is that of torch's class unless its moments are packed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchfast.ops.optim.moments import PACKED_KEY
from torchfast.ops.optim.rules import Adam, Rule
from torchfast.optim import conversion, formats
from torchfast.optim import options as shared
from torchfast.optim import state as states
from torchfast.optim.cache import entries_of
from torchfast.optim.internals import (
    is_loaded_by_distributed_checkpoint,
    is_saved_by_distributed_checkpoint,
)
from torchfast.optim.names import in_own_order, regroup_schedulers_

RuleOf = Callable[[Mapping[str, Any]], Rule]

# States of older versions of torch lack these, and get their defaults when they are loaded.
_LATER_OPTIONS = dict.fromkeys(("maximize", "nesterov", "amsgrad", "decoupled_weight_decay"), False)


@dataclass
class _Uncast:
    """Carries a moment past torch's `load_state_dict`, which casts all tensors that it finds."""

    moment: Tensor


def export_(saved: dict[str, Any], moment_keys: Sequence[str]) -> None:
    """Edits a state_dict to match what torch's class would save, except for the moments' format."""
    for group in saved["param_groups"]:
        for name in filter(group.__contains__, (*shared.NAMES, formats.OPTION)):
            del group[name]
            # When loading a flattened state, torch.distributed.checkpoint looks up each key of the
            # live groups. An empty dict satisfies that lookup, and is neither written nor read.
            if is_saved_by_distributed_checkpoint():
                group[name] = {}
        counts_on_cpu = not (group.get("fused") or group.get("capturable"))
        for key in filter(saved["state"].__contains__, group["params"]):
            saved["state"][key] = _exported(saved["state"][key], moment_keys, counts_on_cpu)


def drop_noise_counts_(saved: dict[str, Any], optimizer: Optimizer, rule_of: RuleOf) -> None:
    """Removes from the state_dict `saved` the step counts that only seed stochastic rounding.

    Those are the counts of float16 weights whose update needs none otherwise; `rule_of` gives a
    group's update rule. torch.distributed.checkpoint fails on a key that its files lack, and the
    files of version 0.2 lack these.
    """
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    rules, names = list(map(rule_of, optimizer.param_groups)), formats.chosen_names(optimizer)
    for key, (_, _, parameter, index) in zip(keys, entries_of(optimizer), strict=True):
        is_rounded = formats.format_of(names[index], rules[index]).is_rounded
        if parameter.dtype == torch.float16 and not (rules[index].needs_step_count or is_rounded):
            saved["state"].get(key, {}).pop(states.STEP, None)


def _exported(
    live: dict[str, Any], moment_keys: Sequence[str], counts_on_cpu: bool
) -> dict[str, Any]:
    state = dict(live)
    has_started = state.pop(states.STARTED, True)
    for key in moment_keys:
        if not has_started:  # torch has no moments before the first gradient
            state.pop(key, None)
        elif isinstance(moment := state.get(key), Tensor) and moment.is_sparse:
            state[key] = moment.to_dense()
    if PACKED_KEY in state and is_saved_by_distributed_checkpoint():
        # torch.distributed.checkpoint fills missing keys with fresh moments, so torch's Adam would
        # silently restart them. A number in their place makes that load fail. The packed key comes
        # first, so that the error names it if the files have another format.
        state |= dict.fromkeys(Adam.moments, 0)
    elif state.keys() >= set(Adam.moments) and is_loaded_by_distributed_checkpoint():
        state[PACKED_KEY] = 0  # a broadcast reaches the other ranks only under keys that they have
    if counts_on_cpu and isinstance(count := state.get(states.STEP), Tensor) and not count.is_meta:
        state[states.STEP] = count.cpu()
    return state


def unpack_(saved: dict[str, Any], device: torch.device | str) -> None:
    """Replaces each packed tensor of Adam's moments in the state_dict `saved` by torch's two.

    `exp_avg` and `exp_avg_sq` are made in bfloat16 and put on `device`, one parameter at a time.
    """
    for state in saved["state"].values():
        if isinstance(state, dict) and PACKED_KEY in state:
            moments = conversion.unpacked(state.pop(PACKED_KEY).bfloat16(), torch.bfloat16)
            state.update((key, moment.to(device)) for key, moment in moments.items())


@contextmanager
def loading(optimizer: Optimizer, rule_of: RuleOf, moment_keys: Sequence[str]) -> Iterator[None]:
    """Makes torch's `load_state_dict` validate the state first, and preserve what it would lose.

    torch would drop the options that are not saved, and cast all moments to the parameters' dtypes
    at once, so the moments bypass the cast. The user's own load hooks still see all moments.
    """
    options = {name: shared.read(optimizer, name) for name in shared.NAMES}
    own_groups, own_formats = optimizer.param_groups, list[Any]()

    def take_moments(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
        optimizer.param_groups = optimizer._groups_for(saved)  # type: ignore[attr-defined]
        own_formats.extend(group.get(formats.OPTION) for group in optimizer.param_groups)
        saved = optimizer._adapt_groups(in_own_order(saved, optimizer))  # type: ignore[attr-defined]
        rules = _rules_of(optimizer, saved["param_groups"], rule_of)
        names = formats.chosen_names(optimizer)
        for name, group, rule in zip(names, saved["param_groups"], rules, strict=True):
            # A packed state always loads, so that it can be converted. The step checks its options.
            if not any(PACKED_KEY in (saved["state"].get(key) or ()) for key in group["params"]):
                formats.check_group(name, group, rule, stacklevel=4)
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        rest = dict(saved["state"])
        for key, (_, name, parameter, index) in zip(keys, entries_of(optimizer), strict=True):
            if not (state := saved["state"].get(key)):
                continue
            state = _without_placeholders(state, moment_keys, name)
            states.require_fit(state, moment_keys, rules[index], parameter, name)
            format = formats.format_for(parameter, formats.format_of(names[index], rules[index]))
            taken = [k for k in (*moment_keys, PACKED_KEY) if state.get(k) is not None]
            dense = {k: conversion.as_plain_moment(state[k], parameter) for k in taken}
            moments = conversion.converted(dense, moment_keys, format, parameter)
            rest[key] = {k: value for k, value in state.items() if k not in taken}
            rest[key].update((k, _Uncast(moment)) for k, moment in moments.items())
            if isinstance(rows := state.get(states.ROWS), Tensor):
                rest[key][states.ROWS] = _Uncast(rows.to(parameter.device, copy=True))
        regroup_schedulers_(optimizer, own_groups)
        return {**saved, "state": rest}

    def restore(_: Any) -> None:
        for name, value in options.items():
            shared.write(optimizer, name, value)
        for group, own in zip(optimizer.param_groups, own_formats, strict=True):
            group.pop(formats.OPTION, None)
            if own:
                group[formats.OPTION] = own
            if optimizer.defaults.get("cautious_weight_decay"):  # a state of torch's lacks it
                group.setdefault("cautious_weight_decay", True)

    with (
        optimizer.register_load_state_dict_pre_hook(take_moments),
        optimizer.register_load_state_dict_post_hook(restore, prepend=True),
    ):
        try:
            yield
        except BaseException:
            optimizer.param_groups = own_groups
            raise


def _without_placeholders(
    state: Mapping[str, Any], moment_keys: Sequence[str], name: str
) -> dict[str, Any]:
    """Returns one parameter's saved `state` without placeholders for torch.distributed.checkpoint.

    These are mainly the integers that `_exported` puts under `moment_keys` in place of tensors.
    Raises, naming the parameter `name`, if its packed moments were saved but not loaded.
    """
    marks = {key for key in (*moment_keys, PACKED_KEY) if type(state.get(key)) is int}
    if marks.issuperset(Adam.moments) and not isinstance(state.get(PACKED_KEY), Tensor):
        raise ValueError(
            f"the checkpoint holds packed moments for {name}. Load it into an optimizer with "
            'moments="packed", and then call convert_moments()'
        )
    marks = marks if PACKED_KEY in state else set()
    marks |= {states.STEP} if isinstance(state.get(states.STEP), dict) else set()
    return {key: value for key, value in state.items() if key not in marks}


def unwrap_moments_(optimizer: Optimizer) -> None:
    """Replaces each `_Uncast` wrapper in the optimizer's state by the tensor inside it.

    The wrappers keep `load_state_dict` from casting the moments. This runs in `__setstate__`, so
    that a subclass sees tensors.
    """
    for state in optimizer.state.values():
        if isinstance(state, dict):
            state.update({k: value.moment for k, value in state.items() if type(value) is _Uncast})


def _rules_of(optimizer: Optimizer, groups: list[dict[str, Any]], rule_of: RuleOf) -> list[Rule]:
    """Returns the update rule that `rule_of` makes from each of a state_dict's parameter `groups`.

    Raises ValueError if their sizes differ from the optimizer's groups, or an option is missing.
    """
    sizes = [[len(group["params"]) for group in each] for each in (groups, optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"the state's groups have {sizes[0]} parameters, not {sizes[1]} as the optimizer's "
            "param_groups do"
        )
    try:
        return [rule_of({**_LATER_OPTIONS, **group}) for group in groups]
    except KeyError as error:
        raise ValueError(
            f"the state is not one of {type(optimizer).__name__}: its groups lack {error}"
        ) from None


def upgrade_pickle_(optimizer: Optimizer) -> None:
    """Moves what a pickle of version 0.1 kept in attributes into the groups and the state."""
    attributes = vars(optimizer)
    if "_max_grad_norm" in attributes:
        shared.write(optimizer, "max_grad_norm", attributes.pop("_max_grad_norm"))
        shared.write(optimizer, "skip_nonfinite", attributes.pop("skip_nonfinite"))
    for parameter, (buffer, flag) in attributes.pop("_started", {}).items():
        if optimizer.state.get(parameter, {}).get("momentum_buffer") is buffer and not flag:
            optimizer.state[parameter][states.STARTED] = flag
