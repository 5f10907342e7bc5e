"""The Newton-Schulz iteration, which brings the singular values of a batch of matrices close to 1.

With the short side first, each step is X = aX + (bR + cR²)X, where R = XXᵀ. The *Gram form* takes
several steps on the small square alone: with P = aI + bR + cR², it collects Q = QP and goes on with
R = PRP, and only then computes QX. For n x m, five steps take 8n²m + 28n³ FLOPs, not 20n²m + 10n³.

The functions return the operators' calls, with all operands bound, so that a step only makes them.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from torchfast.ops.interrupts import Call
from torchfast.ops.optim.rules.muon import MatrixOptions

# Rounding gives R negative eigenvalues, which grow twelvefold in each step. In float16 the Gram
# form must therefore start again from X after the first two steps, and then after every three.
_FIRST_RUN, _LATER_RUNS = 2, 3


def product_dtype(options: MatrixOptions, weights: Tensor) -> torch.dtype:
    """float16 has three more bits than bfloat16, and the range suffices for a normalised matrix."""
    if options.product_dtype is not None:
        return options.product_dtype
    if weights.dtype == torch.float64:
        return torch.float64
    return torch.float32 if weights.is_cpu else torch.float16


def workspace_elements(rows: int, columns: int) -> int:
    """What `orthogonalising` needs for each matrix."""
    return 2 * rows * columns + 4 * min(rows, columns) ** 2


def cost(rows: int, columns: int) -> int:
    """The FLOPs of five steps."""
    short, long = sorted((rows, columns))
    return short**2 * min(8 * long + 28 * short, 20 * long + 10 * short)


def orthogonalising(
    matrices: Tensor, scale: float, options: MatrixOptions, workspace: Tensor
) -> list[Call]:
    """The calls that replace a batch of `matrices` by `scale` times their orthogonalised form."""
    count, rows, columns = matrices.shape
    short, long = sorted((rows, columns))
    sizes = [count * rows * columns] * 2 + [count * short**2] * 4
    blocks = workspace[: sum(sizes)].split(sizes)
    x, spare = (block.view(count, rows, columns) for block in blocks[:2])
    squares = [block.view(count, short, short) for block in blocks[2:]]
    norms = matrices.new_empty(count, 1, 1)
    calls: list[Call] = [
        partial(torch.linalg.vector_norm, matrices, 2, (1, 2), True, out=norms),
        partial(norms.clamp_min_, options.eps),
        partial(torch.div, matrices, norms, out=x),
    ]
    if rows > columns:
        matrices, x, spare = matrices.mT, x.mT, spare.mT
    # In bfloat16 the Gram form is less exact than the plain one.
    uses_gram_form = 2 * long > 3 * short and workspace.dtype != torch.bfloat16
    for steps in _runs(options.ns_steps) if uses_gram_form else [1] * options.ns_steps:
        calls += _run(x, spare, squares, steps, *options.ns_coefficients)
        x, spare = spare, x
    return [*calls, partial(torch.mul, x, scale, out=matrices)]


def _runs(steps: int) -> Iterator[int]:
    length = _FIRST_RUN
    while steps > 0:
        yield min(length, steps)
        steps, length = steps - length, _LATER_RUNS


def _run(
    x: Tensor, result: Tensor, squares: list[Tensor], steps: int, a: float, b: float, c: float
) -> Iterator[Call]:
    """Some steps from `x` to `result`. Z is P without aI, beside which 16 bits would lose it."""
    r, q, z, spare = squares
    yield partial(torch.bmm, x, x.mT, out=r)
    yield partial(torch.baddbmm, r, r, r, beta=b, alpha=c, out=q)
    if steps == 1:
        yield partial(torch.baddbmm, x, q, x, beta=a, out=result)
        return
    for step in range(1, steps):
        last_z = q if step == 1 else z
        yield partial(torch.baddbmm, r, r, last_z, beta=a, out=spare)
        yield partial(torch.baddbmm, spare, last_z, spare, beta=a, out=r)
        if step == 1:
            yield partial(q.diagonal(dim1=1, dim2=2).add_, a)
        yield partial(torch.baddbmm, r, r, r, beta=b, alpha=c, out=z)
        yield partial(torch.baddbmm, q, q, z, beta=a, out=spare)
        q, spare = spare, q
    yield partial(torch.bmm, q, x, out=result)
