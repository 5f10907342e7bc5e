"""Accumulates costs by module and operator."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from torchfast.dry_run.scopes import ModuleScopes
from torchfast.flops.costs import Cost
from torchfast.flops.internals import is_called_by_checkpoint

MACS, ELEMENTWISE, BACKWARD_MACS, RECOMPUTED_MACS = range(4)


class _GradientPass(NamedTuple):
    is_backward: bool  # False for a gradient that the forward pass takes
    creates_graph: bool
    open_modules: int  # the number of forward calls that were under way when it began


class CostTotals:
    def __init__(self) -> None:
        self.costs: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0, 0])
        self.uncounted = Counter[str]()
        self.ignored_masks = Counter[str]()
        self.ran_backward = False
        self._pass: _GradientPass | None = None
        self.muted = False
        self._journal: list[tuple[str, int, int]] | None = None
        self.scopes = ModuleScopes()

    def add(self, operator: str, macs: int, elementwise: int) -> None:
        if self.muted or not (macs or elementwise):
            return
        if self._journal is not None:
            self._journal.append((operator, macs, elementwise))
        entry = self.costs[self.scopes.current(), operator]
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
        self._pass = _GradientPass(
            is_backward or self.in_backward, creates_graph, len(self.scopes.stack)
        )
        self.ran_backward |= is_backward
        try:
            return run()
        finally:
            self._pass = outer

    def _is_recomputing(self, current: _GradientPass) -> bool:
        """Whether forward code is being rerun within the backward pass `current`.

        This detects both `torch.utils.checkpoint` and custom activation checkpointing.
        """
        return (
            len(self.scopes.stack) > current.open_modules
            or (torch.is_grad_enabled() and not current.creates_graph)
            or is_called_by_checkpoint(CostTotals.run_gradient_pass.__code__)
        )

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

    def forward_of(self, rules: dict[Any, Callable[..., Cost]], module: nn.Module) -> Any:
        """Returns the function to run as the module's `forward` while FLOPs are counted.

        If `rules` has a user's cost function for the module's class, this is a wrapper that takes
        the module's cost from that function. Otherwise it is `module.forward`.
        """
        rule = next((rules[base] for base in type(module).__mro__ if base in rules), None)
        return partial(self._by_rule, module, module.forward, rule) if rule else module.forward

    def _by_rule(
        self, module: nn.Module, forward: Any, rule: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self.mute():
            output = forward(*args, **kwargs)
            cost = rule(module, args, kwargs, output)
        self.add(type(module).__name__, *cost)
        return output
