"""The option `moments`, by which each parameter group chooses how its moments are stored.

Like the options in options.py, it is absent from the groups unless it is used.
"""

import warnings
from collections.abc import Mapping
from operator import methodcaller
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from torchfast.ops.optim.moments import BFLOAT16, FORMATS, PACKED, WIDE, MomentFormat
from torchfast.ops.optim.rules import Adam, AmsGrad, Rule
from torchfast.ops.optim.rules.rule import Scalar

OPTION = "moments"
FormatName = Literal["float32", "bfloat16", "packed"]

_LARGEST_PACKED_BETA1 = 0.95
_LEAST_PACKED_EPS = 1e-12
_INSTEAD = 'Use moments="bfloat16" for this group'


def chosen_names(optimizer: Optimizer) -> list[Any]:
    """The value of the option in each group."""
    default = optimizer.defaults.get(OPTION, WIDE.name)
    return list(map(methodcaller("get", OPTION, default), optimizer.param_groups))


def named(name: object) -> MomentFormat:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f'moments must be "float32", "bfloat16" or "packed", not {name!r}')
    return FORMATS[name]


def format_of(name: object, rule: Rule) -> MomentFormat:
    """The format that this value of the option stands for under this rule."""
    format = named(name)
    if format is PACKED and isinstance(rule, AmsGrad):
        raise ValueError(
            f'moments="packed" has no room for the third moment of amsgrad. {_INSTEAD}'
        )
    if not rule.moments:
        return WIDE
    return format if format.can_hold(rule.moments) else BFLOAT16


def format_for(parameter: Tensor, of_group: MomentFormat) -> MomentFormat:
    """torch has no complex bfloat16."""
    return WIDE if parameter.is_complex() else of_group


def check_group(name: object, group: Mapping[str, Any], rule: Rule, stacklevel: int) -> None:
    """Raises if a group cannot have this format, and warns if the format suits it badly."""
    format = format_of(name, rule)
    if format.is_rounded and group.get("differentiable"):
        raise ValueError(f"differentiable=True needs float32 moments, not {name!r}")
    if not (format is PACKED and isinstance(rule, Adam)):
        return
    if (beta1 := _known(rule.beta1)) is not None and beta1 > _LARGEST_PACKED_BETA1 + 1e-6:
        warnings.warn(
            f'with beta1={beta1:g}, moments="packed" makes the updates noisy: the first moment '
            f"changes by less than its precision above {_LARGEST_PACKED_BETA1}. {_INSTEAD}",
            stacklevel=stacklevel + 1,
        )
    if (eps := _known(rule.eps)) is not None and eps < _LEAST_PACKED_EPS:
        warnings.warn(
            f'moments="packed" cannot follow gradients below about {_LEAST_PACKED_EPS:g}, and so '
            f"shrinks the updates that eps={eps:g} is meant to keep. {_INSTEAD}",
            stacklevel=stacklevel + 1,
        )


def _known(value: Scalar) -> float | None:
    """None for a tensor that the host would have to wait for."""
    return None if isinstance(value, Tensor) and not value.is_cpu else float(value)
