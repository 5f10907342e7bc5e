"""Roundings that torch does not offer. The reference for csrc/core/dtype.h and math/noise.h."""

import torch
from torch import Tensor

from torchfast.ops.memory import dense_strides

_NOISE_GROUP = 64
_PER_ELEMENT = 0x6A09E667


def round_to_nearest(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts `values` to `dtype` with a single rounding to the nearest value.

    torch's own cast takes float64 to 16 bits through float32, and so rounds twice.
    """
    if values.dtype != torch.float64 or dtype.itemsize >= 4:
        return values.to(dtype)
    nearest = values.float()
    back = nearest.double()
    truncated = nearest.view(torch.int32) - (back.abs() > values.abs()).int()
    return (truncated | (back != values)).view(torch.float32).to(dtype)


def convert(values: Tensor, device: torch.device | str, dtype: torch.dtype) -> Tensor:
    """Returns `values` on `device` in `dtype`, and transfers them in the smaller of the two dtypes.

    The move and the cast are separate calls also because MPS has no float64, and in torch 2.14 a
    single `to` from MPS to CPU float64 writes nothing.
    """
    if dtype.itemsize < values.itemsize:
        return round_to_nearest(values, dtype).to(device)
    return values.to(device).to(dtype)


def signed(word: int) -> int:
    """The int32 with the bits of this unsigned word."""
    return (word + 2**31) % 2**32 - 2**31


def mix(x: Tensor) -> Tensor:
    """Hashes each element of the int32 tensor `x` to 32 pseudo-random bits.

    The products wrap around, and the masks make the shifts unsigned.
    """
    x = (x ^ (x >> 16 & 0xFFFF)) * 0x7FEB352D
    x = (x ^ (x >> 15 & 0x1FFFF)) * signed(0x846CA68B)
    return x ^ (x >> 16 & 0xFFFF)


def noise_key(noise: int | Tensor, salt: int, stream: int) -> Tensor:
    """Hashes three integers into the int32 seed for the stochastic rounding of one tensor.

    `noise` identifies the step and `salt` the parameter. `stream` tells apart the tensors that are
    rounded for it: its weights, each moment and each EMA.
    """
    count = noise if isinstance(noise, Tensor) else torch.tensor(noise, device="cpu")
    return mix(mix(mix(count.long().int()) + signed(salt)) + stream)


def places_in(tensor: Tensor) -> Tensor:
    """Returns each element's offset in memory, as if the tensor were dense."""
    places = torch.arange(tensor.numel(), device=tensor.device).int()
    return places.as_strided(tensor.shape, dense_strides(tensor))


def average_noise(places: Tensor, key: Tensor) -> Tensor:
    """Returns 32 random bits per element, for the stochastic rounding of an EMA tensor.

    They are a hash of `places`, the elements' offsets in memory, and the seed `key`.
    """
    return mix(places + key)


def weight_noise(places: Tensor, key: Tensor) -> Tensor:
    """Returns 32 random bits per element, for the stochastic rounding of a parameter.

    `places` has the elements' offsets in memory, and `key` is the seed. Each run of 64 elements
    gets the values `start + i * increment`, where both numbers are hashed from the run's index and
    the seed.
    """
    start = mix((places // _NOISE_GROUP & 2**32 // _NOISE_GROUP - 1) + key)
    return start + places % _NOISE_GROUP * mix(start)


def moment_noise(places: Tensor, step: Tensor, key: Tensor) -> Tensor:
    """Returns 32 bits of noise per element, for the stochastic rounding of an optimizer's moment.

    `places` has the elements' offsets in memory, and `key` is the seed. As the count `step`
    advances, each element's noise covers its range evenly: it follows the van der Corput sequence,
    shuffled within each aligned run of 2^k steps.
    """
    bits = torch.arange(32, dtype=torch.int32, device=step.device)
    rest = step >> bits
    flipped = (rest ^ mix((rest >> 1 << 5 | bits) + key)) & 1
    phase = (flipped << 31 - bits).sum(dtype=torch.int32)
    return phase.to(places.device) + places * _PER_ELEMENT


def round_stochastically(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Rounds to a 16-bit dtype without bias, using the top bits of `noise`; to others, to nearest.

    The noise is added to the bits that the dtype has no room for, which are then dropped.
    """
    if dtype.itemsize > 2:
        return values.to(dtype)
    values = values.float()
    if dtype == torch.bfloat16:
        bits = (values.view(torch.int32) + (noise >> 16 & 0xFFFF)) >> 16
        return bits.short().masked_fill_(values.isnan(), -1).view(dtype)
    # Adding float16's least normal number gives a subnormal one the spacing of that exponent.
    size = values.abs()
    shift = (size < 2**-14) * 2**-14
    bits = ((size + shift).view(torch.int32) + (noise >> 19 & 0x1FFF)) & ~0x1FFF
    # Only a value whose nearest float16 is infinite may become infinite.
    rounded = bits.view(torch.float32) - shift
    rounded = rounded.where(size >= 65520, rounded.clamp(max=65504)).copysign(values)
    return rounded.masked_fill_(values.isnan(), torch.nan).to(dtype)
