"""The optimizer's step in pure torch, at the speed of torch's own fused operators."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from torchfast.ops import backends, internals
from torchfast.ops.memory import dense_strides, is_plain, views_like
from torchfast.ops.optim.record import FACTOR, StepOptions, host_can_read, skip_flag
from torchfast.ops.optim.rules.rule import Batch, Rule
from torchfast.ops.optim.walk import Parameter

# The number of gradient elements to scale at once. On the CPU, so many stay in the cache.
_BATCH_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 25}


def suits_fused_operators(parameter: Parameter) -> bool:
    weights = parameter.weights
    return (
        weights.device.type in _BATCH_ELEMENTS
        and not parameter.format.is_rounded
        and weights.dtype in (torch.float32, torch.float64)
        and all(
            is_plain(t) and t.stride() == weights.stride() for t in (weights, *parameter.moments)
        )
        and dense_strides(weights) == weights.stride()
    )


class ForeachStep:
    """Runs the optimizer step of a fixed list of parameters with torch's own fused operators.

    The gradients of each step must have the dtypes and layouts of `gradients`. Those operators
    would write unscaled or clipped gradients back, so the gradients are scaled in batches, in
    scratch memory that is kept between steps.
    """

    def __init__(self, parameters: Sequence[Parameter], gradients: Sequence[Tensor]) -> None:
        alike = defaultdict(list)
        for i, parameter in enumerate(parameters):
            weights = parameter.weights
            alike[weights.device, weights.dtype, parameter.group].append(i)
        self._batches: list[_Batch] = []
        for (device, *_), positions in alike.items():
            members, elements = {}, 0
            for i in positions:
                members[i] = parameters[i]
                elements += parameters[i].weights.numel()
                if elements >= _BATCH_ELEMENTS[device.type] or i == positions[-1]:
                    self._batches.append(_Batch(members, elements, gradients))
                    members, elements = {}, 0
        self._scratch: dict[object, Tensor] = {}

    def allocate(self, may_scale: bool) -> None:
        """Allocates scratch memory for gradients, so that the optimizer step cannot fail midway.

        It is needed if they may be clipped or unscaled (`may_scale`), or must be converted.
        """
        for batch in self._batches:
            kind = batch.weights[0].device, batch.weights[0].dtype
            if (may_scale or not batch.can_read_gradients) and kind not in self._scratch:
                largest = max(each.elements for each in self._batches)
                with torch.inference_mode(False):
                    self._scratch[kind] = batch.weights[0].new_empty(largest)

    def step(
        self, gradients: list[Tensor], rules: list[Rule], options: StepOptions, record: Tensor
    ) -> None:
        factor = record[FACTOR] if options.may_scale else None
        skip = skip_flag(record) if options.may_skip else None
        if host_can_read(record):
            if skip is not None and skip:
                return
            factor, skip = None if factor is None or factor == 1 else factor, None
        for batch in self._batches:
            own, device = [gradients[i] for i in batch.positions], batch.weights[0].device
            if factor is not None or not batch.can_read_gradients:
                own = batch.scaled(own, factor, self._scratch[device, batch.weights[0].dtype])
            batch.step(
                own, rules[batch.group].on(device), None if skip is None else skip.to(device)
            )


def _have_same_layout(gradient: Tensor, weights: Tensor) -> bool:
    is_ordinary = is_plain(gradient) and not gradient.is_neg()
    return is_ordinary and (gradient.dtype, gradient.stride()) == (weights.dtype, weights.stride())


class _Batch:
    def __init__(
        self, members: dict[int, Parameter], elements: int, gradients: Sequence[Tensor]
    ) -> None:
        parameters = list(members.values())
        self.positions, self.elements, self.group = list(members), elements, parameters[0].group
        self.weights = [parameter.weights for parameter in parameters]
        self._moments = [list(m) for m in zip(*(p.moments for p in parameters), strict=True)]
        self._steps = [parameter.steps for parameter in parameters if parameter.steps is not None]
        self.can_read_gradients = all(
            _have_same_layout(gradients[i], p.weights) for i, p in members.items()
        )
        self._views: list[Tensor] = []

    def scaled(
        self, gradients: list[Tensor], factor: Tensor | None, scratch: Tensor
    ) -> list[Tensor]:
        if not self._views:
            self._views = views_like(self.weights, scratch[: self.elements])
        if factor is not None and scratch.is_cpu and self.can_read_gradients:
            factor = factor.to(scratch)
            for view, gradient in zip(self._views, gradients, strict=True):  # one pass, not two
                torch.mul(gradient, factor, out=view)
            return self._views
        internals.copy_all_(self._views, gradients)
        if factor is not None:
            scratch[: self.elements].mul_(factor.to(scratch.device))
        return self._views

    def step(self, gradients: list[Tensor], rule: Rule, skip: Tensor | None) -> None:
        if isinstance(lr := rule.lr, Tensor):
            lr = lr.float() if backends.is_asynchronous(lr.device) else float(lr)
            rule = dataclasses.replace(rule, lr=lr)
        if self._steps:
            one = self._steps[0].new_ones(()) if skip is None else 1 - skip
            internals.add_to_all_(self._steps, [one] * len(self._steps))
        rule.apply_fused(Batch(self.weights, gradients, self._moments, self._steps, skip))
        increment_version(self.weights)  # torch's fused operators do not increment it
