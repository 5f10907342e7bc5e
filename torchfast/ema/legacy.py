"""Unpickles a ModelEMA of pickle format 1, which refers to three internal classes by name."""

import sys
from typing import Any, NamedTuple

from torchfast.ema.libraries import swa


class UpdateCount(NamedTuple):
    value: int


class Cadence:
    """A stand-in class for unpickling a format-1 ModelEMA's `decays`, `start` and `every`."""


class Recipe:
    """A stand-in class for unpickling a format-1 ModelEMA's `rules` and `dtype`."""


for _name in ("cadence", "count", "recipe"):  # where such a pickle looks for the classes
    sys.modules[f"{__package__}.{_name}"] = sys.modules[__name__]
sys.modules[f"{__package__}.swa"] = swa  # a pickled AveragedModel refers to this module


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Converts the attributes of a ModelEMA that was pickled in format 1 to those of format 2."""
    attributes = {name: value for name, value in state.items() if name != "_is_applied"}
    return {
        "averages": attributes.pop("emas"),
        "updates": attributes.pop("_count").value,
        "skipped": attributes.pop("skipped"),
        "skip_nonfinite": attributes.pop("_guard"),
        "device": None,
        **vars(attributes.pop("_cadence")),
        **vars(attributes.pop("_recipe")),
        "attributes": attributes,
    }
