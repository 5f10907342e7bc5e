"""Computes the loss of each part of a step, scaled so that their sample mean is the step's loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchfast.common import _ranks
from torchfast.train.desc import TrainerDesc
from torchfast.train.hooks.tables import CounterHook
from torchfast.train.strategies.base import Share


class Criterion:
    def __init__(self, desc: TrainerDesc, function: Any, counter: CounterHook | None) -> None:
        self._function, self._counter, self._infers = function, counter, desc.infer
        self._raises_weights = bool(desc.counters and desc.counters.rare_below)
        self._label_weight: Tensor | None = None  # the total weight of the step's labels
        self._samples, self._has_seen_labels = 0, False
        self._whole_target: Any = None  # set if one target holds all labels of the step

    def begin(self, shares: Sequence[Share], spans_ranks: bool) -> Tensor | bool:
        """Starts an optimizer step by summing the weights of its labels, which normalise the loss.

        `shares` are this rank's parts of the step's batches, and `spans_ranks` sums over all ranks.
        Returns whether any label has a nonzero weight, or True if the loss has no such weights.
        """
        weights: list[Any] = [self._weight_of(each.batch.values["target"]) for each in shares]
        self._label_weight, self._samples = None, sum(share.total for share in shares)
        if any(weight is None for weight in weights):
            return True
        is_whole = len(shares) == 1 and shares[0].size == self._samples > 0
        self._whole_target = shares[0].batch.values["target"] if is_whole else None
        parts = (w * (share.size > 0) for w, share in zip(weights, shares, strict=True))
        own: Any = weights[0] if is_whole else sum(parts)
        self._label_weight = _ranks.summed(own) if spans_ranks else own
        return self._label_weight > 0

    def labels_per_sample(self, dtype: torch.dtype) -> Tensor | int:
        """Returns the summed weight of the step's labels that are not ignored, per sample.

        This applies to a mean cross-entropy or NLL loss. Any other loss gives 1.
        """
        return 1 if self._label_weight is None else self._label_weight.to(dtype) / self._samples

    def _weight_of(self, target: Any) -> Tensor | None:
        """The divisor of a mean cross-entropy or NLL loss, or None for any other loss.

        It is the total weight of the labels that are not ignored.
        """
        function = self._function
        known = (
            isinstance(function, nn.CrossEntropyLoss | nn.NLLLoss) and function.reduction == "mean"
        )
        known = known or function is F.cross_entropy or function is F.nll_loss
        if not known or not isinstance(target, Tensor) or target.is_floating_point():
            return None
        ignored = getattr(function, "ignore_index", -100)
        counts = target != ignored
        # This check synchronizes, so on a GPU only the first batch's labels are checked.
        if ignored != -1 and (target.is_cpu or not self._has_seen_labels) and (target == -1).any():
            raise ValueError(
                "the labels include -1, as ADE20K's do for the background; give the loss "
                "ignore_index=-1"
            )
        self._has_seen_labels = True
        if (weight := getattr(function, "weight", None)) is None:
            return counts.sum()
        return (weight[target.long() * counts] * counts).sum()

    def __call__(self, output: Any, values: dict[str, Any]) -> Tensor | None:
        target, weights = values["target"], values.get("weight")
        if self._function is None or (self._infers and target is None):
            return None
        own_weight, is_whole = self._label_weight, target is self._whole_target
        if own_weight is not None and not is_whole:
            own_weight = self._weight_of(target)
        if own_weight is not None and own_weight.is_floating_point():
            # Labels whose classes all weigh 0 would give gradients of 0 / 0.
            output = torch.where(own_weight > 0, output, output.detach())
        loss = self._function(output, target)
        if not isinstance(loss, Tensor):
            raise TypeError(f"the loss returned a {type(loss).__name__}, not a tensor")
        if weights is not None or (self._raises_weights and torch.is_grad_enabled()):
            return self._weighted(loss, weights).mean()
        if own_weight is not None and is_whole:
            return loss.where(own_weight > 0, 0)
        if own_weight is not None and self._label_weight is not None:
            promoted = torch.promote_types(loss.dtype, torch.float32)
            share = (own_weight.to(promoted) / self._label_weight.to(promoted)).nan_to_num(0)
            return loss.where(own_weight > 0, 0) * (share * (self._samples / len(target)))
        return loss.mean() if loss.ndim else loss

    def _weighted(self, losses: Tensor, weights: Any) -> Tensor:
        if not losses.ndim:
            raise ValueError(
                "sample weights need a loss for each sample, but the loss returned a scalar; use "
                'reduction="none"'
            )
        each = losses.reshape(len(losses), -1).mean(1)
        weights = None if weights is None else torch.as_tensor(weights).reshape(len(each))
        return self._counter.weighted(each, weights) if self._counter else each * weights
