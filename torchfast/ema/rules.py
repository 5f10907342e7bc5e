"""Whether each tensor is averaged, copied, ignored or shared with the model, and its dtype."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common import _text
from torchfast.common._copying import copy_model, has_own_class, of_same_class, storage_copies
from torchfast.ema.internals import is_spectral_vector
from torchfast.ema.slots import Slot, slots_of
from torchfast.ops.memory import identity, is_plain
from torchfast.ops.rounding import convert

Policy = Mapping[str, str] | Callable[[str, Tensor], str | None]
AVERAGE, COPY, IGNORE = _CHOICES = "average", "copy", "ignore"
SHARE = "share"  # the average refers to the model's own memory
MIRROR = "mirror"  # frozen, but edited by `train()`, so copied instead of shared; not saved
_DTYPES = (None, torch.float32, torch.float64, torch.bfloat16)


@dataclass(frozen=True)
class TensorRules:
    by_name: dict[str, str]  # for the tensors that are not simply averaged
    dtype: torch.dtype | None
    trainable_only: bool = False

    @classmethod
    def for_model(
        cls, model: nn.Module, policy: Policy | None, trainable_only: bool, dtype: Any
    ) -> "TensorRules":
        if dtype not in _DTYPES:
            raise ValueError(f"dtype must be torch.float32, float64 or bfloat16, not {dtype!r}")
        slots = slots_of(model)
        chosen = _chosen_rules(slots, policy or {})
        rules = {
            name: chosen.get(id(slot.tensor)) or _default_rule(slot, trainable_only)
            for name, slot in slots.items()
        }
        averaged = (slot for name, slot in slots.items() if rules[name] == AVERAGE)
        if trainable_only and all(is_frozen_in_norm_layer(slot) for slot in averaged):
            raise ValueError("trainable_only is set, but no parameter requires a gradient")
        return cls(
            {name: rule for name, rule in rules.items() if rule != AVERAGE}, dtype, trainable_only
        )

    def without_sharing(self, names: Collection[str]) -> "TensorRules":
        mirrors = {name: MIRROR for name in names if self.of(name) == SHARE}
        return TensorRules(self.by_name | mirrors, self.dtype, self.trainable_only)

    def ignore_batch_counts(self, unpaired: Collection[str]) -> None:
        """Makes the EMA ignore the `num_batches_tracked` buffers among the names `unpaired`.

        Those names exist in only one of the model and its EMA. timm drops these buffers when it
        freezes a BatchNorm.
        """
        self.by_name.update((name, IGNORE) for name in unpaired if is_batch_count(name))

    def of(self, name: str) -> str:
        return self.by_name.get(name, AVERAGE)

    def is_saved(self, name: str) -> bool:
        return self.of(name) not in (SHARE, MIRROR)

    def followed(self, slots: dict[str, Slot]) -> dict[str, Slot]:
        """Returns the parameters and buffers in `slots` that an EMA update averages or copies.

        The others are ignored, or share their memory with the model.
        """
        return {name: slot for name, slot in slots.items() if self.of(name) not in (SHARE, IGNORE)}

    def dtype_for(self, *tensors: Tensor) -> torch.dtype:
        """The dtype of an average: the user's choice, or else float64 if a tensor has it, or else
        float32. A 16-bit average would round small updates away."""
        if not tensors[0].is_floating_point():
            return tensors[0].dtype
        return self.dtype or (
            torch.float64 if any(t.itemsize > 4 for t in tensors) else torch.float32
        )

    def copy_of(self, model: nn.Module, device: torch.device | str | None) -> nn.Module:
        shared = {id(s.tensor) for name, s in slots_of(model).items() if self.of(name) == SHARE}

        def copy_tensor(tensor: Tensor) -> Tensor:
            if id(tensor) in shared:
                return _alias(tensor)
            original = tensor.detach()
            values = convert(original, device or tensor.device, self.dtype_for(tensor))
            return of_same_class(tensor, values.clone() if values is original else values)

        return copy_model(model, copy_tensor)


def _alias(tensor: Tensor) -> Tensor:
    """Returns a new tensor object on the memory of `tensor`, for an EMA to share with the model.

    Changing that object leaves the model's alone, as when `.half()` is called on the EMA, or a
    quantised layer moves its weight's attributes at its first run. A subclass without ordinary
    storage is returned as it is.
    """
    is_ordinary = is_plain(tensor) or has_own_class(tensor)
    return of_same_class(tensor, tensor.detach()) if is_ordinary else tensor


def share_(slot: Slot, live: Slot) -> None:
    """Makes an EMA's parameter or buffer, `slot`, share the memory of the model's, `live`."""
    if not has_own_class(live.tensor):
        return slot.put(_alias(live.tensor))
    # A quantised tensor's attributes must match its layer, so replace it only if it has moved.
    if identity(slot.tensor.detach()) != identity(live.tensor.detach()):
        alias = _alias(live.tensor)
        memo = {id(live.owner): slot.owner} | storage_copies(live.tensor, alias)
        vars(alias).update(copy.deepcopy(vars(live.tensor), memo))
        slot.put(alias)


def _default_rule(slot: Slot, trainable_only: bool) -> str:
    if trainable_only and not (slot.tensor.requires_grad or is_frozen_in_norm_layer(slot)):
        return SHARE
    return COPY if must_be_copied(slot) else AVERAGE


def is_frozen_in_norm_layer(slot: Slot) -> bool:
    """True for a frozen tensor of a layer with running statistics. It is averaged, not shared: the
    statistics change without gradients, and the layer's weights must have their dtype."""
    return not slot.tensor.requires_grad and getattr(slot.owner, "track_running_stats", 0) is True


def is_batch_count(name: object) -> bool:
    return str(name).rpartition(".")[2] == "num_batches_tracked"


def must_be_copied(slot: Slot) -> bool:
    """Whether an average of this tensor would be meaningless.

    This holds for spectral norm's unit vectors, for pruning masks, and for a quantiser's scales,
    whose averages would no longer match its integer zero points.
    """
    owner, key = slot.owner, slot.key
    if slot.table != "_buffers":
        return False
    is_mask = (key.endswith("_mask") and hasattr(owner, f"{key.removesuffix('_mask')}_orig")) or (
        key == "mask" and type(owner).__name__ in ("FakeSparsity", "FakeStructuredSparsity")
    )
    is_observer = hasattr(type(owner), "calculate_qparams")  # those of torch.ao and of torchao
    return is_mask or is_observer or is_spectral_vector(owner, key)


def _chosen_rules(slots: dict[str, Slot], policy: Policy) -> dict[int, str]:
    """Returns what the user's `policy` chooses for each tensor: "average", "copy" or "ignore".

    `slots` has the model's tensors by name. The result is keyed by tensor id, so that all names of
    a tied weight get the same choice; a conflict raises.
    """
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
