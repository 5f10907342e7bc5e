"""Unwraps models from DDP, DataParallel, DeepSpeed, the compiler and activation checkpointing."""

import sys
from inspect import isfunction

from torch import nn

# Where each wrapper class is defined, and the child that it wraps. The classes are looked up only
# in modules that are already imported: importing torch._dynamo takes a second.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)


def wrapped_child(module: nn.Module) -> str | None:
    """Returns the name of the submodule inside a wrapper such as DDP, or None for other modules."""
    for home, name, child in _WRAPPERS:
        if child in module._modules and isinstance(
            module, getattr(sys.modules.get(home), name, ())
        ):
            return child
    return None


def unwrap(model: nn.Module) -> nn.Module:
    """Strips the wrappers of DDP, DataParallel, DeepSpeed, `torch.compile` and checkpointing.

        weights = unwrap(torch.compile(model)).state_dict()

    Args:
        model: A model inside any number of wrappers. Wrappers of its submodules stay.

    Returns:
        The model inside the wrappers, which is not a copy.
    """
    require_module(model)
    while child := wrapped_child(model):
        model = model.get_submodule(child)
    return model


def uncompiled_key(key: str) -> str:
    """Removes the `_orig_mod` prefixes of `torch.compile` from a state_dict key, at any depth."""
    return f".{key}".replace("._orig_mod.", ".")[1:]


def is_compiled(model: object) -> bool:
    """Whether torch.compile has wrapped the model, or a part of it."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    # `Module.compile` stores a function in this attribute; fuse_for_training_ stores an object.
    return any("_orig_mod" in m._modules or isfunction(m._compiled_call_impl) for m in modules)


def require_module(model: object, name: str = "model") -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, not {type(model).__name__}")


def named_modules(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Maps each module, except wrappers, to all of its names in the unwrapped model."""
    names: dict[nn.Module, list[str]] = {}
    waiting = [(model, "")]
    while waiting:
        module, name = waiting.pop()
        names.setdefault(module := unwrap(module), []).append(name)
        for key, child in reversed(module._modules.items()):
            if child is not None:
                waiting.append((child, f"{name}.{key}" if name else key))
    return names
