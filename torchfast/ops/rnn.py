"""The cost of recurrent layers, in exact integers. See csrc/math/rnn.h."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfast.ops import backends


class Cell(NamedTuple):
    """The operation counts of one type of RNN cell, per hidden unit and time step.

    They are the number of gates, of elementwise operations, and of bias additions.
    """

    gates: int
    pointwise: int
    bias_adds: int


CELLS = {"RNN": Cell(1, 1, 2), "GRU": Cell(3, 7, 6), "LSTM": Cell(4, 8, 8)}


class Config(NamedTuple):
    """The sizes and options of an RNN, named as the arguments of `nn.LSTM`.

    Each is an integer, or an int64 tensor that broadcasts with the others.
    """

    input_size: Any
    hidden_size: Any
    num_layers: Any = 1
    bidirectional: Any = 0
    bias: Any = 1
    proj_size: Any = 0


def cost(cell: Cell, config: Config, tokens: Any) -> tuple[Any, Any]:
    """Returns an RNN's multiply-accumulates and elementwise operations for `tokens` time steps.

    `cell` has the counts of its cell type, and `config` its sizes, as numbers or tensors.
    """
    inputs, hidden, layers, bidirectional, bias, proj = config
    directions = bidirectional + 1
    output = proj + hidden * (proj == 0)
    # The total width that the layers' gates read: their inputs, and their own previous outputs.
    read = inputs + ((layers - 1) * directions + layers) * output
    units = directions * hidden
    macs = units * (cell.gates * read + layers * proj)
    return macs * tokens, units * layers * (cell.pointwise + bias * cell.bias_adds) * tokens


_NEGATIVE_LENGTH, _BAD_CONFIGURATION, _OVERFLOW = 1, 2, 4


def raise_faults(faults: int) -> None:
    if faults & _NEGATIVE_LENGTH:
        raise ValueError("a sequence length is negative")
    if faults & _BAD_CONFIGURATION:
        raise ValueError(
            "a configuration is invalid: it needs input_size >= 0, hidden_size >= 1, "
            "num_layers >= 1, bidirectional and bias 0 or 1, and proj_size 0, "
            "or for an LSTM below hidden_size"
        )
    if faults & _OVERFLOW:
        raise OverflowError(
            "a FLOP count does not fit int64; use rnn_flops, which takes one case at a time but "
            "returns counts of any size"
        )


def cost_array(cell: Cell, config: Config, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Returns tensors of an RNN's multiply-accumulates and elementwise operations, per sequence.

    `lengths` and the sizes in `config` are int64 tensors on one device that broadcast together, and
    `cell` has the counts of the cell type. Invalid input or an overflow raises.
    """
    operands = torch.broadcast_tensors(*config, lengths)
    shape = operands[0].shape
    if kernels := backends.kernels(lengths.device):
        matrix = math.prod(shape[:-1]), math.prod(shape[-1:])
        macs, elementwise = lengths.new_empty(shape), lengths.new_empty(shape)
        faults = lengths.new_zeros(1)
        matrices = [operand.reshape(matrix) for operand in operands]
        if kernels.count_rnn(cell, matrices, [macs, elementwise], faults):
            raise_faults(int(faults))
            return macs, elementwise
    if shape.numel() > 0:
        raise_faults(_find_faults(cell, config, lengths))
    macs, elementwise = cost(cell, config, lengths)
    return macs.expand(shape).contiguous(), elementwise.expand(shape).contiguous()


def _find_faults(cell: Cell, config: Config, lengths: Tensor) -> int:
    ranges = [[int(x) for x in torch.aminmax(tensor)] for tensor in (*config, lengths)]
    (*least, shortest), (*most, longest) = zip(*ranges, strict=True)
    if shortest < 0:
        return _NEGATIVE_LENGTH
    largest = Config(*most)
    proj_limit = config.hidden_size if cell == CELLS["LSTM"] else 1
    if (
        any(value < floor for value, floor in zip(least, (0, 1, 1, 0, 0, 0), strict=True))
        or max(largest.bidirectional, largest.bias) > 1
        or (largest.proj_size > 0 and (config.proj_size >= proj_limit).any())
    ):
        return _BAD_CONFIGURATION

    # No configuration costs more than the largest of every size, with a full-width projection.
    bound = largest._replace(proj_size=largest.hidden_size)
    if max(cost(cell, bound, longest)) < 2**62:
        return 0
    # float64 shows whether a count is below 2^64. If so, the wrapped int64's top bits are exact.
    rough = cost(cell, Config(*(tensor.cpu().double() for tensor in config)), lengths.cpu())
    macs, elementwise = cost(cell, config, lengths)
    if any((count > 1.5 * 2**63).any() for count in rough):
        return _OVERFLOW
    return _OVERFLOW * bool((macs >> 62).any() or (elementwise < 0).any())


def add_tokens_(total: Tensor, lengths: Tensor) -> None:
    """Adds the sum of the int64 sequence `lengths` to `total[0]`, without synchronizing.

    A negative length or an overflow sets an error bit in `total[1]` instead of raising.
    """
    kernels = backends.kernels(lengths.device)
    if kernels and kernels.add_tokens(total, lengths.contiguous()):
        return
    values = torch.cat([total[:1], lengths.flatten().clamp(min=0)])
    # The upper and lower halves are summed apart, so that neither sum can wrap.
    upper = (values >> 32).sum() + ((values & 0xFFFFFFFF).sum() >> 32)
    total[1] |= (lengths < 0).any() * _NEGATIVE_LENGTH | (upper >= 2**31) * _OVERFLOW
    total[0] = values.sum()
