"""Makes an independent copy of an average, in dtypes in which its forward pass runs."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from torchfast.common import _sharding
from torchfast.common._copying import copy_model, flatten_rnn_weights, has_own_class, of_same_class
from torchfast.common._wrappers import named_modules
from torchfast.ema.rules import TensorRules
from torchfast.ops.rounding import round_to_nearest

DTypeChoice = torch.dtype | Literal["model"] | None


def _float_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the floating-point parameters and buffers by name, including non-persistent ones."""
    return {
        f"{name}.{key}" if name else key: tensor
        for module, names in named_modules(model).items()
        for key, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and tensor.is_floating_point()
        for name in names
    }


def dtypes_of(model: nn.Module) -> dict[str, torch.dtype]:
    _sharding.reshard(model)
    return {name: tensor.dtype for name, tensor in _float_tensors(model).items()}


def independent_copy(
    average: nn.Module,
    rules: TensorRules,
    dtype: DTypeChoice,
    model_dtypes: Mapping[str, torch.dtype],
) -> nn.Module:
    is_float = isinstance(dtype, torch.dtype) and dtype.is_floating_point
    if not (is_float or dtype is None or dtype == "model"):
        raise ValueError(f'dtype must be a floating-point dtype, "model" or None, not {dtype!r}')
    if dtype == "model" and not model_dtypes:
        raise ValueError("this EMA was pickled without its model's dtypes; call update(model)")
    tensors = _float_tensors(average)
    if dtype is None and _mixes_dtypes(tensors, rules, model_dtypes):
        dtype = "model"
    wanted = {
        id(tensor): model_dtypes.get(name) if dtype == "model" else dtype
        for name, tensor in tensors.items()
        if rules.is_saved(name) or not has_own_class(tensor)  # else maybe packed integers
    }

    def copy_tensor(tensor: Tensor) -> Tensor:
        values = _sharding.whole(tensor.detach())
        converted = round_to_nearest(values, wanted.get(id(tensor)) or values.dtype)
        return of_same_class(tensor, values.clone() if converted is values else converted)

    copy = copy_model(average, copy_tensor)
    flatten_rnn_weights(copy)
    return copy


def _mixes_dtypes(
    tensors: Mapping[str, Tensor], rules: TensorRules, model_dtypes: Mapping[str, torch.dtype]
) -> bool:
    """Whether a parameter has the dtype of the frozen weights in the model, but not in the EMA.

    Such a mix can make the EMA's forward pass fail. `tensors` are the EMA's by name, `rules` tells
    which of them are frozen, and `model_dtypes` has each one's dtype in the model.
    """
    frozen = {tensor.dtype for name, tensor in tensors.items() if not rules.is_saved(name)}
    return any(
        model_dtypes.get(name) in frozen - {tensor.dtype}
        for name, tensor in tensors.items()
        if isinstance(tensor, nn.Parameter)
    )
