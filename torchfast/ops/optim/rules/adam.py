"""Adam, and with a decoupled weight decay AdamW."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from torchfast.ops import internals
from torchfast.ops.optim.rules.rule import (
    Batch,
    History,
    Rule,
    Scalar,
    spared_from_decay,
    times,
    with_coupled_decay,
    with_decoupled_decay,
)


@dataclass(eq=False)
class Adam(Rule):
    name = "adam"
    moments: ClassVar[tuple[str, ...]] = "exp_avg", "exp_avg_sq"
    needs_step_count = True

    beta1: Scalar
    beta2: Scalar
    eps: Scalar
    decoupled_weight_decay: bool
    cautious_weight_decay: bool = False

    def apply(
        self, weight: Tensor, gradient: Tensor, moments: Sequence[Tensor], history: History
    ) -> tuple[Tensor, Sequence[Tensor]]:
        assert history.steps is not None
        decayed = weight
        if self.decoupled_weight_decay:
            decayed = with_decoupled_decay(weight, self.lr * self.weight_decay)
        else:
            gradient = with_coupled_decay(gradient, weight, self.weight_decay)
        first = times(self.beta1, moments[0]) + times(1 - self.beta1, gradient)
        second = times(self.beta2, moments[1]) + times(1 - self.beta2, gradient) * gradient
        new = [first, second, *(torch.maximum(largest, second) for largest in moments[2:])]

        steps = history.steps.double()
        root = times(1 / (1 - self.beta2**steps).sqrt(), new[-1].sqrt())
        direction = first / root.add_(self.eps)
        if self.cautious_weight_decay:
            decayed = spared_from_decay(decayed, weight, direction)
        return decayed - times(self.lr / (1 - self.beta1**steps), direction), new

    @property
    def has_fused_operator(self) -> bool:
        return self.has_only_numbers_but_lr() and not self.cautious_weight_decay

    def apply_fused(self, batch: Batch) -> None:
        first, second, *largest = batch.moments
        (internals.fused_adamw_ if self.decoupled_weight_decay else internals.fused_adam_)(
            *(batch.weights, batch.gradients, first, second),
            *(largest[0] if largest else [], batch.steps),
            lr=self.lr,
            beta1=self.beta1,
            beta2=self.beta2,
            eps=self.eps,
            weight_decay=self.weight_decay,
            amsgrad=bool(largest),
            maximize=self.maximize,
            found_inf=batch.skip,
        )


class AmsGrad(Adam):
    """Adam that divides by the largest second moment so far. It has no kernel."""

    name = "amsgrad"
    moments = *Adam.moments, "max_exp_avg_sq"
