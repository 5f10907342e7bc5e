"""Keeps folds from crossing a dropout that is meant to run in inference (Monte Carlo dropout)."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from torchfast.common._running import state_restored


def active_dropouts(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if module.training and is_dropout(module)]


def is_dropout(module: nn.Module) -> bool:
    """Whether the module has no state, and draws random numbers in training mode."""
    if module._modules or module._parameters or module._buffers:
        return False
    if type(module).__module__.startswith("torch.nn."):
        return isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0
    with state_restored(module), suppress(Exception):  # such as DropPath
        before, module.training = torch.get_rng_state(), True
        module.forward(torch.ones(2, 2, 16, 16, device="cpu"))
        return not torch.equal(before, torch.get_rng_state())
    return False


@contextmanager
def marked(dropouts: Iterable[nn.Module]) -> Iterator[None]:
    """Keeps BatchNorm folds and layer merges from crossing `dropouts` while the context is open.

    Each dropout gets a no-op forward hook, since no fold or merge crosses a hook.
    """
    with ExitStack() as stack:
        for dropout in dropouts:
            stack.enter_context(dropout.register_forward_hook(_mark))
        yield


def is_marked(module: nn.Module) -> bool:
    return _mark in module._forward_hooks.values()


def _mark(*_: Any) -> None:
    pass
