"""Tests numerically whether a module is a BatchNorm, or a layer that is linear in its weight.

torch's own classes need no test. Any other module is copied to float64 and run on a tiny input.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfast.fold.plain import copy_with_tensors, drop_forward_hooks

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


_USUAL_EPS = (1e-5, 1e-3, 1e-4, 1e-6, 0.0)  # tried if a module has no attribute `eps`


class Norm(NamedTuple):
    """Describes a BatchNorm in eval mode: its eps, its channel axis, and any later operations."""

    eps: float
    axis: int = 1
    # For a module that does more than normalise, `rest(module)` builds the remaining operations.
    rest: Callable[[Any], nn.Module] | None = None


def _float64_copy(module: nn.Module) -> Any:
    copied = copy_with_tensors(module, _to_float64)
    copied.training = False
    drop_forward_hooks(copied)
    copied._modules = {
        name: child and _float64_copy(child) for name, child in module._modules.items()
    }
    return copied


def _to_float64(tensor: Tensor) -> Tensor:
    copy = tensor.to("cpu", copy=True)
    return copy.double() if copy.is_floating_point() else copy


def _agree(a: Tensor, b: Tensor) -> bool:
    # Loose enough for a module that computes in float32 inside.
    return a.shape == b.shape and bool((a - b).abs().max() <= 1e-5 * b.abs().max())


def _noise(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def as_norm(module: Any, rank: int) -> Norm | None:
    """Tests whether `module` computes an eval-mode BatchNorm, perhaps followed by other operations.

    Returns its eps, its channel axis and those operations, or None if it does not. `rank` is the
    number of dimensions of the input.
    """
    if is_exactly(module, NORMS):
        return Norm(module.eps)
    if "forward" in vars(module):  # a copy would still call the original's bound method
        return None
    with torch.no_grad(), suppress(Exception):  # the module cannot be called like a BatchNorm
        return next(_matching_norms(module, rank), None)
    return None


def _matching_norms(module: Any, rank: int) -> Iterator[Norm]:
    generator, channels = torch.Generator().manual_seed(0), len(module.running_mean)
    copied = _float64_copy(module)
    mean = copied.running_mean.copy_(_noise(generator, channels))
    var = copied.running_var.copy_(_noise(generator, channels).square() * 1e-4 + 1e-6)
    gamma, beta = (getattr(copied, name, None) for name in ("weight", "bias"))
    for tensor in (gamma, beta):
        if tensor is not None:
            tensor.copy_(_noise(generator, channels))

    # The inputs range from tiny to huge, so that no activation looks like the identity.
    spread = torch.logspace(-4, 2, 8, dtype=torch.float64, device="cpu")
    x = _noise(generator, 8, channels, *[2] * (rank - 2)) * spread.view(-1, *[1] * (rank - 1))
    x += mean.view(-1, *[1] * (rank - 2))
    for axis in dict.fromkeys([1, rank - 1]):
        for rest in (None, _children, _traced_remainder):
            with suppress(Exception):  # this guess does not fit the module
                found = copied.forward(x.movedim(1, axis).clone())
                finish = rest(copied) if rest else nn.Identity()
                for eps in [module.eps] if hasattr(module, "eps") else _USUAL_EPS:
                    normalised = nn.functional.batch_norm(x, mean, var, gamma, beta, eps=eps)
                    if all(map(_agree, found, finish(normalised.movedim(1, axis)))):
                        yield Norm(eps, axis, rest)


def _children(module: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(module.named_children()))


def _traced_remainder(module: nn.Module) -> nn.Module:
    """The module's traced forward without its call of `batch_norm`."""
    copied = copy_with_tensors(module, Tensor.detach)
    copied._check_input_dim = lambda input: None
    traced = torch.fx.symbolic_trace(copied)
    [node] = traced.graph.find_nodes(op="call_function", target=nn.functional.batch_norm)
    node.replace_all_uses_with(node.args[0])
    traced.graph.erase_node(node)
    traced.graph.eliminate_dead_code()
    return torch.fx.GraphModule(traced, traced.graph)


def is_exactly(module: nn.Module, classes: tuple[type, ...]) -> bool:
    return type(module) in classes and "forward" not in vars(module)


def has_torchs_forward(layer: nn.Module) -> bool:
    if is_exactly(layer, LAYERS):
        return True
    base = next(base for base in LAYERS if isinstance(layer, base))
    return "forward" not in vars(layer) and all(
        getattr(type(layer), name, None) is getattr(base, name, None)
        for name in ("forward", "_conv_forward")
    )


def is_deformable(module: nn.Module) -> bool:
    """True for torchvision's DeformConv2d, which is linear in its weight for any offsets."""
    kind = getattr(sys.modules.get("torchvision.ops"), "DeformConv2d", None)
    return kind is not None and is_exactly(module, (kind,))


def is_linear(layer: Any) -> bool:
    """True if scaling a channel's weights scales that output channel, and the bias is additive."""
    return is_exactly(layer, LAYERS) or is_deformable(layer) or _probe_layer(layer)


@torch.no_grad()
def _probe_layer(layer: Any) -> bool:
    if "forward" in vars(layer) or not {"weight", "bias"} <= {*layer._parameters, *layer._buffers}:
        return False  # a copy would still use the original's weights
    generator, copied = torch.Generator().manual_seed(0), _float64_copy(layer)
    if isinstance(layer, CONVS):
        reach = zip(layer.kernel_size, layer.dilation, strict=True)
        x = _noise(generator, 4, layer.in_channels, *(2 * k * d + 1 for k, d in reach))
        scale = _noise(generator, layer.out_channels)
    else:
        x, scale = _noise(generator, 4, layer.in_features), _noise(generator, layer.out_features)
    x *= torch.logspace(-3, 9, 4, dtype=x.dtype, device="cpu").view(-1, *[1] * (x.ndim - 1))
    shift = _noise(generator, len(scale))
    weight = copied.weight.copy_(_noise(generator, *copied.weight.shape))
    spread = [1] * (weight.ndim - 2)
    try:
        copied.bias = None
        expected = copied.forward(x) * scale.view(-1, *spread) + shift.view(-1, *spread)
        if getattr(layer, "transposed", False):
            weight.unflatten(0, (layer.groups, -1)).mul_(scale.view(layer.groups, 1, -1, *spread))
        else:
            weight.mul_(scale.view(-1, 1, *spread))
        copied.bias = nn.Parameter(shift)
        return all(map(_agree, copied.forward(x), expected))
    except Exception:  # the layer cannot be called like its base class
        return False
