"""The two elementwise halves of Muon. ops/optim/muon orthogonalises the matrices between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfast.ops.optim.rules.rule import (
    History,
    Rule,
    Scalar,
    spared_from_decay,
    times,
    with_decoupled_decay,
)


class MatrixOptions(NamedTuple):
    """Which matrices a parameter consists of, and how they are orthogonalised.

    The fields are the options of `torchfast.optim.Muon` of the same names.
    """

    ns_coefficients: Any  # a triple, one triple for each step, or the name of such a table
    ns_steps: int
    eps: float
    adjust_lr_fn: str | None = None
    stacked: bool = False
    split: int | tuple[int, ...] = 1
    split_dim: int = 0
    interleaved: bool = False
    row_axes: int = 1
    transposed: bool = False
    normuon_beta: float | None = None
    product_dtype: torch.dtype | None = None
    scratch_bytes: int = 1 << 28
    distributed: bool = False

    def stack_axes(self, ndim: int) -> int:
        """The number of leading axes of a parameter that index its stacked matrices."""
        return ndim - 2 if self.stacked else 0

    def input_axes(self, ndim: int) -> list[int]:
        first, middle = (stack := self.stack_axes(ndim)), stack + self.row_axes
        return list(range(first, middle) if self.transposed else range(middle, ndim))


@dataclass(eq=False)
class Muon(Rule):
    """The first half of Muon's step: updates the momentum, and outputs the update to orthogonalise.

    `apply` returns that update in place of a new weight, so its "weight" must be scratch memory.
    """

    name = "muon"
    moments = ("momentum_buffer",)
    structured_fields = ("matrices",)

    momentum: Scalar
    nesterov: bool
    matrices: MatrixOptions
    cautious_weight_decay: bool = False

    def apply(
        self, weight: Tensor, gradient: Tensor, moments: Sequence[Tensor], history: History
    ) -> tuple[Tensor, Sequence[Tensor]]:
        fresh = times(1 - self.momentum, gradient)
        buffer = times(self.momentum, moments[0]) + fresh
        return times(self.momentum, buffer) + fresh if self.nesterov else buffer, [buffer]

    @property
    def kind(self) -> object:
        return self.matrices

    def second_half(self) -> "MuonUpdate":
        return MuonUpdate(self.lr, self.weight_decay, False, self.cautious_weight_decay)


@dataclass(eq=False)
class MuonUpdate(Rule):
    """The second half of Muon's step: applies weight decay, and subtracts `lr` times the update.

    The orthogonalised update is passed to `apply` as the gradient.
    """

    name = "muon_update"

    cautious_weight_decay: bool

    def apply(
        self, weight: Tensor, gradient: Tensor, moments: Sequence[Tensor], history: History
    ) -> tuple[Tensor, Sequence[Tensor]]:
        decayed = with_decoupled_decay(weight, self.lr * self.weight_decay)
        if self.cautious_weight_decay:
            decayed = spared_from_decay(decayed, weight, gradient)
        return decayed - times(self.lr, gradient), ()
