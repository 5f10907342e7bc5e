"""The cost formulas of operators, which `rules.py` assigns to them by name.

Each takes an operator's `(args, kwargs, output)` and returns `(macs, elementwise)`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfast.common._internals import operands
from torchfast.ops import rnn

Cost = tuple[int, int]
Rule = Callable[[Any, Any, Any], Cost]


class CallCost(NamedTuple):
    """The cost of a function that is counted as a whole, whichever operators torch runs for it."""

    macs: int
    elementwise: int
    backward_macs: int
    shapes: Sequence[Sequence[int]]  # of the outputs


def elements_of(tensor: Tensor) -> int:
    """Like `numel`, but counts both values of a packed pair of 4-bit floats."""
    return tensor.numel() * (2 if tensor.dtype == torch.float4_e2m1fn_x2 else 1)


def free(args: Any, kwargs: Any, output: Any) -> Cost:
    return 0, 0


def _floats_in(values: Any) -> int:
    """Returns the number of elements of the first tensor in `values`.

    An integer or boolean tensor gives 0, since arithmetic on indices and masks is not counted.
    """
    first = operands(values)[0]
    is_number = first.is_floating_point() or first.is_complex() or first.is_quantized
    return first.numel() if is_number else 0


def per_output(args: Any, kwargs: Any, output: Any) -> Cost:
    return 0, _floats_in(output) if isinstance(output, Tensor | tuple) else 0


def per_input(args: Any, kwargs: Any, output: Any) -> Cost:
    return 0, _floats_in(args[0] if args else kwargs["input"])


def product(args: Any, kwargs: Any, output: Any) -> Cost:
    """Returns (multiply-accumulates, 0) for the matmul `a @ b` of the first two `args`.

    `a` has the shape (..., m, k) or (k), and `b` has (..., k, n) or (k).
    """
    a, b = args[:2]
    return elements_of(a) * (b.shape[-1] if b.ndim > 1 else 1), 0


def added_product(args: Any, kwargs: Any, output: Any) -> Cost:
    return product(args[1:], kwargs, output)[0], output.numel()


def grouped_product(args: Any, kwargs: Any, output: Any) -> Cost:
    a, b = args[:2]  # if only `a` has a group axis, the groups share out the columns of `b`
    return elements_of(a) // max(math.prod(a.shape[: -b.ndim]), 1) * b.shape[-1], 0


def packed_product(operand: int, axis: int) -> Rule:
    """Returns a function that counts the multiply-accumulates of a matmul with a packed matrix.

    A quantised or 2:4 sparse matrix hides its true shape, so the inner dimension is read from
    `args[operand].shape[axis]`, the operand that is not packed.
    """
    return lambda args, kwargs, output: (output.numel() * args[operand].shape[axis], 0)


def _convolution_macs(input: Tensor, weight: Tensor, output: Tensor, transposed: bool) -> int:
    return (input if transposed else output).numel() * math.prod(weight.shape[1:])


def convolution(args: Any, kwargs: Any, output: Any) -> Cost:
    input, weight, bias = args[:3]
    return _convolution_macs(input, weight, output, args[6]), output.numel() * (bias is not None)


def backend_convolution(transposed: bool) -> Rule:
    """Returns a function that counts the multiply-accumulates of a backend's convolution.

    It serves operators such as `cudnn_convolution`, whose first arguments are input and weight.
    """
    return lambda args, kwargs, output: (_convolution_macs(args[0], args[1], output, transposed), 0)


def convolution_backward(args: Any, kwargs: Any, output: Any) -> Cost:
    gradient, input, weight = args[:3]
    return _convolution_macs(input, weight, gradient, args[7]) * sum(args[10][:2]), 0


def quantized_convolution(args: Any, kwargs: Any, output: Any) -> Cost:
    packed: Any = next(each for each in args if isinstance(each, torch.ScriptObject))
    weight, bias = packed.unpack()
    macs = _convolution_macs(args[0], weight, output, packed.transpose())
    return macs, output.numel() * (bias is not None)


def deformable_convolution(args: Any, kwargs: Any, output: Any) -> Cost:
    """Returns the (multiply-accumulates, elementwise operations) of a deformable convolution.

    It costs an ordinary convolution, and one interpolation for each value that it samples.
    """
    input, weight = args[:2]
    samples = output.numel() // len(weight) * input.shape[1] * math.prod(weight.shape[2:])
    return _convolution_macs(input, weight, output, False), samples + output.numel()


def deformable_convolution_backward(args: Any, kwargs: Any, output: Any) -> Cost:
    gradient, input, weight, offset, mask = args[:5]
    products = weight.requires_grad + any(each.requires_grad for each in (input, offset, mask))
    return _convolution_macs(input, weight, gradient, False) * products, 0


def fourier_transform(per_point: float) -> Rule:
    """Returns a function that counts an FFT of N points as `per_point` N log2(N) operations.

    By custom `per_point` is 5 for a complex transform, and half of that for real data.
    """

    def rule(args: Any, kwargs: Any, output: Any) -> Cost:
        signal = args[0] if output.is_complex() else output
        points = math.prod(signal.shape[axis] for axis in args[1])
        return 0, round(per_point * signal.numel() * math.log2(max(points, 1)))

    return rule


def suppression(args: Any, kwargs: Any, output: Any) -> Cost:
    """Counts non-maximum suppression as 0 multiply-accumulates and one operation per pair of boxes.

    This is an upper bound, since each pair is compared at most once.
    """
    return 0, math.comb(len(args[0]), 2)


def _substitution(matrix: Tensor, solution: Tensor) -> Cost:
    """The cost of a triangular solve: half a matrix row and a division per solution element."""
    return solution.numel() * (matrix.shape[-1] - 1) // 2, solution.numel()


def triangular_solve(args: Any, kwargs: Any, output: Any) -> Cost:
    return _substitution(args[0], output)


def legacy_triangular_solve(args: Any, kwargs: Any, output: Any) -> Cost:
    return _substitution(args[1], output[0])


def general_solve(args: Any, kwargs: Any, output: Any) -> Cost:
    """Returns the (multiply-accumulates, elementwise operations) of `torch.linalg.solve`.

    It costs the n³/3 of an LU factorisation, and two triangular solves.
    """
    matrix, solution = args[0], output[0]
    substitution, _ = _substitution(matrix, solution)
    return matrix.numel() * matrix.shape[-1] // 3 + 2 * substitution, solution.numel()


def inverse(args: Any, kwargs: Any, output: Any) -> Cost:
    """Returns (n³ multiply-accumulates, 0) for each n x n matrix inverted: the usual 2n³ FLOPs."""
    return args[0].numel() * args[0].shape[-1], 0


def trilinear(args: Any, kwargs: Any, output: Any) -> Cost:
    """Returns (multiply-accumulates, 0) for `_trilinear`, the operator behind `nn.Bilinear`.

    It costs two contractions, of which the first sums the axes that the third tensor lacks.
    """
    shapes = [list(tensor.shape) for tensor in args[:3]]
    for shape, missing in zip(shapes, args[3:6], strict=True):
        for axis in sorted(missing):
            shape.insert(axis, 1)
    first = torch.broadcast_shapes(shapes[0], shapes[1])
    kept = [1 if axis in args[6] and axis in args[5] else n for axis, n in enumerate(first)]
    return math.prod(first) + math.prod(torch.broadcast_shapes(kept, shapes[2])), 0


def embedding_bag(args: Any, kwargs: Any, output: Any) -> Cost:
    return 0, args[1].numel() * operands(output)[0].shape[-1]


def quantized_rnn(kind: str) -> Rule:
    """Returns a function that counts the operations of a quantised recurrent stack or cell.

    `kind` names the type of cell, such as an LSTM. The counts are those of the float version.
    """

    def rule(args: Any, kwargs: Any, output: Any) -> Cost:
        input, is_cell = args[0], isinstance(args[2], torch.ScriptObject)
        state = operands(output)[-1]
        config = rnn.Config(input.shape[-1], state.shape[-1])
        if not is_cell:
            bias = next(each for each in args if isinstance(each, bool))
            layers = next(each for each in args if type(each) is int)
            config = rnn.Config(*config[:2], layers, len(state) // layers - 1, int(bias))
        macs, elementwise = rnn.cost(rnn.CELLS[kind], config, math.prod(input.shape[:-1]))
        return macs, elementwise

    return rule


def multi_head_attention(args: Any, kwargs: Any, output: Any) -> Cost:
    query, key, _, width, heads = args[:5]
    pairs = math.prod(query.shape[:-1]) * key.shape[-2]
    projected = 2 * (query.numel() + key.numel())
    return (projected + 2 * pairs) * width, projected + heads * pairs


def encoder_layer(args: Any, kwargs: Any, output: Any) -> Cost:
    x, width, heads = args[:3]
    macs, elementwise = multi_head_attention((x, x, x, width, heads), kwargs, output)
    hidden = x.numel() // width * len(args[14])
    return macs + 2 * hidden * width, elementwise + 2 * hidden + 5 * x.numel()
