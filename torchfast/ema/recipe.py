"""What is kept of each tensor, and in which dtype."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from torchfast import _text
from torchfast._modules import copy_model, like
from torchfast.ema.internals import is_spectral_vector
from torchfast.ema.slots import Slot, slots_of
from torchfast.ops.memory import is_plain

Policy = Mapping[str, str] | Callable[[str, Tensor], str | None]
AVERAGE, COPY, IGNORE = _CHOICES = "average", "copy", "ignore"
SHARE = "share"  # the copy refers to the model's own memory
_DTYPES = (None, torch.float32, torch.float64, torch.bfloat16)


@dataclass(frozen=True)
class Recipe:
    rules: dict[str, str]  # by name, for the tensors that are not simply averaged
    dtype: torch.dtype | None

    @classmethod
    def of(
        cls, model: nn.Module, policy: Policy | None, trainable_only: bool, dtype: Any
    ) -> "Recipe":
        if dtype not in _DTYPES:
            raise ValueError(f"dtype must be torch.float32, float64 or bfloat16, not {dtype!r}")
        slots = slots_of(model)
        chosen = _chosen_rules(slots, policy or {})
        rules = {
            name: chosen.get(id(slot.tensor)) or _default_rule(slot, trainable_only)
            for name, slot in slots.items()
        }
        if trainable_only and AVERAGE not in rules.values():
            raise ValueError("trainable_only is set, but no parameter requires a gradient")
        return cls({name: rule for name, rule in rules.items() if rule != AVERAGE}, dtype)

    def rule(self, name: str) -> str:
        return self.rules.get(name, AVERAGE)

    def followed(self, slots: dict[str, Slot]) -> dict[str, Slot]:
        """The slots that an update writes."""
        return {name: slot for name, slot in slots.items() if self.rule(name) in (AVERAGE, COPY)}

    def dtype_for(self, *tensors: Tensor) -> torch.dtype:
        """Unless one was chosen, the widest. 16 bits lose small steps, so float32 at least."""
        if not tensors[0].is_floating_point():
            return tensors[0].dtype
        return self.dtype or (
            torch.float64 if any(t.itemsize > 4 for t in tensors) else torch.float32
        )

    def first_average(self, model: nn.Module, device: torch.device | str | None) -> nn.Module:
        shared = {id(s.tensor) for name, s in slots_of(model).items() if self.rule(name) == SHARE}

        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) in shared:
                return alias(tensor)
            return like(tensor, tensor.detach().to(device, self.dtype_for(tensor), copy=True))

        return copy_model(model, copy).eval()


def alias(tensor: Tensor) -> Tensor:
    """The same memory, in an object of its own so that `.half()` on a copy spares the model."""
    return like(tensor, tensor.detach()) if is_plain(tensor) else tensor


def _default_rule(slot: Slot, trainable_only: bool) -> str:
    if trainable_only and not slot.tensor.requires_grad:
        return SHARE
    # The average of spectral norm's unit vectors is no unit vector.
    return COPY if is_spectral_vector(slot.owner, slot.key) else AVERAGE


def _chosen_rules(slots: dict[str, Slot], policy: Policy) -> dict[int, str]:
    """By tensor, so that a rule for one name of a tied weight holds for the others."""
    choose = _by_pattern(policy, list(slots)) if isinstance(policy, Mapping) else policy
    if not callable(choose):
        raise TypeError(f"policy must be a dict or a function, not {policy!r}")
    chosen: dict[int, str] = {}
    for name, slot in slots.items():
        if (rule := choose(name, slot.tensor)) is None:
            continue
        if rule not in _CHOICES:
            raise ValueError(f"the policy of {name} is {rule!r}, not one of {', '.join(_CHOICES)}")
        if chosen.setdefault(id(slot.tensor), rule) != rule:
            raise ValueError(f"{name} is tied to a tensor with another policy than {rule!r}")
    return chosen


def _by_pattern(policy: Mapping[str, str], names: list[str]) -> Callable[[str, Tensor], str | None]:
    def matches(name: str, pattern: str) -> bool:
        inside = f"{name}.".startswith(f"{pattern}.")
        return inside or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")

    for pattern in policy:
        if not any(matches(name, pattern) for name in names):
            raise ValueError(f"the policy {pattern!r} matches none of {_text.some(names)}")
    return lambda name, _: next((policy[p] for p in policy if matches(name, p)), None)
