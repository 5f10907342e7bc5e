"""The loss of a part of a batch, such that the parts' mean by samples is the loss of the whole."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchfast import _ranks
from torchfast.train.desc import TrainerDesc
from torchfast.train.hooks.tables import CounterHook


class Criterion:
    def __init__(self, desc: TrainerDesc, function: Any, counter: CounterHook | None) -> None:
        self._function, self._counter, self._infers = function, counter, desc.infer
        self._raises_weights = bool(desc.counters and desc.counters.rare_below)
        self._is_cut = _ranks.world_size() > 1 and desc.trainer != "hogwild"
        self._mass_per_sample: float | None = None

    def begin(self, target: Any, size: int, total: int, is_whole: bool) -> None:
        """Told of each batch, of which this rank has `size` samples of `total`."""
        self._mass_per_sample = None
        if self._is_cut and (mass := self._mass(target)) is not None:
            self._mass_per_sample = (
                mass if is_whole else _ranks.total(mass * (size > 0))[0]
            ) / total

    def _mass(self, target: Any) -> float | None:
        """What torch's classification losses divide by: the weights of the labels not ignored."""
        function = self._function
        known = (
            isinstance(function, nn.CrossEntropyLoss | nn.NLLLoss) and function.reduction == "mean"
        )
        known = known or function is F.cross_entropy or function is F.nll_loss
        if not known or not isinstance(target, Tensor) or target.is_floating_point():
            return None
        labels = target[target != getattr(function, "ignore_index", -100)]
        weight = getattr(function, "weight", None)
        return len(labels) if weight is None else float(weight[labels.long()].sum())

    def __call__(self, output: Any, values: dict[str, Any]) -> Tensor | None:
        target, weights = values["target"], values.get("weight")
        if self._function is None or (self._infers and target is None):
            return None
        loss = self._function(output, target)
        if not isinstance(loss, Tensor):
            raise TypeError(f"the loss returned a {type(loss).__name__}, not a tensor")
        if weights is not None or (self._raises_weights and torch.is_grad_enabled()):
            return self._weighted(loss, weights).mean()
        if self._mass_per_sample is not None:
            mass = self._mass(target)
            return loss * (mass / len(target) / self._mass_per_sample) if mass else output.sum() * 0
        return loss.mean() if loss.ndim else loss

    def _weighted(self, losses: Tensor, weights: Any) -> Tensor:
        if not losses.ndim:
            raise ValueError('weights need a loss for each sample, as with reduction="none"')
        each = losses.reshape(len(losses), -1).mean(1)
        weights = None if weights is None else torch.as_tensor(weights).reshape(len(each))
        return self._counter.weighted(each, weights) if self._counter else each * weights
