"""Finds and checks the tensors and the attributes of a model."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn


def all_tensors(model: nn.Module) -> list[Tensor]:
    """Lists each parameter and buffer once, several times faster than torch's iterators."""
    tensors: dict[int, Any] = {}
    for module in model.modules() if model._modules else [model]:
        for table in (module._parameters, module._buffers):
            tensors.update(zip(map(id, table.values()), table.values(), strict=True))
    return [tensor for tensor in tensors.values() if tensor is not None]


def sparse_tables(model: nn.Module) -> list[Any]:
    """The embedding layers that are trained with sparse gradients."""
    tables: list[Any] = [m for m in model.modules() if getattr(m, "sparse", False) is True]
    return [table for table in tables if any(p.requires_grad for p in table.parameters())]


def refuse_tensors(model: nn.Module, unfit: Callable[[Tensor], bool], problem: str) -> None:
    """Raises ValueError if `unfit(tensor)` is true for a parameter or buffer of `model`.

    The message is the name of the first such tensor, followed by the text `problem`.
    """
    for tensor in filter(unfit, all_tensors(model)):
        named = (*model.named_parameters(), *model.named_buffers())
        raise ValueError(f"{next(name for name, each in named if each is tensor)} {problem}")


def require_initialised(model: nn.Module) -> None:
    refuse_tensors(
        model, nn.parameter.is_lazy, "is lazy and has no shape; run the model once first"
    )


def public_attributes(
    source: object, include: Collection[str], exclude: Collection[str]
) -> dict[str, Any]:
    """The attributes in `include`, or all if it is empty, except private and excluded ones.

    Either collection may be a single name.
    """
    wanted, unwanted = (
        [names] if isinstance(names, str) else names for names in (include, exclude)
    )
    return {
        name: value
        for name, value in vars(source).items()
        if (not wanted or name in wanted) and not name.startswith("_") and name not in unwanted
    }
