"""Adam and AdamW."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchfast.common import _text
from torchfast.ops.optim.walk import Hyper
from torchfast.optim import state as states
from torchfast.optim.base import FusedOptimizer, scalars

_SCALARS = "lr", "weight_decay", "betas[0]", "betas[1]", "eps"


class _FusedAdam(FusedOptimizer):
    _MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"

    def _hyper(self, group: dict[str, Any]) -> Hyper:
        values = group["lr"], group["weight_decay"], *group["betas"], group["eps"]
        flags = bool(group["maximize"]), bool(group["decoupled_weight_decay"])
        return Hyper._make([*scalars(_SCALARS, values), True, *flags, False])

    def _moment_keys(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return self._MOMENTS if group.get("amsgrad") else self._MOMENTS[:2]

    def _require_complete(
        self, state: Mapping[str, Any], group: Mapping[str, Any], name: str
    ) -> None:
        missing = [key for key in ("step", *self._moment_keys(group)) if state.get(key) is None]
        if state and missing:
            raise ValueError(f"the state of {name} lacks {_text.some(missing)}")

    def _create_state(self, parameter: Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[parameter]):
            state["step"] = states.new_count(parameter)
            state.update({key: states.new_moment(parameter) for key in self._moment_keys(group)})

    def _read_state(self, parameter: Tensor, group: dict[str, Any]) -> Any:
        if not (state := self.state.get(parameter)):
            return None
        return [state[key] for key in self._moment_keys(group)], state["step"], None


class Adam(_FusedAdam, torch.optim.Adam):
    """`torch.optim.Adam`, with clipping and an attached EMA in the same pass.

        optimizer = torchfast.optim.Adam(model.parameters(), lr=1e-3, max_grad_norm=1.0)
        model(images).sum().backward()
        optimizer.step()

    It takes torch's arguments, of which `foreach`, `fused` and `capturable` change nothing, and:

    Args:
        max_grad_norm: Clips the gradients to this global 2-norm, and leaves `.grad` as it is.
        skip_nonfinite: Skips a step in which any gradient is not finite.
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
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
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
        self._configure(max_grad_norm, skip_nonfinite)


class AdamW(_FusedAdam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with clipping and an attached EMA in the same pass.

        optimizer = torchfast.optim.AdamW(model.parameters(), lr=1e-3, max_grad_norm=1.0)
        ema = torchfast.ModelEMA(model).attach(optimizer)
        model(images).sum().backward()
        optimizer.step()

    It takes torch's arguments, of which `foreach`, `fused` and `capturable` change nothing, and:

    Args:
        max_grad_norm: Clips the gradients to this global 2-norm, and leaves `.grad` as it is.
        skip_nonfinite: Skips a step in which any gradient is not finite.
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
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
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
        self._configure(max_grad_norm, skip_nonfinite)
