"""EarlyStopping."""

import logging
import math
from collections.abc import Mapping
from typing import Any, Literal

from torchfast import _checks, _files

log = logging.getLogger(__name__)
_FORMAT = 1


class EarlyStopping:
    """`stopper(epoch, fitness)` is true once `patience` epochs have brought nothing better.

    A tie counts as better, and NaN never does. A patience of 0 never stops. `possible_stop` tells
    that the next epoch may be the last.
    """

    def __init__(self, patience: int | None = 30, *, mode: Literal["max", "min"] = "max") -> None:
        if mode not in ("max", "min"):
            raise ValueError(f"mode must be 'max' or 'min', not {mode!r}")
        self.patience, self.mode = _checks.integer("patience", patience or 0), mode
        self.best_epoch, self.best_fitness = 0, -math.inf if mode == "max" else math.inf
        self.possible_stop = False

    def __call__(self, epoch: int, fitness: Any) -> bool:
        epoch = _checks.integer("epoch", epoch)
        value = float(fitness.item() if hasattr(fitness, "item") else fitness)
        if value >= self.best_fitness if self.mode == "max" else value <= self.best_fitness:
            self.best_epoch, self.best_fitness = epoch, value
        left = (self.patience or math.inf) - (epoch - self.best_epoch)
        self.possible_stop = left <= 1
        if left <= 0:
            log.info("stopping early: nothing better since epoch %d", self.best_epoch)
        return left <= 0

    def state_dict(self) -> dict[str, Any]:
        """The patience is not part of it, so that a resumed run can raise that."""
        seen = "mode", "best_epoch", "best_fitness", "possible_stop"
        return {"format": _FORMAT} | {name: getattr(self, name) for name in seen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if missing := self.state_dict().keys() - state.keys():
            raise ValueError(f"the state of EarlyStopping lacks {', '.join(sorted(missing))}")
        _files.require_format(state["format"], _FORMAT, "the state")
        if state["mode"] != self.mode:
            raise ValueError(f"the state is of mode {state['mode']!r}, not {self.mode!r}")
        self.best_epoch, self.best_fitness = state["best_epoch"], state["best_fitness"]
        self.possible_stop = state["possible_stop"]
