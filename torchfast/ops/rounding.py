"""The twin of csrc/core/dtype.h: roundings that torch does not offer."""

import torch
from torch import Tensor

_MASK = 0xFFFFFFFF


def narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds once. torch takes float64 to 16 bits through float32, and so rounds twice."""
    if values.dtype != torch.float64 or dtype.itemsize >= 4:
        return values.to(dtype)
    nearest = values.float()
    back = nearest.double()
    truncated = nearest.view(torch.int32) - (back.abs() > values.abs()).int()
    return (truncated | (back != values)).view(torch.float32).to(dtype)
