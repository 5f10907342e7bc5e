"""Finds what transformers does not tell a callback: its Trainer, and the checkpoint it resumes.

Both are on the call stack. They are found by type and content, not by a variable's name.
"""

import json
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer


def _values_by_frame() -> Iterator[list[Any]]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name != "<module>":
            yield list(frame.f_locals.values())


def running_trainer(state: object) -> Any:
    """Finds on the call stack the Trainer that owns `state`, which each callback event receives."""
    for values in _values_by_frame():
        for value in values:
            if issubclass(type(value), Trainer) and vars(value).get("state") is state:
                return value
    raise RuntimeError("this callback works only with a transformers.Trainer")


def resumed_checkpoint(trainer: Any) -> Path | None:
    """Finds the checkpoint being resumed among the locals of the Trainer's methods, by its step."""
    for values in _values_by_frame():
        if values and values[0] is trainer:
            for folder in (v for v in values if issubclass(type(v), str | os.PathLike)):
                if os.path.isfile(file := Path(folder, "trainer_state.json")):
                    saved = json.loads(file.read_text(encoding="utf-8"))
                    if saved.get("global_step") == trainer.state.global_step:
                        return Path(folder)
    return None
