"""The options for clipping and skipping, which apply to all parameter groups at once.

Wrappers forward `param_groups` and `defaults`, and not attributes, so that is where these options
are kept. While one is off it is absent, and the groups are those of torch's class.
"""

from operator import methodcaller
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchfast.common import _checks

NAMES = "max_grad_norm", "skip_nonfinite", "skip_grad_norm"

ONLY_A_SHARD = (
    "max_grad_norm, skip_nonfinite and skip_grad_norm need all gradients, and cannot be used in "
    "ZeroRedundancyOptimizer, where a rank steps only its shard"
)


def read(optimizer: Optimizer, name: str) -> Any:
    """Returns the value of a clipping or skipping option, such as "max_grad_norm", or None.

    All parameter groups share the option `name`, and this raises if they disagree.
    """
    default = optimizer.defaults.get(name)
    values = list(map(methodcaller("get", name, default), optimizer.param_groups)) or [default]
    return values[0] if values.count(values[0]) == len(values) else agreed(values, name)


def is_on(value: Any) -> bool:
    """True if an option is enabled. A tensor always counts, since reading it might synchronize."""
    return isinstance(value, Tensor) or bool(value)


def agreed(values: list[Any], name: str) -> Any:
    """Returns the groups' common value, and raises if they differ. None and False both mean off."""
    for i, value in enumerate(values):
        if value is not values[0] and value != values[0] and (is_on(value) or is_on(values[0])):
            raise ValueError(
                f"{name} applies to all parameters at once, and cannot be set for a group alone: "
                f"it is {values[0]} in group 0 and {value} in group {i}"
            )
    return values[0]


def write(optimizer: Optimizer, name: str, value: Any) -> None:
    for options in (optimizer.defaults, *optimizer.param_groups):
        if is_on(value):
            options[name] = value
        else:
            options.pop(name, None)


def checked_limit(value: Any, name: str = "max_grad_norm") -> float | Tensor | None:
    if isinstance(value, Tensor):
        if value.numel() != 1 or not value.is_floating_point():
            found = f"{value.dtype} of shape {tuple(value.shape)}"
            raise ValueError(f"{name} must be one floating-point number, not {found}")
        return value
    if value is not None and _checks.real(name, value) == 0:
        effect = "clip every gradient away" if name == "max_grad_norm" else "skip every step"
        raise ValueError(f"{name}=0 would {effect}; None turns it off")
    return None if value is None else float(value)
