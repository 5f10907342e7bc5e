"""Lion."""

from collections.abc import Mapping
from math import inf
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchfast.common import _checks
from torchfast.ops.optim import rules
from torchfast.optim.base import FusedOptimizer
from torchfast.optim.formats import FormatName


class Lion(FusedOptimizer):
    """timm's `Lion`, with clipping and an attached EMA in the same pass. It keeps one moment.

        optimizer = torchfast.optim.Lion(model.parameters(), lr=1e-4, weight_decay=0.1)
        model(images).sum().backward()
        optimizer.step()

    Args:
        params: The parameters, or groups of them.
        lr: How far each weight moves in a step. A third to a tenth of AdamW's is usual.
        betas: The momentum's share in the direction of a step, and in its own update.
        weight_decay: The decoupled weight decay.
        maximize: Ascends the gradient instead.
        foreach: It has no effect.
        fused: Takes over a GradScaler's unscaling and skipping.
        max_grad_norm: Clips the gradients to this global 2-norm, and leaves `.grad` as it is.
        skip_nonfinite: Skips a step in which any gradient is not finite.
        moments: How the momentum is stored: "float32" takes 4 bytes a parameter; "bfloat16" and
            "packed" are the same here, and take 2. A parameter group may have its own.
        skip_grad_norm: Skips a step whose global norm is larger than this, or not finite.
        cautious_weight_decay: Decays only the weights that the update moves towards 0.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        max_grad_norm: float | Tensor | None = None,
        skip_nonfinite: bool = False,
        moments: FormatName = "float32",
        skip_grad_norm: float | Tensor | None = None,
        cautious_weight_decay: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        rule = rules.Lion(lr, weight_decay, maximize, *betas)
        for name, most in {"lr": inf, "weight_decay": inf, "beta1": 1, "beta2": 1}.items():
            _checks.real(name, float(getattr(rule, name)), 0, most)
        super().__init__(params, options | {"foreach": foreach, "fused": fused})
        if cautious_weight_decay:
            self._add_default("cautious_weight_decay", True)
        self._configure(max_grad_norm, skip_nonfinite, moments, skip_grad_norm)

    def _rule(self, group: Mapping[str, Any]) -> rules.Rule:
        if group.get("caution") or group.get("corrected_weight_decay"):  # from a state of timm's
            raise ValueError("Lion has neither timm's caution nor its corrected_weight_decay")
        common = group["lr"], group["weight_decay"], bool(group["maximize"])
        return rules.Lion(*common, group["betas"][0], group["betas"][1], self._is_cautious(group))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the optimizer state. If it does not match, this raises and changes nothing.

        Args:
            state_dict: A state of this optimizer, or of timm's.
        """
        if any("exp_avg_sq" in state for state in state_dict.get("state", {}).values()):
            raise ValueError("the state is one of Adam, and not of Lion")
        super().load_state_dict(state_dict)
