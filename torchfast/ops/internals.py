"""Wraps the private torch APIs that the ops need."""

import ctypes
import functools
import os
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import increment_version

# torch documents its multi-tensor operators, although their names are private.
copy_all_, add_to_all_, norm_all = torch._foreach_copy_, torch._foreach_add_, torch._foreach_norm
multiply_all_ = torch._foreach_mul_

# torch's optimizers call these with `fused=True`. Their public wrappers would regroup all tensors
# in every step.
fused_adam_: Any = torch._fused_adam_
fused_adamw_: Any = torch._fused_adamw_
fused_sgd_: Any = torch._fused_sgd_

# The version counter is the only way to tell whether a tensor was written to.
version_of = attrgetter("_version")

# The functions of csrc/bindings/shortcuts.h, in its order. The getters belong to torch's stable C
# interface, and the other three are mangled C++ names. For ResNet-50, those three cut the CPU
# overhead by 17% for an optimizer step, 16% for an EMA update, and 34% for `ema_update_`.
_GETTERS = "data_ptr", "dim", "storage_size", "storage_offset", "sizes", "strides", "dtype"
_MANGLED_BY_GCC = (
    "_ZN2at6native6is_negERKNS_6TensorE",
    "_ZN2at6native12is_inferenceERKNS_6TensorE",
    "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
)
_MANGLED_BY_MSVC = (
    "?is_neg@native@at@@YA_NAEBVTensor@2@@Z",
    "?is_inference@native@at@@YA_NAEBVTensor@2@@Z",
    "?bump_version@impl@autograd@torch@@YAXAEBVTensor@at@@@Z",
)
SHORTCUTS = (
    *(f"aoti_torch_get_{name}" for name in _GETTERS),
    *(_MANGLED_BY_MSVC if os.name == "nt" else _MANGLED_BY_GCC),
)


class TorchInterface(NamedTuple):
    """The types and functions of torch that the native modules need, since they do not link it."""

    shortcuts: list[int]
    tensor_type: type = torch.Tensor
    parameter_type: type = torch.nn.Parameter
    increment_version: Callable[[Any], None] = increment_version


def torch_interface() -> TorchInterface:
    """Returns the torch types and C function addresses that the native modules need.

    The addresses, which speed up reading tensor metadata, are all left out if this torch lacks one
    of the functions, or lays out its Python tensor objects differently.
    """
    addresses = [address_of(name) for name in SHORTCUTS]
    probe = torch.Tensor()
    first_field = ctypes.c_void_p.from_address(id(probe) + object.__basicsize__).value
    return TorchInterface(addresses if all(addresses) and first_field == probe._cdata else [])


@functools.cache
def address_of(function: str) -> int:
    """Returns the address of the C symbol `function` in torch's libraries, or 0 if absent."""
    try:
        # A lookup in torch's extension module also searches the libraries that it links, except
        # on Windows.
        found = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__)[function]
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(found, ctypes.c_void_p).value or 0
