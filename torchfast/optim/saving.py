"""An optimizer's saved state, which is that of the torch optimizer of the same name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchfast.ops.optim.moments import wide_dtype
from torchfast.ops.optim.rules import Rule
from torchfast.optim import options as shared
from torchfast.optim import state as states
from torchfast.optim.internals import is_saved_by_distributed_checkpoint
from torchfast.optim.plan import entries_of

RuleOf = Callable[[Mapping[str, Any]], Rule]

# States of older versions of torch lack these, and get their defaults when they are loaded.
_LATER_OPTIONS = dict.fromkeys(("maximize", "nesterov", "amsgrad", "decoupled_weight_decay"), False)


def export_(saved: dict[str, Any], moment_keys: Sequence[str]) -> None:
    """Turns a state_dict into what torch's class would have saved, but for the moments' dtype."""
    for group in saved["param_groups"]:
        for name in filter(group.__contains__, shared.NAMES):
            del group[name]
            # torch.distributed.checkpoint's flat form looks up each key of the live groups when it
            # loads. An empty dict is found there, and yet is neither written to a file nor read.
            if is_saved_by_distributed_checkpoint():
                group[name] = {}
        counts_on_cpu = not (group.get("fused") or group.get("capturable"))
        for key in filter(saved["state"].__contains__, group["params"]):
            saved["state"][key] = _exported(saved["state"][key], moment_keys, counts_on_cpu)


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
    if counts_on_cpu and isinstance(count := state.get(states.STEP), Tensor) and not count.is_meta:
        state[states.STEP] = count.cpu()
    return state


@contextmanager
def loading(optimizer: Optimizer, rule_of: RuleOf, moment_keys: Sequence[str]) -> Iterator[None]:
    """Makes torch's `load_state_dict` check the state first, and keep what it would lose.

    That is the precision of the moments, which it casts to the parameters' dtypes, and the options
    that are not saved. The user's own hooks see what torch's class would show them.
    """
    options = {name: shared.read(optimizer, name) for name in shared.NAMES}
    moments: list[tuple[Tensor, str, Tensor]] = []

    def check(_: Any, saved: dict[str, Any]) -> None:
        moments.extend(_checked_moments(optimizer, saved, rule_of, moment_keys))

    def restore(_: Any) -> None:
        for name, value in options.items():
            shared.write(optimizer, name, value)
        for parameter, key, moment in moments:
            optimizer.state[parameter][key] = moment.to(parameter.device, wide_dtype(parameter))

    with (
        optimizer.register_load_state_dict_pre_hook(check),
        optimizer.register_load_state_dict_post_hook(restore, prepend=True),
    ):
        yield


def _checked_moments(
    optimizer: Optimizer, saved: dict[str, Any], rule_of: RuleOf, moment_keys: Sequence[str]
) -> Iterator[tuple[Tensor, str, Tensor]]:
    groups = saved["param_groups"]
    sizes = [[len(group["params"]) for group in each] for each in (groups, optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"the state's groups have {sizes[0]} parameters, not {sizes[1]}")
    try:
        rules = [rule_of({**_LATER_OPTIONS, **group}) for group in groups]
    except KeyError as error:
        raise ValueError(
            f"the state is not one of {type(optimizer).__name__}: its groups lack {error}"
        ) from None
    keys = [key for group in groups for key in group["params"]]
    for key, (_, name, parameter, group) in zip(keys, entries_of(optimizer), strict=True):
        state = saved["state"].get(key, {})
        states.require_fit(state, moment_keys, rules[group], parameter, name)
        yield from ((parameter, k, state[k]) for k in moment_keys if state.get(k) is not None)


def upgrade_pickle_(optimizer: Optimizer) -> None:
    """Moves what a pickle of version 0.1 kept in attributes into the groups and the state."""
    attributes = vars(optimizer)
    if "_max_grad_norm" in attributes:
        shared.write(optimizer, "max_grad_norm", attributes.pop("_max_grad_norm"))
        shared.write(optimizer, "skip_nonfinite", attributes.pop("skip_nonfinite"))
    for parameter, (buffer, flag) in attributes.pop("_started", {}).items():
        if optimizer.state.get(parameter, {}).get("momentum_buffer") is buffer and not flag:
            optimizer.state[parameter][states.STARTED] = flag
