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

Triple = tuple[float, float, float]

# Amsel et al. 2025, "The Polar Express", for five steps and a safety factor of 1.02.
POLAR_EXPRESS = (
    (8.1565545, -22.4832929, 15.8787699),
    (4.0429299, -2.8089175, 0.5000178),
    (3.8916678, -2.7724842, 0.5060648),
    (3.2857537, -2.3681295, 0.4644902),
    (2.3465413, -1.7097828, 0.4232355),
)
_POLAR_SAFETY, _POLAR_EPS = 1.02, 1e-6

# Rounding gives R negative eigenvalues, which grow by a² in each step. In float16 the Gram form
# must start again from X before they have grown by these factors: in its first run, and in later
# ones.
_FIRST_GROWTH, _LATER_GROWTH = 150, 1700


def coefficients_of(options: MatrixOptions) -> list[Triple]:
    """Returns the coefficients (a, b, c) of each step of Muon's Newton-Schulz iteration."""
    given: Any = (
        POLAR_EXPRESS if options.ns_coefficients == "polar_express" else options.ns_coefficients
    )
    return list(given) if isinstance(given[0], tuple) else [given] * options.ns_steps


def product_dtype(options: MatrixOptions, weights: Tensor) -> torch.dtype:
    """Returns the dtype of Muon's Newton-Schulz matrix products for the parameter `weights`.

    Unless `options` sets it, it is float64 for float64 weights, float32 on the CPU, and else
    float16, which has three more bits than bfloat16 and enough range for a normalised matrix. ROCm
    gets bfloat16, since AMD's MI200 takes the float16 subnormals that are needed for 0.
    """
    if options.product_dtype is not None:
        return options.product_dtype
    if weights.dtype == torch.float64:
        return torch.float64
    if weights.is_cpu:
        return torch.float32
    return torch.bfloat16 if torch.version.hip else torch.float16


def workspace_elements(rows: int, columns: int) -> int:
    """Returns the number of scratch elements that Newton-Schulz needs for one such matrix."""
    return 2 * rows * columns + 4 * min(rows, columns) ** 2


def cost(rows: int, columns: int) -> int:
    """Returns the FLOPs of five Newton-Schulz steps on one matrix, by the cheaper method."""
    short, long = sorted((rows, columns))
    return short**2 * min(8 * long + 28 * short, 20 * long + 10 * short)


def square_of(rows: int, columns: int, dtype: torch.dtype) -> tuple[int, bool]:
    """Returns the side of a matrix's Gram matrix XXᵀ, and whether Newton-Schulz iterates on that.

    The side is the shorter of the two. Iterating on XXᵀ saves work if the other is over 1.5 times
    as long, but is not done in bfloat16, where it would be less exact.
    """
    short, long = sorted((rows, columns))
    return short, 2 * long > 3 * short and dtype != torch.bfloat16


def orthogonalising(
    stacks: list[Tensor],
    shapes: list[tuple[int, int]],
    scales: list[float],
    options: MatrixOptions,
    workspace: Tensor,
) -> list[Call]:
    """Returns the calls that orthogonalise matrices in place by Newton-Schulz, and scale them.

    Args:
        stacks: Batches of matrices. A stack's rows or columns take two axes if it is interleaved
            with others.
        shapes: The (rows, columns) of each stack. All must have the same `square_of`, since their
            Gram matrices form one batch.
        scales: The factor of each stack's result.
        options: Muon's options for the iteration.
        workspace: Flat scratch memory, in the dtype of the matrix products.
    """
    short, uses_gram_form = square_of(*shapes[0], workspace.dtype)
    counts = list(map(len, stacks))
    sizes = [sum(counts) * short**2] * 4 + [stack.numel() for stack in stacks] * 2
    blocks = workspace[: sum(sizes)].split(sizes)
    squares = [block.view(-1, short, short) for block in blocks[:4]]
    copies = [block.view(-1, *shape) for block, shape in zip(blocks[4:], 2 * shapes, strict=True)]
    norms = stacks[0].new_empty(sum(counts))
    calls, divisions = [], []
    for stack, norm, x in zip(stacks, norms.split(counts), copies, strict=False):
        axes, norm = tuple(range(1, stack.ndim)), norm.view(-1, *[1] * (stack.ndim - 1))
        calls.append(partial(torch.linalg.vector_norm, stack, 2, axes, True, out=norm))
        divisions.append(partial(torch.div, stack, norm, out=x.view(stack.shape)))
    if options.ns_coefficients == "polar_express":
        calls += [partial(norms.mul_, _POLAR_SAFETY), partial(norms.add_, _POLAR_EPS)]
    calls += [partial(norms.clamp_min_, options.eps), *divisions]

    xs, spares, steps = copies[: len(stacks)], copies[len(stacks) :], coefficients_of(options)
    for run in _runs(steps) if uses_gram_form else ([step] for step in steps):
        calls += _run(
            list(map(_short_side_first, xs)), list(map(_short_side_first, spares)), squares, run
        )
        xs, spares = spares, xs
    results = zip(xs, scales, stacks, strict=True)
    calls += [partial(torch.mul, x.view(s.shape), scale, out=s) for x, scale, s in results]
    if backends.can_write_into_views(workspace.device):
        return calls
    return [partial(_with_a_copy, call) if "out" in call.keywords else call for call in calls]


def _with_a_copy(call: Call) -> None:
    options = dict(call.keywords)
    options.pop("out").copy_(call.func(*call.args, **options))


def _short_side_first(stack: Tensor) -> Tensor:
    return stack.mT if stack.shape[1] > stack.shape[2] else stack


def _runs(steps: list[Triple]) -> Iterator[list[Triple]]:
    run, growth, most = list[Triple](), 1.0, _FIRST_GROWTH
    for step in steps:
        if run and (growth * step[0] ** 2 > most or len(run) == 3):
            yield run
            run, growth, most = [], 1.0, _LATER_GROWTH
        run.append(step)
        growth *= step[0] ** 2
    yield from [run] * bool(run)


def _run(
    xs: list[Tensor], results: list[Tensor], squares: list[Tensor], steps: list[Triple]
) -> Iterator[Call]:
    """Yields the calls that apply Newton-Schulz steps to the matrices `xs`, writing `results`.

    `steps` has each step's (a, b, c), and `squares` four scratch batches of the shape of R = XXᵀ. Z
    = bR + cR² is kept apart from the term aI, because their sum would lose Z in 16 bits.
    """
    r, q, z, spare = squares
    counts = list(map(len, xs))
    for x, own in zip(xs, r.split(counts), strict=True):
        yield partial(torch.bmm, x, x.mT, out=own)
    a, b, c = steps[0]
    yield partial(torch.baddbmm, r, r, r, beta=b, alpha=c, out=q)
    for step in range(1, len(steps)):
        last_z = q if step == 1 else z
        yield partial(torch.baddbmm, r, r, last_z, beta=a, out=spare)
        yield partial(torch.baddbmm, spare, last_z, spare, beta=a, out=r)
        if step == 1:
            yield partial(q.diagonal(dim1=1, dim2=2).add_, a)
        a, b, c = steps[step]
        yield partial(torch.baddbmm, r, r, r, beta=b, alpha=c, out=z)
        yield partial(torch.baddbmm, q, q, z, beta=a, out=spare)
        q, spare = spare, q
    for x, own, result in zip(xs, q.split(counts), results, strict=True):
        if len(steps) == 1:  # Q is still Z
            yield partial(torch.baddbmm, x, own, x, beta=a, out=result)
        else:
            yield partial(torch.bmm, own, x, out=result)
