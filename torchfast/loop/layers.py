"""Prunes convolutions, measures sparsity, and replaces a model's classifier."""

import re
from itertools import product
from typing import Any

import torch
from torch import nn

from torchfast.common import _checks
from torchfast.common._contents import require_initialised
from torchfast.common._copying import copy_model
from torchfast.common._wrappers import named_modules, unwrap
from torchfast.fold.plain import plain

_CONVS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_HEAD = re.compile(r"aux|(heads?(_dist)?|fc|classifier|classif|last_linear|score)(\.|$)", re.I)
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


def sparsity(model: nn.Module) -> float:
    """Measures how much of a model is zero.

        print(f"{sparsity(model):.1%}")

    Args:
        model: The model, with or without wrappers.

    Returns:
        The fraction of all parameter elements that are exactly zero, from 0 to 1.
    """
    parameters = list(unwrap(model).parameters())
    total = sum(parameter.numel() for parameter in parameters)
    return (total - sum(int(p.count_nonzero()) for p in parameters)) / max(total, 1)


@torch.no_grad()
def prune_(model: nn.Module, amount: float = 0.3) -> None:
    """Zeroes the weights of smallest magnitude in each convolution, in place.

    No mask is kept, so further training can make them nonzero again.

        prune_(model, 0.5)

    Args:
        model: The model whose convolutions and transposed convolutions are pruned.
        amount: The fraction of each convolution's weight to zero, from 0 to 1.
    """
    amount = _checks.real("amount", amount, 0, 1)
    require_initialised(unwrap(model))
    weights = set()
    for module, (name, *_) in named_modules(model).items():
        if isinstance(module, _CONVS + _TRANSPOSED):
            if "weight" not in module._parameters:
                raise ValueError(
                    f"the weight of {name or 'the model'} is computed; remove its "
                    "parametrization, weight norm or pruning mask first"
                )
            weights.add(module.weight)
    for weight in weights:
        smallest = weight.abs().flatten().topk(round(amount * weight.numel()), largest=False)
        weight[torch.unravel_index(smallest.indices, weight.shape)] = 0


def replace_classifier_(model: nn.Module, classes: int) -> None:
    """Replaces the last Linear or convolution by a newly initialised one with `classes` outputs.

    If children have names such as `head`, `fc` or `classifier`, the last layer among them is taken.
    Parallel, auxiliary and distillation heads of the same width are replaced too. Create the
    optimizer afterwards, since the parameters are new.

        replace_classifier_(model, 5)

    Args:
        model: The model, which is changed in place.
        classes: The new number of outputs. If the layer already has that many, nothing changes.
    """
    classes, model = _checks.integer("classes", classes, 1), unwrap(model)
    require_initialised(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {
        path: m for path, m in modules.items() if path and isinstance(m, (nn.Linear, *_CONVS))
    }
    heads = {path: m for path, m in layers.items() if _HEAD.match(path)}
    main = [p for group in (layers, heads) for p in group if not p.lower().startswith("aux")]
    if not main:
        raise ValueError(f"the {type(model).__name__} contains no Linear or convolution")
    if (old := len(layers[main[-1]].weight)) == classes:
        return
    _require_last(model, main[-1], old)
    chosen = [layers[main[-1]]]
    if all(layer.weight.shape[1] != old for layer in heads.values()):  # no head layer feeds another
        chosen += [layer for layer in heads.values() if len(layer.weight) == old]
    new = {layer: _resized(layer, classes) for layer in dict.fromkeys(chosen)}
    for path, layer in layers.items():
        if layer in new:
            model.set_submodule(path, new[layer])
    for holder, name in product(
        (model, getattr(model, "config", None)), ("num_classes", "num_labels")
    ):
        if getattr(holder, name, None) == old:
            setattr(holder, name, classes)


def _require_last(model: nn.Module, path: str, width: int) -> None:
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for name in names[names.index(path) + 1 :]:
        is_near = name.rpartition(".")[0] == path.rpartition(".")[0]
        if is_near and any(
            p.shape == (width,) for p in model.get_submodule(name).parameters(False)
        ):
            raise ValueError(
                f"the last layer, {path}, is followed by {name}, so it is not a classifier"
            )


def _resized(old: Any, width: int) -> nn.Module:
    if width % getattr(old, "groups", 1):
        raise ValueError(
            f"{width} classes do not divide between the last layer's {old.groups} groups"
        )
    layer = copy_model(plain(old))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", width)
    for name, tensor in list(layer.named_parameters(recurse=False)):
        if name in ("weight", "bias"):
            setattr(layer, name, nn.Parameter(tensor.new_empty(width, *tensor.shape[1:])))
    layer.reset_parameters()
    return layer
