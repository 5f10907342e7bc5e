"""The twin of csrc/core/dtype.h: roundings that torch does not offer."""

import torch
from torch import Tensor

from torchfast.ops.memory import dense_strides


def narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds once. torch takes float64 to 16 bits through float32, and so rounds twice."""
    if values.dtype != torch.float64 or dtype.itemsize >= 4:
        return values.to(dtype)
    nearest = values.float()
    back = nearest.double()
    truncated = nearest.view(torch.int32) - (back.abs() > values.abs()).int()
    return (truncated | (back != values)).view(torch.float32).to(dtype)


def signed(word: int) -> int:
    """The int32 with the bits of this unsigned word."""
    return (word + 2**31) % 2**32 - 2**31


def mix(x: Tensor) -> Tensor:
    """`mix` of csrc/math/ema.h. int32 products wrap, and the masks make the shifts unsigned."""
    x = (x ^ (x >> 16 & 0xFFFF)) * 0x7FEB352D
    x = (x ^ (x >> 15 & 0x1FFFF)) * signed(0x846CA68B)
    return x ^ (x >> 16 & 0xFFFF)


def noise_key(noise: int | Tensor, salt: int, index: int) -> Tensor:
    """Selects the rounding noise of one update, tensor and average."""
    count = noise if isinstance(noise, Tensor) else torch.tensor(noise, device="cpu")
    return mix(mix(mix(count.long().int()) + signed(salt)) + index)


def places_in(tensor: Tensor) -> Tensor:
    """The number of each element in memory, as if the tensor were dense."""
    places = torch.arange(tensor.numel(), device=tensor.device).int()
    return places.as_strided(tensor.shape, dense_strides(tensor))


def noise_at(places: Tensor, key: Tensor) -> Tensor:
    """32 random bits for each element, which depend on its place in memory."""
    return mix(places + key)


def truncate_with(values: Tensor, noise: Tensor) -> Tensor:
    """Adds `noise` (below 65536) to the bits that bfloat16 has no room for, then drops them."""
    values = values.float()
    bits = torch.where(values.isnan(), 0x7FC00000, values.view(torch.int32) + noise)
    return (bits >> 16).short().view(torch.bfloat16)


def dither(values: Tensor, noise: Tensor) -> Tensor:
    """Rounds to bfloat16 stochastically, with the upper half of the bits of `noise_at`."""
    return truncate_with(values, noise >> 16 & 0xFFFF)
