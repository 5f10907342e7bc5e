"""Copies an optimizer for a worker, and gives it the parameters that the worker holds."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchfast.optim.base import FusedOptimizer


def optimizers_in(optimizer: Optimizer | None) -> Iterator[Optimizer]:
    """The optimizer, and those that it wraps, as Lookahead does."""
    if optimizer is not None:
        yield optimizer
        for value in vars(optimizer).values():
            if isinstance(value, Optimizer):
                yield from optimizers_in(value)


def _is_hook_table(name: str) -> bool:
    return name.startswith("_optimizer_") and name.endswith("_hooks")


def hooks_of(optimizer: Optimizer | None) -> Iterator[Callable[..., Any]]:
    for each in optimizers_in(optimizer):
        for name in filter(_is_hook_table, vars(each)):
            yield from vars(each)[name].values()


class WholeOptimizer:
    """Wraps an optimizer, and becomes that optimizer with all hooks and attributes when copied.

    torch itself copies only the defaults, the groups and the state.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __reduce__(self) -> Any:
        optimizer, state = self._optimizer, self._optimizer.__getstate__()
        is_ours = isinstance(optimizer, FusedOptimizer)  # its other attributes are only caches
        rest = {
            name: WholeOptimizer(value) if isinstance(value, Optimizer) else value
            for name, value in vars(optimizer).items()
            # A scheduler puts a `step` on the object, which calls the original.
            if name not in (*state, "step") and (_is_hook_table(name) or not is_ours)
        }
        return _rebuilt, (type(optimizer), state, rest)


def _rebuilt(kind: type[Optimizer], state: dict[str, Any], rest: dict[str, Any]) -> Optimizer:
    optimizer = object.__new__(kind)
    vars(optimizer).update(rest)
    optimizer.__setstate__(state)
    return optimizer


def replace_parameters(
    optimizer: Optimizer | None,
    replacements: Mapping[Any, Any],
    convert: Callable[[Tensor, Tensor], Tensor] = lambda parameter, state: state,
) -> None:
    """Swaps the optimizer's parameters for `replacements`, and drops those that have none.

    Each state tensor of a parameter's shape is replaced by `convert(new_parameter, tensor)`.
    """
    every = list(optimizers_in(optimizer))
    for group in {id(group): group for each in every for group in each.param_groups}.values():
        group["params"] = [replacements[old] for old in group["params"] if old in replacements]
        group.pop("param_names", None)
    for table in {id(each.state): each.state for each in every}.values():
        for old in [key for key in table if isinstance(key, Tensor)]:
            state = table.pop(old)
            if (new := replacements.get(old)) is not None:
                table[new] = {
                    key: convert(new, value)
                    if getattr(value, "shape", None) == old.shape
                    else value
                    for key, value in state.items()
                }
