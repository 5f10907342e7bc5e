"""The private parts of torch that averaging needs."""

from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm


def is_persistent(module: nn.Module, key: str) -> bool:
    """The public way to learn it, `state_dict()`, runs hooks and costs more than an update."""
    return key not in module._non_persistent_buffers_set


def is_spectral_vector(module: nn.Module, key: str) -> bool:
    """Of either form of spectral norm, for which torch has no test."""
    is_hooked = key[-2:] in ("_u", "_v") and f"{key[:-2]}_orig" in module._parameters
    return is_hooked or isinstance(module, _SpectralNorm)
