"""Books each cost to a module and an operator."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from torchfast import _internals
from torchfast.flops import rules

MACS, ELEMENTWISE, BACKWARD_MACS = range(3)


class Ledger:
    def __init__(self) -> None:
        self.costs: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0])
        self.uncounted = Counter[str]()
        self.in_backward = self.ran_backward = False
        self.muted = False
        self._journal: list[tuple[str, int, int]] | None = None
        self._stack: list[str] = []
        self._node_numbers, self._node_owners = [0], [""]  # whose autograd nodes start where

    def book(self, operator: str, macs: int, elementwise: int) -> None:
        if self.muted or not (macs or elementwise):
            return
        if self._journal is not None:
            self._journal.append((operator, macs, elementwise))
        entry = self.costs[self._module(), operator]
        if self.in_backward:
            entry[BACKWARD_MACS] += macs
        else:
            entry[MACS] += macs
            entry[ELEMENTWISE] += elementwise

    def _module(self) -> str:
        if self._stack:
            return self._stack[-1]
        node = _internals.running_autograd_node() or 0
        return self._node_owners[bisect_right(self._node_numbers, node) - 1]

    @contextmanager
    def mute(self) -> Iterator[None]:
        before, self.muted = self.muted, True
        try:
            yield
        finally:
            self.muted = before

    @contextmanager
    def journal(self) -> Iterator[list[tuple[str, int, int]]]:
        self._journal = []
        try:
            yield self._journal
        finally:
            self._journal = None

    def watch(self, module: nn.Module, name: str, rule: Callable[..., rules.Cost] | None) -> None:
        """Wraps `forward`, which unlike a hook also sees direct calls. The caller undoes it."""
        original = module.forward

        forward = partial(self._by_rule, module, original, rule) if rule else original
        wrapper: Any = partial(self._call, name, forward)
        wrapper.__wrapped__ = original  # for code that inspects the signature
        vars(module)["forward"] = wrapper

    def _by_rule(
        self, module: nn.Module, forward: Any, rule: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self.mute():
            output = forward(*args, **kwargs)
            cost = rule(module, args, kwargs, output)
        self.book(type(module).__name__, *cost)
        return output

    def _call(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._stack.append(name)
        self._mark()
        try:
            return forward(*args, **kwargs)
        finally:
            self._stack.pop()
            self._mark()

    def _mark(self) -> None:
        if torch.is_grad_enabled():
            self._node_numbers.append(_internals.next_autograd_node())
            self._node_owners.append(self._stack[-1] if self._stack else "")
