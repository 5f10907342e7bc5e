"""timm's `ModelEmaV3` on torchfast's kernels, and torchfast's optimizers in timm's factory."""

from typing import Any

import torch
from torch import Tensor, nn

from torchfast import ModelEMA, optim
from torchfast.common._contents import all_tensors
from torchfast.common._internals import tree_map_only
from torchfast.common._wrappers import unwrap

__all__ = ["ModelEmaV3", "register_optimizers"]


class _NextDecay:
    """An EMA decay schedule that returns its attribute `value`, which is set before each update."""

    value = 0.0

    def __call__(self, update: Any) -> float:
        return self.value


class ModelEmaV3(nn.Module):
    """Takes the place of `timm.utils.ModelEmaV3`, with the same arguments and state_dict.

        ema = ModelEmaV3(model, decay=0.9998)
        ema.update(model, step=1)
        ema(images)  # runs `ema.module`

    Args:
        model: The model to average.
        decay: The largest decay.
        min_decay: The smallest decay of the warm-up.
        update_after_step: Up to one step after this, the average copies the model.
        use_warmup: Raises the decay as `1 - (1 + step / warmup_gamma) ** -warmup_power`.
        warmup_gamma: The time scale of the warm-up.
        warmup_power: Its exponent.
        device: Where the average is kept.
        dtype: The average's dtype. By default a bfloat16 model's is bfloat16, and a float16 model's
            is float32.
        stochastic_rounding: It must be true for a bfloat16 average.
        stochastic_rounding_seed: Has no effect, since the noise follows from the update count.
        foreach: Has no effect.
        exclude_buffers: Copies the buffers, and averages only the parameters.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: float = 0.9999,
        min_decay: float = 0.0,
        update_after_step: int = 0,
        use_warmup: bool = False,
        warmup_gamma: float = 1.0,
        warmup_power: float = 2 / 3,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        stochastic_rounding: bool = True,
        stochastic_rounding_seed: int = 0,
        foreach: bool = True,
        exclude_buffers: bool = False,
    ) -> None:
        super().__init__()
        self.decay, self.min_decay, self.update_after_step = decay, min_decay, update_after_step
        self.use_warmup, self.warmup_gamma, self.warmup_power = (
            use_warmup,
            warmup_gamma,
            warmup_power,
        )
        self.device = None if device is None else torch.device(device)
        dtypes = {tensor.dtype for tensor in all_tensors(model) if tensor.is_floating_point()}
        dtype = dtype or (torch.bfloat16 if dtypes == {torch.bfloat16} else None)
        if dtype is torch.bfloat16 and not stochastic_rounding:
            raise ValueError(
                "a bfloat16 average without stochastic rounding would lose small updates; "
                "leave stochastic_rounding on, or give dtype=torch.float32"
            )
        self._casts_inputs = dtypes == {torch.float16} and not dtype
        path = next(name for name, module in model.named_modules() if module is unwrap(model))
        self._wrappers = path and f"{path}."
        self._decay, policy = _NextDecay(), _copying_buffers if exclude_buffers else None
        ema = ModelEMA(model, self._decay, policy=policy, dtype=dtype, device=device)
        self._ema, self.module = [ema], ema.ema  # the list keeps the EMA out of the state_dict

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Returns timm's keys, which name any wrapper that the model had, such as `_orig_mod`."""
        state, own = super().state_dict(*args, **kwargs), kwargs.get("prefix", "") + "module."
        _rename_(state, own, own + self._wrappers)
        return state

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        _rename_(state, f"{prefix}module.{self._wrappers}", f"{prefix}module.")
        super()._load_from_state_dict(state, prefix, *rest)

    def get_decay(self, step: int | None = None) -> float:
        """Returns the EMA's decay at training step `step`, or `self.decay` if `step` is None."""
        if step is None:
            return self.decay
        if (averaged := step - self.update_after_step - 1) <= 0:
            return 0.0
        if not self.use_warmup:
            return self.decay
        warming = 1 - (1 + averaged / self.warmup_gamma) ** -self.warmup_power
        return float(max(self.min_decay, min(warming, self.decay)))

    def update(self, model: nn.Module, step: int | None = None) -> None:
        """Moves the average towards the model, by the decay of `step`."""
        self._move(model, self.get_decay(step))

    def set(self, model: nn.Module) -> None:
        """Overwrites the average with the model's weights."""
        self._move(model, 0.0)

    def _move(self, model: nn.Module, decay: float) -> None:
        [ema], self._decay.value = self._ema, decay
        if ema.ema is not self.module:
            ema.ema = self.module
        ema.update(model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the averaged model, `self.module`, with the given arguments."""
        if self._casts_inputs:
            args, kwargs = tree_map_only(
                Tensor, lambda x: x.float() if x.dtype is torch.float16 else x, (args, kwargs)
            )
        return self.module(*args, **kwargs)


def _rename_(state: dict[str, Any], old: str, new: str) -> None:
    keys = [key for key in state if key.startswith(old) and old != new]
    state.update({new + key.removeprefix(old): state.pop(key) for key in keys})


def _copying_buffers(name: str, tensor: Tensor) -> str | None:
    return None if isinstance(tensor, nn.Parameter) else "copy"


def register_optimizers() -> None:
    """Adds "torchfast-adamw", and likewise adam, sgd, lion and muon, to `create_optimizer_v2`.

        register_optimizers()
        optimizer = timm.optim.create_optimizer_v2(model, "torchfast-adamw", max_grad_norm=1.0)

    As timm's "sgd", "torchfast-sgd" has Nesterov momentum. For "torchfast-muon", also give
    `param_group_fn=torchfast.optim.muon_groups`.
    """
    from timm.optim import OptimInfo, list_optimizers
    from timm.optim._optim_factory import default_registry

    with_momentum: dict[str, Any] = {"has_eps": False, "has_momentum": True}
    kinds: dict[Any, dict[str, Any]] = {
        optim.AdamW: {"has_betas": True},
        optim.Adam: {"has_betas": True},
        optim.SGD: with_momentum | {"defaults": {"nesterov": True}},
        optim.Lion: {"has_eps": False, "has_betas": True},
        optim.Muon: with_momentum,
    }
    for kind, options in kinds.items():
        if (name := f"torchfast-{kind.__name__.lower()}") not in list_optimizers():
            default_registry.register(
                OptimInfo(name, kind, f"torchfast's {kind.__name__}", **options)
            )
