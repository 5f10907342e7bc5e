"""Optimizers that decay weights, but neither biases nor the scales of norms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchfast import optim
from torchfast.common import _checks
from torchfast.common._wrappers import named_modules

# For each name: the class, and the arguments that the momentum stands for.
_OPTIMIZERS: dict[str, tuple[str, Callable[[float], dict[str, Any]]]] = {
    "adam": ("Adam", lambda momentum: {"betas": (momentum, 0.999)}),
    "adamw": ("AdamW", lambda momentum: {"betas": (momentum, 0.999), "weight_decay": 0}),
    "rmsprop": ("RMSprop", lambda momentum: {"momentum": momentum}),
    "sgd": ("SGD", lambda momentum: {"momentum": momentum, "nesterov": momentum > 0}),
}


def parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Splits a model's parameters so that weight decay skips biases and normalisation weights.

    A bias has `bias` in its name, as those of RNNs and attention do. A normalisation layer has
    `Norm` in the name of its class.

        optimizer = torch.optim.AdamW(parameter_groups(model, 0.05), lr=1e-3)

    Args:
        model: The model, with or without wrappers.
        weight_decay: The weight decay of the second group. The other two get 0.

    Returns:
        Three parameter groups for any optimizer: the biases, the decayed weights, and the weights
        of normalisation layers.
    """
    decays = 0.0, _checks.real("the weight decay", weight_decay), 0.0
    group_of: dict[nn.Parameter, int] = {}
    for module, (path, *_) in named_modules(model).items():
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, nn.utils.parametrize.ParametrizationList):
                name = path.rpartition(".")[2]
            is_bias = not {"bias", "biases"}.isdisjoint(name.split("_"))
            group_of.setdefault(parameter, 0 if is_bias else 1 + _is_norm(module, parameter))
    if not group_of:
        raise ValueError("the model has no parameters")
    return [
        {"params": [p for p, group in group_of.items() if group == index], "weight_decay": decay}
        for index, decay in enumerate(decays)
    ]


def _is_norm(module: nn.Module, parameter: nn.Parameter) -> bool:
    """Whether the parameter belongs to a normalisation layer.

    Libraries define their own norms, so the class name decides. The parameter must also be a
    vector, which rules out the matrix of a class such as NormedLinear.
    """
    named = any("Norm" in kind.__name__ for kind in type(module).__mro__)
    is_vector = sum(size > 1 for size in parameter.shape) <= 1
    return isinstance(module, nn.LayerNorm | nn.RMSNorm) or (named and is_vector)


def make_optimizer(
    model: nn.Module,
    name: str = "Adam",
    lr: float = 0.001,
    momentum: float = 0.9,
    weight_decay: float = 1e-5,
    *,
    max_grad_norm: float | None = None,
    fused: bool = False,
) -> torch.optim.Optimizer:
    """Builds an optimizer on the three groups of `parameter_groups`.

        optimizer = make_optimizer(model, "AdamW", lr=1e-3, weight_decay=0.05)

    Args:
        model: The model to train.
        name: "Adam", "AdamW", "RMSProp" or "SGD", in upper or lower case.
        lr: The learning rate.
        momentum: Adam's and AdamW's beta1, RMSProp's momentum, or SGD's Nesterov momentum.
        weight_decay: The decay of all parameters except biases and normalisation weights.
        max_grad_norm: Clip the global gradient norm to this in each step. It implies `fused`.
        fused: Use the class from `torchfast.optim`, which has no RMSProp, instead of torch's.

    Returns:
        The optimizer.
    """
    if str(name).lower() not in _OPTIMIZERS:
        raise ValueError(f"the optimizer {name!r} is none of Adam, AdamW, RMSProp and SGD")
    class_name, options_for = _OPTIMIZERS[name.lower()]
    groups, options = parameter_groups(model, weight_decay), options_for(momentum)
    if not fused and max_grad_norm is None:
        return getattr(torch.optim, class_name)(groups, lr, **options)
    if class_name not in optim.__all__:
        raise ValueError(f"fused=True and max_grad_norm need Adam, AdamW or SGD, not {name!r}")
    return getattr(optim, class_name)(groups, lr, max_grad_norm=max_grad_norm, **options)
