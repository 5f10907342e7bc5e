"""Lion (Chen et al., 2023), which steps by the sign of a blend of the momentum and the gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from torchfast.ops.optim.rules.rule import History, Rule, Scalar, times


@dataclass(eq=False)
class Lion(Rule):
    name = "lion"
    moments = ("exp_avg",)

    beta1: Scalar
    beta2: Scalar

    def apply(
        self, weight: Tensor, gradient: Tensor, moments: Sequence[Tensor], history: History
    ) -> tuple[Tensor, Sequence[Tensor]]:
        difference = gradient - moments[0]
        blend = moments[0] + times(1 - self.beta1, difference)
        weight = times(1 - self.lr * self.weight_decay, weight) - times(self.lr, blend.sign())
        return weight, [moments[0] + times(1 - self.beta2, difference)]
