"""Callbacks for training frameworks. Each module imports its framework when it is first used."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("lightning", "transformers", "ultralytics"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
