"""How a rule's moments are stored between steps. The twin of csrc/math/moments.h.

Each is a tensor with its parameter's layout, in the dtype of the arithmetic. While a parameter's
gradients are sparse, its moments are too, and hold the rows that have ever had a gradient.
"""

import torch
from torch import Tensor

from torchfast.ops import memory


def wide_dtype(parameter: Tensor) -> torch.dtype:
    """At least float32, because 16 bits would round small updates away."""
    return torch.promote_types(parameter.dtype, torch.float32)


def new_moment(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, dtype=wide_dtype(parameter))


def new_sparse_moment(parameter: Tensor, gradient: Tensor) -> Tensor:
    return torch.zeros_like(gradient, dtype=wide_dtype(parameter))


def is_stored_for(moment: Tensor, weights: Tensor) -> bool:
    """Whether a moment has the dtype, the device and the layout that these weights call for."""
    if moment.dtype != wide_dtype(weights) or moment.device != weights.device:
        return False
    if not (memory.is_plain(moment) and memory.is_plain(weights)):
        return True
    return moment.stride() == memory.dense_strides(weights) and not moment.is_conj()
