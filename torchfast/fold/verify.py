"""Compares a folded model with the original."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchfast._modules import named_modules
from torchfast._running import Example, borrowed, tensors_in

_TF32_EPS = 2.0**-10


def run(model: nn.Module, example: Example) -> Any:
    with borrowed(model), torch.no_grad():
        return example.map(Tensor.clone).run(model.eval())


def tolerance_for(model: nn.Module) -> float:
    """Half of the digits of the coarsest arithmetic in the model, relative to an output's size."""
    eps = [torch.finfo(torch.float64).eps]
    for device, dtype in {(p.device.type, p.dtype) for p in model.parameters()}:
        if dtype.is_floating_point:
            eps.append(torch.finfo(dtype).eps)
        if dtype == torch.float32 and torch.is_autocast_enabled(device):
            eps.append(torch.finfo(torch.get_autocast_dtype(device)).eps)
        elif dtype == torch.float32 and device == "cuda":  # cuDNN's default for convolutions
            eps.append(_TF32_EPS)
    return math.sqrt(max(eps))


def compare(expected: Any, found: Any, tolerance: float) -> tuple[float, bool]:
    """The largest absolute difference of two results, and whether each tensor is in tolerance."""
    left, right = list(tensors_in(expected)), list(tensors_in(found))
    if [a.shape for a in left] != [b.shape for b in right]:
        return math.inf, False
    largest, fits = 0.0, True
    for a, b in zip(left, right, strict=True):
        if a.numel() == 0:
            continue
        inexact = a.is_floating_point() or a.is_complex()
        allowed = max(tolerance, math.sqrt(torch.finfo(a.dtype).eps)) if inexact else 0
        a, b = (x.cpu().to_dense().to(torch.promote_types(x.dtype, torch.float64)) for x in (a, b))
        same = (a == b) | (a.isnan() & b.isnan())
        error = float((a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0).max())
        largest = max(largest, error)
        fits &= error <= allowed * float(a.abs().nan_to_num(0, 0).max())
    return largest, fits


def first_difference(
    original: nn.Module, folded: nn.Module, example: Example, names: Collection[str], limit: float
) -> str:
    """The first of the named layers whose outputs differ, as the subject of a sentence."""
    before, after = (_outputs(model, example, names) for model in (original, folded))
    for (name, expected), (other, found) in zip(before, after, strict=False):
        if name != other or not compare(expected, found, limit)[1]:
            return f"the first layer that differs is {name}"
    return "every layer agrees, so the difference arises in code after or between them"


def _outputs(model: nn.Module, example: Example, names: Collection[str]) -> Iterable[Any]:
    outputs = []
    with borrowed(model):  # which also removes the hooks
        for module, (name, *_) in named_modules(model).items():
            if name in names:
                module.register_forward_hook(
                    lambda module, args, output, name=name: outputs.append(
                        (name, [tensor.clone() for tensor in tensors_in(output)])
                    )
                )
        run(model, example)
    return outputs
