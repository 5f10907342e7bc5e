"""Recognises activations, both as torch functions and as aten operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchfast.ops.batch_norm import GELU, HARDSWISH, RELU, RELU6, SILU, TANH_GELU, Activation

NAMES = {RELU: "ReLU", RELU6: "ReLU6", SILU: "SiLU", HARDSWISH: "Hardswish"}
NAMES |= {GELU: "GELU", TANH_GELU: "GELU"}

# For each name, a function that builds the Activation from the arguments after the input.
_BY_NAME: dict[str, Callable[..., Activation | None]] = {
    "relu": lambda: RELU,
    "relu6": lambda: RELU6,
    "hardtanh": lambda min_val=-1, max_val=1: RELU6 if (min_val, max_val) == (0, 6) else None,
    "leaky_relu": lambda negative_slope=0.01: RELU._replace(negative_slope=float(negative_slope)),
    "silu": lambda: SILU,
    "hardswish": lambda: HARDSWISH,
    "gelu": lambda approximate="none": {"none": GELU, "tanh": TANH_GELU}.get(approximate),
}
_FUNCTIONS = {
    getattr(home, name + suffix): name + suffix
    for home in (functional, torch, Tensor)
    for name in _BY_NAME
    for suffix in ("", "_")
    if hasattr(home, name + suffix)
}


def of_operator(name: str, args: Any, kwargs: Any) -> Activation | None:
    make = _BY_NAME.get(name.removesuffix("_"))
    return make(*args, **kwargs) if make else None


def of_function(function: Any, args: Any, kwargs: Any) -> tuple[Activation | None, bool]:
    """Returns the activation that a torch function applies, or None, and whether it is in place."""
    if (name := _FUNCTIONS.get(function)) is None or "out" in kwargs:
        return None, False
    options = dict(kwargs)
    is_in_place = options.pop("inplace", name.endswith("_"))
    return of_operator(name, args, options), is_in_place
