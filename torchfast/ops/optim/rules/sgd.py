"""Stochastic gradient descent, without and with momentum."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchfast.ops import internals
from torchfast.ops.optim.rules.rule import (
    Batch,
    History,
    Rule,
    Scalar,
    is_zero,
    times,
    with_coupled_decay,
)


class Sgd(Rule):
    name = "sgd"
    takes_sparse_gradients = True

    def apply(
        self, weight: Tensor, gradient: Tensor, moments: Sequence[Tensor], history: History
    ) -> tuple[Tensor, Sequence[Tensor]]:
        return weight - times(self.lr, with_coupled_decay(gradient, weight, self.weight_decay)), ()

    @property
    def has_fused_operator(self) -> bool:
        return self.has_only_numbers_but_lr()

    def apply_fused(self, batch: Batch) -> None:
        _fused_sgd_(self, batch, momentum=0.0, nesterov=False)


@dataclass(eq=False)
class MomentumSgd(Rule):
    name = "momentum_sgd"
    moments = ("momentum_buffer",)
    takes_sparse_gradients = True

    momentum: Scalar
    dampening: Scalar
    nesterov: bool

    def apply(
        self, weight: Tensor, gradient: Tensor, moments: Sequence[Tensor], history: History
    ) -> tuple[Tensor, Sequence[Tensor]]:
        gradient = with_coupled_decay(gradient, weight, self.weight_decay)
        dampening = self.dampening
        if history.started is not None:  # the first gradient is not dampened
            dampening = dampening * history.started.double()
            history.started.add_(self.momentum != 0).clamp_(max=1)
        buffer = times(self.momentum, moments[0]) + times(1 - dampening, gradient)
        direction = gradient + times(self.momentum, buffer) if self.nesterov else buffer
        if isinstance(self.momentum, Tensor):  # if it is 0, the buffer is unchanged, as in torch
            buffer = torch.where(self.momentum != 0, buffer, moments[0])
            direction = torch.where(self.momentum != 0, direction, gradient)
        return weight - times(self.lr, direction), [buffer]

    @property
    def needs_started_flag(self) -> bool:
        return not is_zero(self.dampening)

    @property
    def has_fused_operator(self) -> bool:
        """Whether torch's fused SGD applies: no dampening, and no tensor option but `lr`.

        Dampening spares the first gradient, and that operator cannot read a flag for it on the GPU.
        """
        return self.has_only_numbers_but_lr() and not self.needs_started_flag

    def apply_fused(self, batch: Batch) -> None:
        _fused_sgd_(self, batch, self.momentum, self.nesterov)


def _fused_sgd_(rule: Rule, batch: Batch, momentum: Scalar, nesterov: bool) -> None:
    internals.fused_sgd_(
        *(batch.weights, batch.gradients, batch.moments[0] if batch.moments else []),
        lr=rule.lr,
        weight_decay=rule.weight_decay,
        momentum=momentum,
        dampening=0.0,
        nesterov=nesterov,
        maximize=rule.maximize,
        is_first_step=False,
        found_inf=batch.skip,
    )
