"""The base classes of hooks, and the lookup of values by name."""

from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchfast.common import _sharding
from torchfast.common._config import choose
from torchfast.common._reach import tensors_in
from torchfast.common._wrappers import unwrap

Self = TypeVar("Self", bound="Hook")


@dataclass
class Step:
    """One batch, as the hooks see it."""

    number: int  # from 1
    values: dict[str, Any]  # those of the batch; then "output" and "loss" too
    size: int  # the samples on this rank; 0 if it has run out of data, and runs a dummy batch
    total: int | None = None  # the samples of the optimizer's step, on all ranks and in all batches
    seconds: dict[str, float] = field(default_factory=dict)
    # Set if workers share memory and run unsynchronised.
    lock: AbstractContextManager[Any] | None = None


class Hook:
    """A loop calls `before_batch`, `before_step` and `after_step` in turn, inside `with hook:`."""

    def __init__(self) -> None:
        self._stack = ExitStack()

    def before_batch(self, step: Step) -> None:
        """Called before the forward pass."""

    def before_step(self, step: Step) -> None:
        """Called before the optimizer's step. The gradients are unscaled, but not yet clipped."""

    def after_step(self, step: Step) -> None:
        """Called after the optimizer's step."""

    def after_accumulation(self, step: Step) -> None:
        """Replaces `before_step` and `after_step` for a batch that only accumulates gradients."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        getattr(self, "_stack", ExitStack()).__exit__(*error)


class ReadingHook(Hook):
    """A hook that reads values by name.

    A name is a key of `step.values`, a module (for its output), a tensor, or `<parameter>.grad`.
    """

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        super().__init__()
        if isinstance(names, str):
            raise TypeError(f"expected a list of names, such as [{names!r}]")
        self._model, self._names = unwrap(model), list(names)
        modules = dict(self._model.named_modules(remove_duplicate=False))
        self._tensors = {*self._model.state_dict(keep_vars=True)}
        self._tensors |= {f"{name}.grad" for name, _ in self._model.named_parameters()}
        self._known = [*filter(None, modules), *self._tensors]
        self._outputs: dict[str, list[Tensor]] = {name: [] for name in names if name in modules}
        self._listening = False
        for name in self._outputs:
            self._stack.enter_context(
                modules[name].register_forward_hook(partial(self._keep, name))
            )

    def _wants(self, step: Step) -> bool:
        return True

    def before_batch(self, step: Step) -> None:
        if step.number == 1:
            for name in self._names:
                choose("name of a value", name, [*step.values, "loss", "output", *self._known])
        self._listening = step.size > 0 and self._wants(step)
        for kept in self._outputs.values():
            kept.clear()

    def _keep(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if self._listening:  # a clone, as the next layer may work in place
            self._outputs[name] += [t.detach().clone() for t in tensors_in(output)][:1]

    def _read(self, step: Step) -> dict[str, Any]:
        """Returns the named values that exist on this rank."""
        self._listening = False
        found = {name: self._value(name, step) for name in self._names}
        return {name: value for name, value in found.items() if value is not None}

    def _value(self, name: str, step: Step) -> Any:
        if name in step.values:
            return step.values[name] if step.size else None
        if name in self._outputs:  # of several microbatches, or several calls
            kept = self._outputs[name]
            fit = len({t.shape[1:] for t in kept}) == 1 and kept[0].ndim
            return torch.cat(kept) if fit else kept or None
        choose(
            "name of a value",
            name,
            self._tensors if name in self._tensors else [*step.values, *self._known],
        )
        value: Any = self._model
        for part in name.split("."):
            value = getattr(value, part)
        return None if value is None or value.is_meta else _sharding.local(value.detach())
