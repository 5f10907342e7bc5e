"""Tells from what a module computes whether it is a plain BatchNorm, or linear in its weight.

torch's own classes are known. Any other is run on a tiny problem, on a float64 stand-in.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.fold.plain import stand_in

CONVS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
LAYERS = (*CONVS, nn.Linear)
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def _specimen(module: nn.Module) -> Any:
    twin = stand_in(module, _to_float64)
    twin.training = False
    twin._modules = {name: child and _specimen(child) for name, child in module._modules.items()}
    return twin


def _to_float64(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float64 if tensor.is_floating_point() else None, copy=True)


def _agree(a: Tensor, b: Tensor) -> bool:
    # Loose enough for a module that computes in float32 inside.
    return a.shape == b.shape and bool((a - b).abs().max() <= 1e-5 * b.abs().max())


def _noise(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def batch_norm_eps(module: Any) -> float | None:
    """The eps with which `module` normalises by its running statistics, if that is all it does."""
    return module.eps if type(module) in NORMS else _probe_norm(module)


@torch.no_grad()
def _probe_norm(module: Any) -> float | None:
    generator, channels = torch.Generator().manual_seed(0), len(module.running_mean)
    twin = _specimen(module)
    mean = twin.running_mean.copy_(_noise(generator, channels))
    var = twin.running_var.copy_(_noise(generator, channels).square() * 1e-4)
    gamma, beta = (getattr(twin, name, None) for name in ("weight", "bias"))
    for tensor in (gamma, beta):
        if tensor is not None:
            tensor.copy_(_noise(generator, channels))
    eps = getattr(module, "eps", 1e-5)
    for spatial in ((2, 2), (2,), (), (2, 2, 2)):
        x = _noise(generator, 8, channels, *spatial)
        expected = nn.functional.batch_norm(x, mean, var, gamma, beta, eps=eps)
        with suppress(Exception):  # it takes inputs of another rank
            if _agree(twin.forward(x), expected):
                return eps
    return None


def is_linear(layer: Any) -> bool:
    """Whether scaling a channel's weights scales its output, and the bias adds to it."""
    return type(layer) in LAYERS or _probe_layer(layer)


@torch.no_grad()
def _probe_layer(layer: Any) -> bool:
    generator, twin = torch.Generator().manual_seed(0), _specimen(layer)
    if isinstance(layer, CONVS):
        reach = zip(layer.kernel_size, layer.dilation, strict=True)
        x = _noise(generator, 1, layer.in_channels, *(2 * k * d + 1 for k, d in reach))
        scale = _noise(generator, layer.out_channels)
    else:
        x, scale = _noise(generator, 2, layer.in_features), _noise(generator, layer.out_features)
    shift = _noise(generator, len(scale))
    weight = twin.weight.copy_(_noise(generator, *twin.weight.shape))
    spread = [1] * (weight.ndim - 2)
    try:
        twin.bias = None
        expected = twin.forward(x) * scale.view(-1, *spread) + shift.view(-1, *spread)
        if getattr(layer, "transposed", False):
            weight.unflatten(0, (layer.groups, -1)).mul_(scale.view(layer.groups, 1, -1, *spread))
        else:
            weight.mul_(scale.view(-1, 1, *spread))
        twin.bias = nn.Parameter(shift)
        return _agree(twin.forward(x), expected)
    except Exception:  # it is not called as its base class is
        return False
