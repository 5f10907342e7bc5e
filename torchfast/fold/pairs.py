"""Folding of (layer, BatchNorm) pairs that the caller names."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn import UninitializedBuffer, UninitializedParameter

from torchfast.common._copying import copy_model
from torchfast.common._wrappers import require_module
from torchfast.fold import probe
from torchfast.fold.plain import (
    commit,
    has_global_hooks,
    has_user_hooks,
    is_unmodified,
    make_zero_parameters_,
    plain,
    stored_by_layer,
    stored_by_norm,
    transposed_groups,
)
from torchfast.ops.fold import Fold, FoldError, fold_

Layer = TypeVar("Layer", bound=nn.Module)
_PAIRS = (tuple, list, nn.Sequential)


def fuse_conv_and_bn(conv: Layer, bn: nn.Module) -> Layer:
    """Makes one layer that computes `bn(conv(x))` as in eval mode. Neither argument changes.

        fused = fuse_conv_and_bn(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))

    Args:
        conv: A convolution, a transposed convolution or a Linear.
        bn: The BatchNorm that follows it. It must have running statistics.

    Returns:
        A copy of `conv` with the folded weight and bias, which do not require gradients.
    """
    require_module(conv, "conv")
    fused = copy_model(plain(conv))
    _fuse([(fused, bn)], numbered=False)
    return fused.requires_grad_(False)


def fuse_pairs_(pairs: Iterable[tuple[nn.Module, nn.Module]]) -> None:
    """Folds each BatchNorm into its layer, in place, in one native call.

    The caller must then take the BatchNorms out of the model. After an error no layer has changed.

        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
        fuse_pairs_([(model[0], model[1])])
        model[1] = nn.Identity()

    Args:
        pairs: The `(layer, bn)` pairs, each as `fuse_conv_and_bn` takes them.
    """
    _fuse(list(pairs), numbered=True)


def _fuse(pairs: list[Any], numbered: bool) -> None:
    def located(index: int, reason: object) -> str:
        return f"cannot fold{f' pair {index}' if numbered else ''}: {reason}"

    bn: Any
    copies: dict[nn.Module, nn.Module] = {}
    folds: list[Fold] = []
    new_biases: list[Tensor] = []
    may_be_ordinary = not has_global_hooks()
    for index, pair in enumerate(pairs):
        try:
            if not isinstance(pair, _PAIRS) or len(pair) != 2:
                raise TypeError(f"it must be (layer, bn), not a {type(pair).__name__}")
            layer, bn = pair
            if not isinstance(layer, probe.LAYERS):
                raise TypeError(f"the layer is a {type(layer).__name__}, not a conv or a Linear")
            if layer in copies:
                raise ValueError("the layer is given twice; list each layer in one pair only")
            if (
                may_be_ordinary
                and is_unmodified(layer, probe.LAYERS)
                and is_unmodified(bn, probe.NORMS)
            ):
                copies[layer] = layer
                folds.append(_fold_of(layer, bn, bn.eps, new_biases))
            else:
                copies[layer] = copied = plain(layer)
                folds.append(_fold_of_customised(copied, bn, new_biases))
        except (TypeError, ValueError) as error:
            raise type(error)(located(index, error)) from None
    make_zero_parameters_(new_biases)
    try:
        fold_(folds)
    except FoldError as error:
        raise ValueError(located(error.index, error.reason)) from None

    for (layer, copied), fold in zip(copies.items(), folds, strict=True):
        commit(layer, copied, fold)


def _fold_of(layer: Any, bn: Any, eps: float, new_biases: list[Tensor]) -> Fold:
    """Checks that `bn` can be folded into `layer`, and returns the fold kernel's arguments.

    A missing bias is allocated uninitialised and appended to `new_biases`, for the caller to zero.
    """
    weight, bias = stored_by_layer(layer)
    mean, var, gamma, beta = stored_by_norm(bn)
    if mean is None or var is None:
        raise ValueError(f"the {type(bn).__name__} has no running statistics")
    if type(weight) is UninitializedParameter or type(mean) is UninitializedBuffer:
        raise ValueError("a lazy module has no weights yet; run the model once first")
    if not weight.is_floating_point():
        raise TypeError(f"the layer's weight is {weight.dtype}, not floating point")
    groups = transposed_groups(layer)
    channels = weight.shape[1] * groups if groups else weight.shape[0]
    if mean.shape != (channels,):
        raise ValueError(
            f"the layer has {channels} output channels, but the BatchNorm has {mean.numel()}"
        )
    if bias is None:
        bias = weight.new_empty(channels)
        new_biases.append(bias)
    return Fold(weight, bias, mean, var, gamma, beta, eps, groups)


def _fold_of_customised(layer: Any, bn: Any, new_biases: list[Tensor]) -> Fold:
    """Returns the fold kernel's arguments for a layer and BatchNorm with a subclass or hooks.

    Raises unless both behave like torch's own, and no hook would see changed values. A missing bias
    is allocated uninitialised and appended to `new_biases`, for the caller to zero.
    """
    require_module(bn, "the BatchNorm")
    bn = plain(bn)
    if "weight" in vars(layer):
        raise ValueError(
            "the layer's weight is not a parameter; remove the hook that seems to compute it"
        )
    if has_user_hooks(layer, on_input=False) or has_user_hooks(bn):
        raise ValueError(
            "a hook on the layer or the BatchNorm would see changed values; remove the hook"
        )
    fold = _fold_of(layer, bn, math.nan, new_biases)
    norm = probe.as_norm(bn, fold.weight.ndim)
    if norm is None or norm.axis != 1 or norm.rest is not None:
        raise TypeError(
            f"{type(bn).__name__} does more than normalise; use fuse_model, which keeps its "
            "other operations"
        )
    if not probe.is_linear(layer):
        raise TypeError(f"the output of {type(layer).__name__} is not linear in its weight")
    return fold._replace(eps=norm.eps)
