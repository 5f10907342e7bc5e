"""Records which attributes of some modules are read or assigned."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn


class Accesses(NamedTuple):
    """The attributes that were read and those that were assigned, as `(module, name)` pairs.

    The two dicts serve as ordered sets.
    """

    reads: dict[tuple[nn.Module, str], None]
    assignments: dict[tuple[nn.Module, str], None]


@contextmanager
def record_accesses(modules: Iterable[nn.Module]) -> Iterator[Accesses]:
    """Records attribute accesses by temporarily subclassing each module, like a parametrization."""
    accesses = Accesses({}, {})

    @functools.cache
    def recording_subclass(kind: Any) -> type:
        def read(module: nn.Module, name: str) -> Any:
            accesses.reads[module, name] = None
            return kind.__getattribute__(module, name)

        def assign(module: nn.Module, name: str, value: Any) -> None:
            accesses.assignments[module, name] = None
            kind.__setattr__(module, name, value)

        methods = {"__getattribute__": read, "__setattr__": assign, "__module__": kind.__module__}
        return type(kind.__name__, (kind,), methods)

    with ExitStack() as stack:
        for module in list(modules):
            if not isinstance(module, torch.jit.ScriptModule):
                kind: Any = type(module)
                stack.callback(object.__setattr__, module, "__class__", kind)
                object.__setattr__(module, "__class__", recording_subclass(kind))
        yield accesses
