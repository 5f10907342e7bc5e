"""The Newton-Schulz iteration, which brings the singular values of a batch of matrices close to 1.

With the short side first, each step is X = aX + (bR + cR²)X, where R = XXᵀ. The *Gram form* takes
several steps on the small square alone: with P = aI + bR + cR², it collects Q = QP and goes on with
R = PRP, and only then computes QX. For n x m, five steps take 8n²m + 28n³ FLOPs, not 20n²m + 10n³.

The functions return the operators' calls, with all operands bound, so that a step only makes them.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchfast.ops import backends
from torchfast.ops.optim.rules.muon import MatrixOptions

Call = partial[Any]  # an operator whose operands are bound, so that a step allocates nothing

# Rounding gives R negative eigenvalues, which grow twelvefold in each step. In float16 the Gram
# form must therefore start again from X after the first two steps, and then after every three.
_FIRST_RUN, _LATER_RUNS = 2, 3


def product_dtype(options: MatrixOptions, weights: Tensor) -> torch.dtype:
    """float16 has three more bits than bfloat16, and the range suffices for a normalised matrix.

    It needs float16's subnormal numbers, though, which AMD's MI200 takes for 0 in a product.
    """
    if options.product_dtype is not None:
        return options.product_dtype
    if weights.dtype == torch.float64:
        return torch.float64
    if weights.is_cpu:
        return torch.float32
    return torch.bfloat16 if torch.version.hip else torch.float16


def workspace_elements(rows: int, columns: int) -> int:
    """What `orthogonalising` needs for each matrix."""
    return 2 * rows * columns + 4 * min(rows, columns) ** 2


def cost(rows: int, columns: int) -> int:
    """The FLOPs of five steps."""
    short, long = sorted((rows, columns))
    return short**2 * min(8 * long + 28 * short, 20 * long + 10 * short)


def square_of(rows: int, columns: int, dtype: torch.dtype) -> tuple[int, bool]:
    """The side of R, and whether the Gram form is used. In bfloat16 it would be less exact."""
    short, long = sorted((rows, columns))
    return short, 2 * long > 3 * short and dtype != torch.bfloat16


def orthogonalising(
    stacks: list[Tensor], scales: list[float], options: MatrixOptions, workspace: Tensor
) -> list[Call]:
    """The calls that replace each matrix of `stacks` by its scale times its orthogonalised form.

    The stacks may differ in shape, but not in `square_of`. All their squares form one batch.
    """
    short, uses_gram_form = square_of(stacks[0].shape[1], stacks[0].shape[2], workspace.dtype)
    counts = list(map(len, stacks))
    sizes = [sum(counts) * short**2] * 4 + [stack.numel() for stack in stacks] * 2
    blocks = workspace[: sum(sizes)].split(sizes)
    squares = [block.view(-1, short, short) for block in blocks[:4]]
    copies = [block.view(like.shape) for block, like in zip(blocks[4:], 2 * stacks, strict=True)]
    norms = stacks[0].new_empty(sum(counts), 1, 1)
    inputs = list(zip(stacks, norms.split(counts), copies, strict=False))
    calls = [partial(torch.linalg.vector_norm, s, 2, (1, 2), True, out=n) for s, n, _ in inputs]
    calls.append(partial(norms.clamp_min_, options.eps))
    calls += [partial(torch.div, stack, norm, out=x) for stack, norm, x in inputs]

    xs, spares = ([*map(_wide, each)] for each in (copies[: len(stacks)], copies[len(stacks) :]))
    for steps in _runs(options.ns_steps) if uses_gram_form else [1] * options.ns_steps:
        calls += _run(xs, spares, squares, steps, *options.ns_coefficients)
        xs, spares = spares, xs
    results = zip(xs, scales, map(_wide, stacks), strict=True)
    calls += [partial(torch.mul, x, scale, out=stack) for x, scale, stack in results]
    if backends.can_write_into_views(workspace.device):
        return calls
    return [partial(_with_a_copy, call) if "out" in call.keywords else call for call in calls]


def _with_a_copy(call: Call) -> None:
    options = dict(call.keywords)
    options.pop("out").copy_(call.func(*call.args, **options))


def _wide(stack: Tensor) -> Tensor:
    return stack.mT if stack.shape[1] > stack.shape[2] else stack


def _runs(steps: int) -> Iterator[int]:
    length = _FIRST_RUN
    while steps > 0:
        yield min(length, steps)
        steps, length = steps - length, _LATER_RUNS


def _run(
    xs: list[Tensor],
    results: list[Tensor],
    squares: list[Tensor],
    steps: int,
    a: float,
    b: float,
    c: float,
) -> Iterator[Call]:
    """Some steps from `xs` to `results`. Z is P without aI, beside which 16 bits would lose it."""
    r, q, z, spare = squares
    counts = list(map(len, xs))
    for x, own in zip(xs, r.split(counts), strict=True):
        yield partial(torch.bmm, x, x.mT, out=own)
    yield partial(torch.baddbmm, r, r, r, beta=b, alpha=c, out=q)
    for step in range(1, steps):
        last_z = q if step == 1 else z
        yield partial(torch.baddbmm, r, r, last_z, beta=a, out=spare)
        yield partial(torch.baddbmm, spare, last_z, spare, beta=a, out=r)
        if step == 1:
            yield partial(q.diagonal(dim1=1, dim2=2).add_, a)
        yield partial(torch.baddbmm, r, r, r, beta=b, alpha=c, out=z)
        yield partial(torch.baddbmm, q, q, z, beta=a, out=spare)
        q, spare = spare, q
    for x, own, result in zip(xs, q.split(counts), results, strict=True):
        if steps == 1:  # Q is still Z
            yield partial(torch.baddbmm, x, own, x, beta=a, out=result)
        else:
            yield partial(torch.bmm, own, x, out=result)
