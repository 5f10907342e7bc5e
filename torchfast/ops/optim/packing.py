"""Both of Adam's moments in one word of 16 bits. See PackedMoments in csrc/math/moments.h.

docs/reference/optim.md describes the format. The words are held as bfloat16, because NCCL and gloo
cannot send 16-bit integers. They are laid out so that a word is a finite bfloat16 unless its
moments are NaN; so a cast to float32 and back, as in `torch.cat` with zeros, keeps them too.
"""

import torch
from torch import Tensor

_DROPPED = 20  # a code is a float32's bits above these, counted from those of the least value
_ONE_CODE = 1 << _DROPPED
_LEAST_ROOT = (127 - 44) << 23
_KNEE = 456  # from this code on, which is a root of 2^13, a code is a whole octave
_INFINITE_ROOT = 507  # 2^64, whose square overflows
_SIZE_OFFSET = 1 / 16  # makes 0 exact, and spaces the smallest sizes evenly
_SIZE_OFFSET_BITS = (127 - 4) << 23
_LARGEST_SIZE = 63
_NOT_A_NUMBER = 0x7FC0
_EXPONENT, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF


def unpack(words: Tensor) -> tuple[Tensor, Tensor]:
    """Decodes Adam's first and second moments, as float32, from one 16-bit word per element.

    bfloat16 would hold the results exactly too.
    """
    word = words.view(torch.int16).int()
    code = word >> 6 & 511
    root = _root_bits(code)
    size = _as_float(_SIZE_OFFSET_BITS + ((word & 63) << _DROPPED)) - _SIZE_OFFSET
    first = torch.where(word < 0, -size, size) * _as_float(root & _EXPONENT)
    second, is_nan = _as_float(root).square(), code > _INFINITE_ROOT
    return first.masked_fill_(is_nan, torch.nan), second.masked_fill_(is_nan, torch.nan)


def pack(first: Tensor, second: Tensor, first_noise: Tensor, second_noise: Tensor) -> Tensor:
    """Encodes Adam's float32 moments `first` and `second` in one 16-bit word per element.

    Each is rounded stochastically, with the highest bits of its int32 noise. The words are returned
    as a bfloat16 tensor.
    """
    root = second.sqrt()
    fine = _magnitude_bits(root).clamp_min_(_LEAST_ROOT) - _LEAST_ROOT
    position = torch.minimum(fine, (fine >> 3) + _KNEE * (_ONE_CODE - _ONE_CODE // 8))
    code = ((position + (second_noise >> 12 & _ONE_CODE - 1)) >> _DROPPED).clamp_max_(
        _INFINITE_ROOT
    )

    unit = _as_float(_root_bits(code) & _EXPONENT)
    exact = _magnitude_bits(first.abs() / unit + _SIZE_OFFSET) - _SIZE_OFFSET_BITS
    size = ((exact + (first_noise >> 12 & _ONE_CODE - 1)) >> _DROPPED).clamp_max_(_LARGEST_SIZE)

    word = first.view(torch.int32) >> 31 << 15 | code << 6 | size
    word.masked_fill_(root.isnan() | ~first.isfinite(), _NOT_A_NUMBER)
    return word.short().view(torch.bfloat16)


def _as_float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _magnitude_bits(values: Tensor) -> Tensor:
    return values.view(torch.int32) & _MAGNITUDE


def _root_bits(code: Tensor) -> Tensor:
    return _LEAST_ROOT + (torch.maximum(code, 8 * code - 7 * _KNEE) << _DROPPED)
