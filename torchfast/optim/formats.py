"""The option `moments`, by which each parameter group chooses how its moments are stored.

Like the options in options.py, it is absent from the groups unless it is used.
"""

import warnings
from collections.abc import Mapping, Sequence
from operator import methodcaller
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from torchfast.ops.optim.moments import BFLOAT16, FLOAT32, FORMATS, PACKED, MomentFormat
from torchfast.ops.optim.rules import Adam, AmsGrad, Rule
from torchfast.ops.optim.rules.rule import Scalar

OPTION = "moments"
FormatName = Literal["float32", "bfloat16", "packed"]

# The limits of packed moments. docs/reference/optim.md has the reasons.
_WARNING_BETA1, _LARGEST_BETA1 = 0.95, 0.99
_LEAST_EPS = 1e-12
_LARGEST_MOMENT_RATIO = 10.6
_INSTEAD = 'Use moments="bfloat16" for this group'


def chosen_names(optimizer: Optimizer) -> list[Any]:
    """Returns each parameter group's `moments` option: "float32", "bfloat16" or "packed"."""
    default = optimizer.defaults.get(OPTION, FLOAT32.name)
    return list(map(methodcaller("get", OPTION, default), optimizer.param_groups))


def named(name: object) -> MomentFormat:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f'moments must be "float32", "bfloat16" or "packed", not {name!r}')
    return FORMATS[name]


def format_of(name: object, rule: Rule) -> MomentFormat:
    """Returns the storage format of the moments for the option `moments=name` and an update `rule`.

    "packed" means bfloat16 for moments other than Adam's two, and raises with amsgrad. A rule
    without moments gets float32.
    """
    format = named(name)
    if format is PACKED and isinstance(rule, AmsGrad):
        raise ValueError(
            f'moments="packed" has no room for the third moment of amsgrad. {_INSTEAD}'
        )
    if not rule.moments:
        return FLOAT32
    return format if format.can_hold(rule.moments) else BFLOAT16


def format_for(parameter: Tensor, of_group: MomentFormat) -> MomentFormat:
    """Returns the storage format of a parameter's moments, which is usually its group's `of_group`.

    A complex parameter gets float32, since bfloat16 is never complex.
    """
    return FLOAT32 if parameter.is_complex() else of_group


def check_group(name: object, group: Mapping[str, Any], rule: Rule, stacklevel: int) -> None:
    """Raises if a parameter group's options rule out storing its moments in the format `name`.

    `rule` is the group's update rule. Warns if "packed" would make the updates noisy at its beta1.
    """
    format = format_of(name, rule)
    if format.is_rounded and group.get("differentiable"):
        raise ValueError(f"differentiable=True needs float32 moments, not {name!r}")
    if not (format is PACKED and isinstance(rule, Adam)):
        return
    if reason := _why_not_packable(rule):
        raise ValueError(f'moments="packed" {reason}. {_INSTEAD}; a packed state loads into that')
    if (beta1 := _known(rule.beta1)) is not None and beta1 > _WARNING_BETA1 + 1e-6:
        warnings.warn(
            f'with beta1={beta1:g}, moments="packed" makes the updates noisy: the first moment '
            f"changes by less than its precision above {_WARNING_BETA1}. {_INSTEAD}",
            stacklevel=stacklevel + 1,
        )


def check_step(formats: Sequence[MomentFormat], rules: Sequence[Rule]) -> None:
    """Raises if a group with `moments="packed"` has betas or an eps that this format cannot serve.

    A scheduler or a loaded state may have set them. `formats` and `rules` have one entry per group.
    """
    for format, rule in zip(formats, rules, strict=True):
        if format is PACKED and isinstance(rule, Adam) and (reason := _why_not_packable(rule)):
            raise ValueError(
                f'moments="packed" {reason}. Call optimizer.convert_moments("bfloat16") to go on'
            )


def _why_not_packable(rule: Adam) -> str:
    """Returns why Adam with the betas and eps of `rule` cannot use `moments="packed"`, or "".

    That format stores both moments in one tensor, and with such options gives wrong update sizes.
    """
    beta1, beta2, eps = map(_known, (rule.beta1, rule.beta2, rule.eps))
    if eps is not None and eps < _LEAST_EPS * (1 - 1e-6):
        return f"cannot follow gradients below {_LEAST_EPS:g}, which eps={eps:g} is meant to keep"
    if beta1 is not None and beta1 > _LARGEST_BETA1 + 1e-6:
        return f"cannot follow the slow first moment of beta1={beta1:g}"
    if not beta1 or beta2 is None:  # with a beta1 of 0, the stored first moment is never used
        return ""
    # By Cauchy-Schwarz, |exp_avg| / sqrt(exp_avg_sq) can reach (1 - beta1) / sqrt(spread).
    spread = (1 - beta2) * (1 - beta1**2 / beta2) if beta2 else 0
    if (1 - beta1) ** 2 > _LARGEST_MOMENT_RATIO**2 * spread:
        return (
            f"has no room for the first moment that betas=({beta1:g}, {beta2:g}) can give, "
            "and would make the updates too small"
        )
    return ""


def _known(value: Scalar) -> float | None:
    """Returns the value as a float, or None for a GPU tensor, whose read would synchronize."""
    return None if isinstance(value, Tensor) and not value.is_cpu else float(value)
