"""Finds an optimizer inside the wrappers of other libraries."""

from typing import Any

from torch.optim import Optimizer


def unwrap(optimizer: Any) -> Any:
    """Returns the optimizer inside wrappers, such as those of accelerate and Lightning.

        norm = torchfast.optim.unwrap(optimizer).grad_norm

    Args:
        optimizer: An optimizer, or any object that holds one with the same parameters.

    Returns:
        The innermost optimizer, which is the argument itself if that wraps none.
    """
    seen: list[Any] = []
    while not any(optimizer is each for each in seen):
        seen.append(optimizer)
        own = _parameter_ids(optimizer)
        attributes = getattr(optimizer, "__dict__", {})
        is_ours = "_stepper" in attributes and "_optimizer" not in attributes  # not Lightning's
        held = [] if is_ours else [each for each in attributes.values() if _steps(each)]
        inner = {id(each): each for each in held if own in (None, _parameter_ids(each))}
        if len(inner) == 1:
            [optimizer] = inner.values()
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{type(seen[0]).__name__} is not an optimizer, and does not wrap just one")
    return optimizer


def _steps(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "param_groups") and hasattr(value, "step")


def _parameter_ids(optimizer: Any) -> list[int] | None:
    groups = getattr(optimizer, "param_groups", None)
    return None if groups is None else [id(p) for group in groups for p in group["params"]]
