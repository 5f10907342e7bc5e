"""SGD."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchfast.ops.optim import rules
from torchfast.ops.optim.rules.rule import is_zero
from torchfast.optim.base import FusedOptimizer
from torchfast.optim.formats import FormatName


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with clipping and an attached EMA in the same pass.

        optimizer = torchfast.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, max_grad_norm=1.0)
        model(images).sum().backward()
        optimizer.step()

    It takes torch's arguments and those below. With `fused`, the step also takes over a
    GradScaler's unscaling and skipping. `foreach` changes nothing.

    Args:
        max_grad_norm: Clips the gradients to this global 2-norm, and leaves `.grad` as it is.
        skip_nonfinite: Skips a step in which any gradient is not finite.
        moments: How the momentum is stored: "float32" takes 4 bytes a parameter; "bfloat16" and
            "packed" are the same here, and take 2. A parameter group may have its own.
        skip_grad_norm: Skips a step whose global norm is larger than this, or not finite.
    """

    _MOMENTS = rules.MomentumSgd.moments

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | Tensor | None = None,
        skip_nonfinite: bool = False,
        moments: FormatName = "float32",
        skip_grad_norm: float | Tensor | None = None,
    ) -> None:
        torch.optim.SGD.__init__(
            self,
            *(params, lr, momentum, dampening, weight_decay, nesterov),
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )
        self._configure(max_grad_norm, skip_nonfinite, moments, skip_grad_norm)

    def _rule(self, group: Mapping[str, Any]) -> rules.Rule:
        common = group["lr"], group["weight_decay"], bool(group["maximize"])
        if is_zero(group["momentum"]):
            return rules.Sgd(*common)
        return rules.MomentumSgd(
            *common,
            momentum=group["momentum"],
            dampening=group["dampening"],
            nesterov=bool(group["nesterov"]),
        )
