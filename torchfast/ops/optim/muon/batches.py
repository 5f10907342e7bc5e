"""Forms the batches in which one rank orthogonalises the matrices of a round."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from torch import Tensor

from torchfast.ops.optim.muon import iteration
from torchfast.ops.optim.muon.iteration import Call
from torchfast.ops.optim.muon.matrices import Matrices


class Piece(NamedTuple):
    """Equally shaped matrices in Muon's scratch memory that are orthogonalised in one batch.

    There are `depth` consecutive matrices from element `offset` on, laid out as `matrices`
    describes. If each is split, as a fused QKV weight is, the piece has only block number `part`.
    """

    matrices: Matrices
    numbers: list[int]  # of the parameters that they may belong to
    offset: int
    depth: int
    part: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrices.part_shapes[self.part]

    @property
    def workspace_elements(self) -> int:
        return self.depth * iteration.workspace_elements(*self.shape)

    def view(self, memory: Tensor) -> Tensor:
        rows, columns = self.matrices.rows, self.matrices.columns
        stack = memory.narrow(0, self.offset, self.depth * rows * columns).view(-1, rows, columns)
        return self.matrices.parts_of(stack)[self.part]


def divide(numbered: list[tuple[int, Matrices]]) -> Iterator[list[Piece]]:
    """Groups the matrices of (parameter index, matrices) pairs into Newton-Schulz batches.

    Matrices share a batch if they agree in their short side, their dtype, and the form and the
    options of the iteration, for as long as the workspace has room.
    """
    alike = defaultdict(list)
    for piece in _pieces(numbered):
        options, dtype = piece.matrices.options, piece.matrices.product_dtype
        steps = options.ns_coefficients, options.ns_steps, options.eps
        alike[iteration.square_of(*piece.shape, dtype), steps, dtype].append(piece)
    for pieces in alike.values():
        batch, elements = list[Piece](), 0
        for piece in pieces:
            if batch and elements + piece.workspace_elements > _room(piece.matrices):
                yield batch
                batch, elements = [], 0
            batch.append(piece)
            elements += piece.workspace_elements
        yield batch


def calls(batch: list[Piece], memory: Tensor, workspace: Tensor) -> list[Call]:
    stacks, shapes = [piece.view(memory) for piece in batch], [piece.shape for piece in batch]
    scales = [piece.matrices.lr_factor(piece.part) for piece in batch]
    return iteration.orthogonalising(stacks, shapes, scales, batch[0].matrices.options, workspace)


def _pieces(numbered: list[tuple[int, Matrices]]) -> Iterator[Piece]:
    offset = 0
    for matrices, members in groupby(numbered, itemgetter(1)):
        numbers = [number for number, _ in members]
        depth, size = len(numbers) * matrices.depth, matrices.rows * matrices.columns
        for part, shape in enumerate(matrices.part_shapes):
            most = max(1, _room(matrices) // iteration.workspace_elements(*shape))
            for start in range(0, depth, most):
                yield Piece(
                    matrices, numbers, offset + start * size, min(most, depth - start), part
                )
        offset += depth * size


def _room(matrices: Matrices) -> int:
    """Returns how many elements the Newton-Schulz workspace may have for these matrices.

    It gets half of Muon's `scratch_bytes`, and the updates that are orthogonalised get the rest.
    """
    return matrices.options.scratch_bytes // 2 // matrices.product_dtype.itemsize
