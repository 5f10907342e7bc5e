"""Imports a callable from a `package.module:name` string."""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any


def load_factory(spec: str) -> Callable[..., Any]:
    """Imports and returns the callable that `spec` names as "package.module:name".

    The current folder is added to `sys.path`, as by `python -m`.
    """
    module, _, name = spec.partition(":")
    if not module or not name or module.endswith(".py"):
        raise ValueError(
            f"{spec!r} must read package.module:name, as in torchvision.models:resnet50"
        )
    if "" not in sys.path:
        sys.path.insert(0, "")
    try:
        factory = pkgutil.resolve_name(spec)
    except AttributeError as error:
        raise ImportError(f"cannot load {spec}: {error}") from error
    if not callable(factory):
        raise TypeError(f"{spec} is a {type(factory).__name__}, which cannot be called")
    return factory
