"""Adam and AdamW."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchfast.ops.optim import rules
from torchfast.optim.base import FusedOptimizer
from torchfast.optim.formats import FormatName


def adam_rule(group: Mapping[str, Any], is_cautious: bool) -> rules.Rule:
    beta1, beta2 = group["betas"]
    if is_cautious and (group.get("differentiable") or not group["decoupled_weight_decay"]):
        raise ValueError(
            "cautious_weight_decay needs a decoupled decay (AdamW, or "
            "decoupled_weight_decay=True), and differentiable=False"
        )
    return (rules.AmsGrad if group.get("amsgrad") else rules.Adam)(
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        maximize=bool(group["maximize"]),
        beta1=beta1,
        beta2=beta2,
        eps=group["eps"],
        decoupled_weight_decay=bool(group["decoupled_weight_decay"]),
        cautious_weight_decay=is_cautious,
    )


class _FusedAdam(FusedOptimizer):
    _MOMENTS = rules.AmsGrad.moments

    def _rule(self, group: Mapping[str, Any]) -> rules.Rule:
        return adam_rule(group, self._is_cautious(group))


class Adam(_FusedAdam, torch.optim.Adam):
    """`torch.optim.Adam`, with clipping and an attached EMA in the same pass.

        optimizer = torchfast.optim.Adam(model.parameters(), lr=1e-3, max_grad_norm=1.0)
        model(images).sum().backward()
        optimizer.step()

    It takes torch's arguments and those below. With `fused` or `capturable`, the step also
    takes over a GradScaler's unscaling and skipping. `foreach` changes nothing.

    Args:
        max_grad_norm: Clips the gradients to this global 2-norm, and leaves `.grad` as it is.
        skip_nonfinite: Skips a step in which any gradient is not finite.
        moments: How the moments are stored: "float32" takes 8 bytes a parameter, "bfloat16" 4, and
            "packed" 2. A parameter group may have its own.
        skip_grad_norm: Skips a step whose global norm is larger than this, or not finite.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | Tensor | None = None,
        skip_nonfinite: bool = False,
        moments: FormatName = "float32",
        skip_grad_norm: float | Tensor | None = None,
    ) -> None:
        torch.optim.Adam.__init__(
            self,
            *(params, lr, betas, eps, weight_decay, amsgrad),
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        self._configure(max_grad_norm, skip_nonfinite, moments, skip_grad_norm)


class AdamW(_FusedAdam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with clipping and an attached EMA in the same pass.

        optimizer = torchfast.optim.AdamW(model.parameters(), lr=1e-3, max_grad_norm=1.0)
        ema = torchfast.ModelEMA(model).attach(optimizer)
        model(images).sum().backward()
        optimizer.step()

    It takes torch's arguments and those below. With `fused` or `capturable`, the step also
    takes over a GradScaler's unscaling and skipping. `foreach` changes nothing.

    Args:
        max_grad_norm: Clips the gradients to this global 2-norm, and leaves `.grad` as it is.
        skip_nonfinite: Skips a step in which any gradient is not finite.
        moments: How the moments are stored: "float32" takes 8 bytes a parameter, "bfloat16" 4, and
            "packed" 2. A parameter group may have its own.
        skip_grad_norm: Skips a step whose global norm is larger than this, or not finite.
        cautious_weight_decay: Decays only the weights that the update moves towards 0.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | Tensor | None = None,
        skip_nonfinite: bool = False,
        moments: FormatName = "float32",
        skip_grad_norm: float | Tensor | None = None,
        cautious_weight_decay: bool = False,
    ) -> None:
        torch.optim.AdamW.__init__(
            self,
            *(params, lr, betas, eps, weight_decay, amsgrad),
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )
        if cautious_weight_decay:
            self._add_default("cautious_weight_decay", True)
            adam_rule(self.defaults, is_cautious=True)  # raises if other options conflict
        self._configure(max_grad_norm, skip_nonfinite, moments, skip_grad_norm)
