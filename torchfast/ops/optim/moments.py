"""How a rule's moments are stored between steps. The reference for csrc/math/moments.h.

Each stored tensor has its parameter's layout. While a parameter's gradients are sparse, its moments
are too, and hold the rows that have ever had a gradient.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchfast.ops import memory
from torchfast.ops.optim import packing
from torchfast.ops.optim.rules import Adam
from torchfast.ops.rounding import round_stochastically

PACKED_PREFIX = "packed_moments_v"
PACKED_KEY = f"{PACKED_PREFIX}1"  # the version is in the key, since all tools preserve keys


def compute_dtype(parameter: Tensor) -> torch.dtype:
    """Returns the dtype in which a parameter's optimizer step is computed: at least float32.

    16 bits would round small updates away.
    """
    return torch.promote_types(parameter.dtype, torch.float32)


class MomentFormat:
    """How an optimizer stores its moments, such as Adam's `exp_avg`, between steps.

    This base class keeps one unrounded tensor, of at least float32, for each. Subclasses use fewer
    bits.
    """

    name = "float32"
    is_rounded = False

    def can_hold(self, moments: Sequence[str]) -> bool:
        """True if this format can store the moments with these names."""
        return bool(moments) or not self.is_rounded

    def keys(self, moments: Sequence[str]) -> Sequence[str]:
        """Returns the optimizer-state keys under which this format stores the named moments."""
        return moments

    def dtype(self, parameter: Tensor) -> torch.dtype:
        return torch.bfloat16 if self.is_rounded else compute_dtype(parameter)

    def load(self, stored: Sequence[Tensor], promoted: torch.dtype) -> Sequence[Tensor]:
        return [each.to(promoted) for each in stored]

    def store(self, moments: Sequence[Tensor], noise: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns an optimizer's `moments` stochastically rounded to the tensors that are stored.

        `noise` has int32 random bits for each moment. Only low-precision formats implement this.
        """
        raise NotImplementedError

    def is_stored_for(self, stored: Tensor, weights: Tensor) -> bool:
        """Whether the state tensor `stored` has the right dtype, device and strides for `weights`.

        The dtype must be this format's, and the device and the strides must follow the parameter's.
        """
        if stored.dtype != self.dtype(weights) or stored.device != weights.device:
            return False
        if not (memory.is_plain(stored) and memory.is_plain(weights)):
            return True
        return stored.stride() == memory.dense_strides(weights) and not stored.is_conj()


class _BFloat16(MomentFormat):
    """One bfloat16 tensor for each moment, rounded stochastically."""

    name = "bfloat16"
    is_rounded = True

    def store(self, moments: Sequence[Tensor], noise: Sequence[Tensor]) -> Sequence[Tensor]:
        stored = [round_stochastically(moments[0], torch.bfloat16, noise[0])]
        for second in moments[1:]:  # a divisor must not become 0, so tiny values round up
            is_tiny = second.float().view(torch.int32) >> 16 == 0
            own = torch.where(is_tiny, -1, noise[1])
            stored.append(round_stochastically(second, torch.bfloat16, own))
        return stored


class _Packed(MomentFormat):
    """One tensor of 16-bit words for both of Adam's moments."""

    name = "packed"
    is_rounded = True

    def can_hold(self, moments: Sequence[str]) -> bool:
        return moments == Adam.moments

    def keys(self, moments: Sequence[str]) -> Sequence[str]:
        return (PACKED_KEY,)

    def load(self, stored: Sequence[Tensor], promoted: torch.dtype) -> Sequence[Tensor]:
        return [each.to(promoted) for each in packing.unpack(stored[0])]

    def store(self, moments: Sequence[Tensor], noise: Sequence[Tensor]) -> Sequence[Tensor]:
        return [packing.pack(moments[0].float(), moments[1].float(), *noise)]


FLOAT32, BFLOAT16, PACKED = MomentFormat(), _BFloat16(), _Packed()
FORMATS = {each.name: each for each in (FLOAT32, BFLOAT16, PACKED)}
