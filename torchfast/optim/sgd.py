"""SGD."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchfast.ops.optim.walk import Hyper
from torchfast.optim import state as states
from torchfast.optim.base import FusedOptimizer, scalars

_SCALARS = "lr", "weight_decay", "momentum", "dampening"
_BUFFER = "momentum_buffer"


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with clipping and an attached EMA in the same pass.

        optimizer = torchfast.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, max_grad_norm=1.0)
        model(images).sum().backward()
        optimizer.step()

    It takes torch's arguments, of which `foreach` and `fused` change nothing, and:

    Args:
        max_grad_norm: Clips the gradients to this global 2-norm, and leaves `.grad` as it is.
        skip_nonfinite: Skips a step in which any gradient is not finite.
    """

    _MOMENTS = (_BUFFER,)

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
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        torch.optim.SGD.__init__(
            self,
            *(params, lr, momentum, dampening, weight_decay, nesterov),
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )
        # The first gradient of a momentum buffer is not dampened, and only the device knows whether
        # a step was skipped. So each dampened buffer has a flag that its first real step sets.
        self._started: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self._configure(max_grad_norm, skip_nonfinite)

    def _hyper(self, group: dict[str, Any]) -> Hyper:
        values = scalars(_SCALARS, [group[name] for name in _SCALARS])
        return Hyper._make(
            [*values, 0.0, False, bool(group["maximize"]), False, bool(group["nesterov"])]
        )

    def _moment_keys(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        momentum = group["momentum"]
        return self._MOMENTS if isinstance(momentum, Tensor) or momentum != 0 else ()

    def _create_state(self, parameter: Tensor, group: dict[str, Any]) -> None:
        if self._moment_keys(group) and self.state[parameter].get(_BUFFER) is None:
            buffer = self.state[parameter][_BUFFER] = states.new_moment(parameter)
            if isinstance(group["dampening"], Tensor) or group["dampening"] != 0:
                self._started[parameter] = buffer, states.new_count(parameter)
        if parameter.dtype == torch.bfloat16 and "step" not in self.state[parameter]:
            # The step count seeds the stochastic rounding.
            self.state[parameter]["step"] = states.new_count(parameter)

    def _read_state(self, parameter: Tensor, group: dict[str, Any]) -> Any:
        state = self.state.get(parameter, {})
        moments = [state.get(key) for key in self._moment_keys(group)]
        lacks_count = parameter.dtype == torch.bfloat16 and "step" not in state
        is_frozen = not parameter.requires_grad and parameter.grad is None
        if lacks_count or is_frozen or any(moment is None for moment in moments):
            return None
        return moments, state.get("step"), self._started_flag(parameter)

    def _started_flag(self, parameter: Tensor) -> Tensor | None:
        buffer, flag = self._started.get(parameter, (None, None))
        if buffer is self.state.get(parameter, {}).get(_BUFFER):
            return flag
        self._started.pop(parameter, None)  # the user has replaced the buffer, or loaded one
        return None

    def _export(self, saved: dict[str, Any]) -> None:
        """Omits momentum buffers that have had no gradient yet, since torch has none then."""
        super()._export(saved)
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        for key, (_, parameter, _) in zip(keys, self._parameters(), strict=True):
            if (flag := self._started_flag(parameter)) is not None and not flag:
                saved["state"][key] = {k: v for k, v in saved["state"][key].items() if k != _BUFFER}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_started": self._started}
