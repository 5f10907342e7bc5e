"""The keys of an EMA in the state_dict of a module that holds it.

They are "ema.<name>" for the first average, "ema_1.<name>" for the second, and "_extra_state" for
three integers: the format's version and the two counts. So each value is a tensor and each key a
path of attributes, as safetensors and torch.distributed.checkpoint need.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _files

_FORMAT, _COUNTS = 1, "_extra_state"


def attribute_of(index: int) -> str:
    return f"ema_{index}" if index else "ema"


def flatten(averages: Sequence[Mapping[str, Any]], updates: int, skipped: int) -> dict[str, Any]:
    flat = {f"{attribute_of(i)}.{k}": v for i, each in enumerate(averages) for k, v in each.items()}
    return flat | {_COUNTS: torch.tensor([_FORMAT, updates, skipped], device="cpu")}


def unflatten(flat: Mapping[str, Any], count: int) -> dict[str, Any] | None:
    """Converts an EMA's entries in a parent module's state_dict to `ModelEMA.state_dict`'s form.

    `flat` has keys such as "ema.weight" and "ema_1.weight", and `count` is the expected number of
    averaged models. The result has "averages", "updates" and "skipped", or is None if `flat` holds
    no EMA.
    """
    if not _is_counts(flat.get(_COUNTS)):
        return None
    version, updates, skipped = flat[_COUNTS].tolist()
    _files.require_format(version, _FORMAT, "the EMA in the state")
    prefixes = [f"{attribute_of(index)}." for index in range(count + 1)]
    averages = [{k[len(p) :]: v for k, v in flat.items() if k.startswith(p)} for p in prefixes]
    return {"averages": list(filter(None, averages)), "updates": updates, "skipped": skipped}


def keys_in(state: Mapping[str, Any]) -> set[str]:
    """The keys of a model's state_dict that belong to EMAs which the model holds."""
    counts = (key for key in state if str(key).endswith(f".{_COUNTS}") and _is_counts(state[key]))
    prefixes = tuple(
        prefix
        for prefix in (key.removesuffix(_COUNTS) for key in counts)
        if any(str(key).startswith(f"{prefix}ema.") for key in state)
    )
    return {key for key in state if str(key).startswith(prefixes)}


def _is_counts(value: object) -> bool:
    return isinstance(value, Tensor) and (value.dtype, value.shape) == (torch.int64, (3,))
