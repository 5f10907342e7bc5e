"""Runs a model on an example, and leaves no trace."""

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchfast._internals import tree_map_only


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, args: Any, kwargs: Mapping[str, Any] | None = None) -> "Example":
        if isinstance(args, Tensor | PackedSequence):
            args = (args,)
        if not isinstance(args, tuple):
            raise TypeError(
                f"args must be a tensor or a tuple, not a {type(args).__name__}; "
                "write (value,) for a single argument, or () and kwargs for named ones"
            )
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs must be a dict, not a {type(kwargs).__name__}")
        return cls(args, dict(kwargs or {}))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Example":
        return Example(*tree_map_only(Tensor, function, (self.args, self.kwargs)))

    def run(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)


def tensors_in(value: Any, _seen: set[int] | None = None) -> Iterator[Tensor]:
    """The tensors in a model's result, whatever containers and objects hold them."""
    seen = set() if _seen is None else _seen
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, nn.Module | type):
        seen.add(id(value))
        if isinstance(value, Mapping):
            parts = list(value.values())
        elif isinstance(value, list | tuple):
            parts = list(value)
        else:
            slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
            parts = [*getattr(value, "__dict__", {}).values(), *slots]
        for part in parts:
            yield from tensors_in(part, seen)


@contextmanager
def borrowed(
    model: nn.Module,
    buffer: Callable[[Tensor], Tensor] = Tensor.clone,
    parameter: Callable[[Tensor], Tensor] | None = None,
) -> Iterator[None]:
    """Lets `model` run eagerly, then restores its attributes, hooks and the random state.

    Meanwhile each buffer, and if asked each parameter, is replaced by what the function returns.
    """
    with ExitStack() as stack:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        if "torch._dynamo" in sys.modules:  # otherwise nothing can be compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))

        saved: list[tuple[Any, Any]] = []
        empty: list[Any] = []  # most tables are, and need no copy
        stack.callback(_restore, saved, empty)
        substitutes: dict[int, Tensor] = {}
        for module in model.modules():
            state = vars(module)
            saved.append((state, state.copy()))
            for value in state.values():
                if type(value) in (dict, OrderedDict, defaultdict, list):
                    if value:
                        saved.append((value, value.copy()))
                    else:
                        empty.append(value)
            for name, substitute in (("_buffers", buffer), ("_parameters", parameter)):
                for key, tensor in state[name].items() if substitute else ():
                    if substitute and tensor is not None:
                        if id(tensor) not in substitutes:
                            substitutes[id(tensor)] = substitute(tensor)
                        state[name][key] = substitutes[id(tensor)]
        yield


def _restore(saved: list[tuple[Any, Any]], empty: list[Any]) -> None:
    for live in filter(None, empty):
        live.clear()
    for live, before in saved:
        if isinstance(live, list):
            live[:] = before
        else:
            if list(live) != list(before):
                live.clear()
            live.update(before)
