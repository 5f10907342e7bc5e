"""Wraps the private torch APIs that the EMA needs."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm

from torchfast.common._internals import call_uncompiled, dispatch_mode_count, is_called_from

# Whatever runs, lists, saves, loads, converts or copies a module calls one of these.
_USES = (
    "_call_impl",
    "forward",
    "named_modules",
    "state_dict",
    "load_state_dict",
    "_apply",
    "train",
    "__reduce_ex__",
    "__deepcopy__",
)


def non_persistent_keys(module: nn.Module) -> set[str]:
    """The non-persistent buffers. `state_dict()` would tell too, but is slow and runs hooks."""
    return module._non_persistent_buffers_set


def hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    """The module's forward and backward hooks and their options, each by the id of its handle."""
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return {name: table for name, table in vars(module).items() if name.startswith(kinds)}


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Converts each tensor as `module.to` does, but lets `convert` leave some unchanged."""
    module._apply(convert)


@contextmanager
def intercept_use(module: nn.Module, before: Callable[[], object]) -> Iterator[None]:
    """Patches the methods of `module` so that its next use first calls the function `before`.

    `before` must exit this context, which removes the patches. Module hooks cannot do this: none
    runs when the module is deep-copied, and the copy would inherit them.
    """
    attributes, names = vars(module), [name for name in _USES if hasattr(type(module), name)]
    shadowed = {name: attributes[name] for name in names if name in attributes}
    attributes.update({name: partial(_use, module, name, before) for name in names})
    try:
        yield
    finally:
        for name in names:
            attributes.pop(name, None)
        attributes.update(shadowed)


def _use(module: nn.Module, name: str, before: Any, /, *args: Any, **kwargs: Any) -> Any:
    call_uncompiled(before)
    return getattr(module, name)(*args, **kwargs)


def is_spectral_vector(module: nn.Module, key: str) -> bool:
    """Whether the buffer is a power-iteration vector of spectral norm (hook or parametrization)."""
    is_hooked = key[-2:] in ("_u", "_v") and f"{key[:-2]}_orig" in module._parameters
    return is_hooked or isinstance(module, _SpectralNorm)


def step_post_hooks(optimizer: torch.optim.Optimizer) -> Any:
    """The optimizer's ordered dict of step post-hooks, which torch does not expose."""
    return vars(optimizer).get("_optimizer_step_post_hooks")


def is_inside_own_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the running step hook was fired by a `super().step()` inside a subclass's `step`.

    torch runs the hooks for both calls, and only the call stack tells them apart.
    """
    step = type(optimizer).step
    if step.__module__.startswith(("torch.optim.", "torchfast.")):
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (
        sum(f.f_code is step.__code__ and f.f_locals.get("self") is optimizer for f in frames) > 1
    )


def is_checkpoint_init_step() -> bool:
    """Whether this is the dummy step by which torch.distributed.checkpoint creates the state."""
    return bool(call_uncompiled(is_called_from, "_init_optim_state"))


def is_in_step_of(optimizer: object) -> bool:
    """Whether a `step` of this optimizer is on the call stack."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(f.f_code.co_name == "step" and f.f_locals.get("self") is optimizer for f in frames)


def is_traced() -> bool:
    """True if operators are being traced or counted, in which case tensors may have no data."""
    return bool(dispatch_mode_count() or torch.jit.is_tracing())
