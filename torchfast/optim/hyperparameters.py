"""What a step reads from the parameter groups, cached for as long as only `lr` changes."""

import marshal
import math
from itertools import repeat
from operator import or_
from typing import Any

from torchfast.ops.optim.record import StepOptions
from torchfast.optim import formats, options

_NOT_COMPARED = dict.fromkeys(("params", "param_names", "lr"))


class Hyperparameters:
    """Reads and validates the groups of one of torchfast's optimizers.

    Attributes:
        rules: The update rule of each group.
        formats: The format of each group's moments.
        kinds: A key that changes when the rules or formats require rebuilding the cache.
        options: The options for clipping and skipping.
    """

    def __init__(self, optimizer: Any) -> None:
        self.rules = list(map(optimizer._rule, optimizer.param_groups))
        self.formats = list(map(formats.format_of, formats.chosen_names(optimizer), self.rules))
        formats.check_step(self.formats, self.rules)
        self.kinds = [rule.kind for rule in self.rules], self.formats

        limit, skip_limit = (
            options.checked_limit(options.read(optimizer, name), name)
            for name in ("max_grad_norm", "skip_grad_norm")
        )
        skips = skip_limit is not None or bool(options.read(optimizer, "skip_nonfinite"))
        self.options = StepOptions(
            max_norm=math.inf if limit is None else limit,
            has_norm=limit is not None or skips,
            skip_nonfinite=skips,
            skip_norm=math.inf if skip_limit is None else skip_limit,
        )
        self._values = _values_of(optimizer)

    def refresh(self, optimizer: Any) -> bool:
        """Copies each parameter group's current `lr` into the cached hyperparameters.

        Returns False if any other option may have changed, so that all must be read again.
        """
        if self._values is None or _values_of(optimizer) != self._values:
            return False
        for rule, group in zip(self.rules, optimizer.param_groups, strict=True):
            if isinstance(lr := group["lr"], float):
                rule.lr = float(lr)
            elif lr is not rule.lr:
                return False
        return True


def _values_of(optimizer: Any) -> bytes | None:
    """Serialises the groups' options for comparison. None if one is an object, such as a tensor."""
    groups = map(or_, (optimizer.defaults, *optimizer.param_groups), repeat(_NOT_COMPARED))
    try:
        return marshal.dumps(list(groups), 2)  # later marshal versions depend on reference counts
    except ValueError:
        return None
