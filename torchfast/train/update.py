"""From the gradients to the new weights: unscaling, clipping, the optimizer's step and the EMA."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchfast import ModelEMA
from torchfast.common import _ranks, _sharding
from torchfast.ops.internals import multiply_all_
from torchfast.optim.base import FusedOptimizer
from torchfast.train.strategies import Strategy


class WeightUpdate:
    """Unscales and clips the gradients, steps the optimizer, and updates the EMA.

    This is one fused step if the optimizer is torchfast's, and can itself compute the norm of the
    gradients of all ranks.
    """

    def __init__(self, strategy: Strategy, ema: ModelEMA | None) -> None:
        desc, optimizer = strategy.desc, strategy.job.optimizer
        self._strategy, self._optimizer, self._ema = strategy, optimizer, ema
        self._device = strategy.batch_device
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=desc.precision == "fp16")
        # Initialises it on stages without a loss.
        self.scaler.scale(torch.ones((), device=self._device))
        self._limit: Any = desc.max_grad_norm
        self._skip_limit: Any = math.inf if self.scaler.is_enabled() else None

        self._is_ours = isinstance(optimizer, FusedOptimizer)
        self._is_fused = self._is_ours and not strategy.hides_gradients
        if self._is_ours:
            self._limit = self._limit or optimizer.max_grad_norm
            if optimizer.skip_grad_norm is not None:
                self._skip_limit = optimizer.skip_grad_norm
            elif optimizer.skip_nonfinite:
                self._skip_limit = math.inf
            optimizer.max_grad_norm = self._limit if self._is_fused else None
            if not self._is_fused:
                optimizer.skip_nonfinite, optimizer.skip_grad_norm = False, None
        # Scaling inside the step is safe unless the user's code would see the gradients before it.
        self._scales_in_step = self._is_ours and optimizer._is_step_unobserved()
        if self._scales_in_step:
            optimizer._step_supports_amp_scaling = True
        self._is_ema_attached = self._is_ours and desc.trainer != "hogwild"
        if ema and self._is_ema_attached:
            ema.attach(optimizer)
        # The scaler learns of an overflow on any rank from this gradient, which is the global norm.
        self._overflow_probe = nn.Parameter(torch.zeros((), device=self._device))
        self._probe_optimizer = torch.optim.SGD([self._overflow_probe])

    def unscale(self, for_hooks: bool) -> None:
        if for_hooks or not self._is_fused:
            self.scaler.unscale_(self._optimizer)

    def step(self) -> bool:
        """Clips the gradients if asked, steps the optimizer, and updates the GradScaler.

        Returns False if the step is known to have been skipped for a non-finite or too large
        gradient norm. A fused step decides that by itself, and always gives True here.
        """
        is_taken = True
        if self._is_fused:
            self.scaler.step(self._optimizer)
        elif self._limit is None and self._skip_limit is None:
            self._optimizer.step()
        else:
            norm = self._gradient_norm()
            self._overflow_probe.grad = norm.to(self._device, torch.float32, copy=True)
            self.scaler.unscale_(self._probe_optimizer)
            if self._skip_limit is not None:
                is_taken = bool(norm.isfinite()) and not bool(norm > self._skip_limit)
            if is_taken:
                self._clip_and_step(norm)
        self.scaler.update()
        return is_taken

    def average(self) -> None:
        if self._ema and not self._is_ema_attached:
            self._strategy.average(self._ema)

    def _parameters(self) -> list[Any]:
        groups = self._optimizer.param_groups
        return [p for group in groups for p in group["params"] if p.grad is not None]

    def _gradient_norm(self) -> Tensor:
        """The 2-norm over all ranks. A gradient that every rank holds counts once."""
        replicated: list[Tensor] = []
        split: list[Tensor] = []
        for parameter in self._parameters():
            gradient = _sharding.local(parameter.grad)
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            (split if self._strategy.is_split(parameter) else replicated).append(values)
        device = self._strategy.device
        promoted = torch.float32 if device.type == "mps" else torch.float64
        own, common = (
            nn.utils.get_total_norm(each).to(device, promoted).square()
            for each in (split, replicated)
        )
        return (common + (_ranks.summed(own) if self._strategy.splits_weights else own)).sqrt()

    def _clip_and_step(self, norm: Tensor) -> None:
        if self._limit is None:
            self._optimizer.step()
            return
        factor = (self._limit / (norm + 1e-6)).clamp(max=1)  # as in `clip_grad_norm_`
        gradients = [_sharding.local(parameter.grad) for parameter in self._parameters()]
        if self._scales_in_step and all(each.dtype != torch.float64 for each in gradients):
            # The step divides the gradients by this float32 number, as it does for a GradScaler.
            self._optimizer.grad_scale = factor.reciprocal().float()
            self._optimizer.step()  # if it raises, it removes the attribute itself
            del self._optimizer.grad_scale
            return
        for device in {gradient.device for gradient in gradients}:
            multiply_all_([g for g in gradients if g.device == device], factor.to(device))
        self._optimizer.step()
