"""Float64 arithmetic for composed BatchNorms, and for folds into a layer's input side."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfast.fold.plain import plain, stored, transposed_groups

Weights = tuple[Tensor, Tensor]  # a layer's weight and bias, in float64 on the CPU


class Affine(NamedTuple):
    """A per-channel scale and shift, stored as BatchNorm statistics, gamma and beta.

    The native kernel that folds a BatchNorm into a layer takes this form.
    """

    mean: Tensor
    var: Tensor
    gamma: Tensor | None
    beta: Tensor | None
    eps: float

    @classmethod
    def of_norm(cls, module: nn.Module, eps: float) -> "Affine":
        mean, var, gamma, beta = stored(
            plain(module), "running_mean", "running_var", "weight", "bias"
        )
        return cls(mean, var, gamma, beta, eps)

    @classmethod
    def of(cls, scale: Tensor, shift: Tensor) -> "Affine":
        return cls(torch.zeros_like(scale), torch.ones_like(scale), scale, shift, 0.0)

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        scale = (1 if self.gamma is None else to_float64(self.gamma)) / (
            to_float64(self.var) + self.eps
        ).sqrt()
        return scale, (0 if self.beta is None else to_float64(self.beta)) - scale * to_float64(
            self.mean
        )

    def pick(self, channels: Tensor | None) -> "Affine":
        """Reindexes the channels: channel i gets the scale and shift of `channels[i]`.

        An index of -1 gives the identity.
        """
        if channels is None:
            return self
        scale, shift = self.scale_and_shift()
        chosen = channels >= 0
        return Affine.of(scale[channels].where(chosen, 1), shift[channels].where(chosen, 0))

    def shifting(self, channels: Tensor) -> "Affine":
        """Returns a copy whose shift is zero wherever the boolean mask `channels` is false.

        When a BatchNorm is folded into the terms of a sum, only one term may get the shift.
        """
        scale, shift = self.scale_and_shift()
        return Affine.of(scale, shift.where(channels, 0))

    def then(self, other: "Affine | None") -> "Affine":
        """The composition that applies this map first and `other` second."""
        if other is None:
            return self
        (scale, shift), (next_scale, next_shift) = self.scale_and_shift(), other.scale_and_shift()
        return Affine.of(scale * next_scale, shift * next_scale + next_shift)

    def to(self, device: torch.device) -> "Affine":
        if self.mean.device == device or device.type == "mps":  # MPS has no float64
            return self
        moved: list[Any] = [x.to(device) if isinstance(x, Tensor) else x for x in self]
        return Affine(*moved)


def to_float64(tensor: Tensor) -> Tensor:
    """A detached tensor in float64 on the CPU."""
    return tensor.detach().cpu().double()


def exact_weights(layer: nn.Module, exact: Mapping[nn.Module, Weights]) -> Weights:
    """Returns a layer's weight and bias in float64 on the CPU. A missing bias becomes zeros.

    `exact` maps each layer that was made by merging others to its unrounded weights. These are
    returned if present, so that folding a BatchNorm into such a layer rounds only once.
    """
    if layer in exact:
        return exact[layer]
    weight, bias = stored(plain(layer), "weight", "bias")
    return to_float64(weight), to_float64(weight.new_zeros(len(weight)) if bias is None else bias)


def absorb(layer: Any, weights: Weights, before: Affine | None, after: Affine | None) -> Weights:
    """Returns the weight and bias with which a Linear or conv computes `after(layer(before(x)))`.

    `weights` is the layer's current weight and bias. `before` and `after` are each a per-channel
    scale and shift, or None. The conv must not be transposed.
    """
    assert not transposed_groups(layer)
    weight, bias = weights
    rows = weight.reshape(len(weight), -1)
    if before is not None:
        groups = getattr(layer, "groups", 1)
        grouped = rows.view(groups, len(weight) // groups, weight.size(1), -1)
        scale, shift = (x.view(groups, 1, -1, 1) for x in before.scale_and_shift())
        rows = (grouped * scale).view(rows.shape)
        bias = (grouped * shift).sum((2, 3)).flatten() + bias
    if after is not None:
        scale, shift = after.scale_and_shift()
        rows, bias = rows * scale[:, None], bias * scale + shift
    return rows.view(weight.shape), bias
