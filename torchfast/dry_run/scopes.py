"""Tells which module an operator belongs to, in the forward and in the backward pass."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from torchfast.common import _internals


class ModuleScopes:
    """Tracks which module the running operator belongs to, in the forward and backward passes.

    `stack` has the names of the modules whose forward is running, the innermost last.
    """

    def __init__(self) -> None:
        self.stack: list[str] = []
        self._node_numbers, self._node_owners = [0], [""]  # whose autograd nodes start where

    def current(self) -> str:
        if self.stack:
            return self.stack[-1]
        node = _internals.running_autograd_node() or 0
        return self._node_owners[bisect_right(self._node_numbers, node) - 1]

    def watch(
        self,
        model: nn.Module,
        names: Mapping[nn.Module, str],
        forward_of: Callable[[nn.Module], Any] = lambda module: module.forward,
    ) -> None:
        """Wraps the `forward` of each of the model's modules in `names`, to track when it runs.

        Unlike a hook, a wrapper sees direct calls of `forward` too. `forward_of(module)` gives the
        function to run, and data-parallel wrappers are bypassed. The caller restores the modules.
        """
        for module in model.modules():
            if module in names:
                wrapper: Any = partial(self._call, names[module], forward_of(module))
                wrapper.__wrapped__ = module.forward  # for code that inspects the signature
                vars(module)["forward"] = wrapper
            elif isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
                vars(module)["forward"] = module.module  # no scattering, and no communication

    def _call(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.stack.append(name)
        self._mark()
        try:
            return forward(*args, **kwargs)
        finally:
            self.stack.pop()
            self._mark()

    def _mark(self) -> None:
        if torch.is_grad_enabled():
            self._node_numbers.append(_internals.next_autograd_node())
            self._node_owners.append(self.stack[-1] if self.stack else "")
