"""Books each cost to a module and an operator."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from torchfast.common import _internals
from torchfast.flops.costs import Cost
from torchfast.flops.internals import is_called_by_checkpoint

MACS, ELEMENTWISE, BACKWARD_MACS, RECOMPUTED_MACS = range(4)


class _GradientPass(NamedTuple):
    is_backward: bool  # False for a gradient that the forward pass takes
    creates_graph: bool
    open_modules: int  # the number of forward calls that were under way when it began


class Ledger:
    def __init__(self) -> None:
        self.costs: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0, 0])
        self.uncounted = Counter[str]()
        self.ignored_masks = Counter[str]()
        self.ran_backward = False
        self._pass: _GradientPass | None = None
        self.muted = False
        self._journal: list[tuple[str, int, int]] | None = None
        self._stack: list[str] = []
        self._node_numbers, self._node_owners = [0], [""]  # whose autograd nodes start where

    def book(self, operator: str, macs: int, elementwise: int) -> None:
        if self.muted or not (macs or elementwise):
            return
        if self._journal is not None:
            self._journal.append((operator, macs, elementwise))
        entry = self.costs[self.current_module(), operator]
        if self._pass and macs and self._is_recomputing(self._pass):
            entry[BACKWARD_MACS] += macs
            entry[RECOMPUTED_MACS] += macs
        elif self.in_backward:
            entry[BACKWARD_MACS] += macs
        else:
            entry[MACS] += macs
            entry[ELEMENTWISE] += elementwise

    @property
    def in_backward(self) -> bool:
        return self._pass is not None and self._pass.is_backward

    def run_gradient_pass(
        self, run: Callable[[], Any], *, is_backward: bool, creates_graph: bool
    ) -> Any:
        outer = self._pass
        self._pass = _GradientPass(is_backward or self.in_backward, creates_graph, len(self._stack))
        self.ran_backward |= is_backward
        try:
            return run()
        finally:
            self._pass = outer

    def _is_recomputing(self, current: _GradientPass) -> bool:
        """Whether forward code runs inside the pass, by torch's checkpoint or by another's."""
        return (
            len(self._stack) > current.open_modules
            or (torch.is_grad_enabled() and not current.creates_graph)
            or is_called_by_checkpoint(Ledger.run_gradient_pass.__code__)
        )

    def current_module(self) -> str:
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

    def watch(self, module: nn.Module, name: str, rule: Callable[..., Cost] | None) -> None:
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
