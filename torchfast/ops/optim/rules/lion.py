"""Lion (Chen et al., 2023), which steps by the sign of a blend of the momentum and the gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from torchfast.ops.optim.rules.rule import (
    History,
    Rule,
    Scalar,
    spared_from_decay,
    times,
    with_decoupled_decay,
)


@dataclass(eq=False)
class Lion(Rule):
    name = "lion"
    moments = ("exp_avg",)

    beta1: Scalar
    beta2: Scalar
    cautious_weight_decay: bool = False

    def apply(
        self, weight: Tensor, gradient: Tensor, moments: Sequence[Tensor], history: History
    ) -> tuple[Tensor, Sequence[Tensor]]:
        difference = gradient - moments[0]
        blend = moments[0] + times(1 - self.beta1, difference)
        decayed = with_decoupled_decay(weight, self.lr * self.weight_decay)
        if self.cautious_weight_decay:
            decayed = spared_from_decay(decayed, weight, blend)
        weight = decayed - times(self.lr, blend.sign())
        return weight, [moments[0] + times(1 - self.beta2, difference)]
