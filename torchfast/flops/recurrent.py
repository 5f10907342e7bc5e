"""The cost of torch's RNN functions, which run as different operators on each device.

So they are counted per call, not per operator. The backward cost follows the unrolled formula: each
matmul costs one more of its size for each operand that needs a gradient.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from torchfast.common._internals import operands
from torchfast.flops.costs import CallCost
from torchfast.ops.rnn import CELLS, Config, cost


def _needs_grad(*values: Any) -> bool:
    return any(tensor.requires_grad for tensor in operands(*values))


def _layer_backward(
    weights: Sequence[Tensor], tokens: int, sequences: int, to_input: bool, state: Sequence[Tensor]
) -> int:
    """Returns the backward multiply-accumulates of one direction of one RNN layer.

    `weights` are (ih, hh, biases..., proj), and `state` is the initial state. `tokens` is the
    number of time steps in all `sequences`, and `to_input` whether the input needs a gradient.
    """
    ih, hh, *projection = matrices = [weight for weight in weights if weight.ndim == 2]
    macs = tokens * sum(matrix.numel() for matrix in matrices if matrix.requires_grad)
    macs += tokens * ih.numel() * to_input
    if to_input or _needs_grad(weights, state):
        # A sequence's first step propagates a gradient only if the initial state requires one.
        macs += (tokens - sequences * (not state[0].requires_grad)) * hh.numel()
        from_start = to_input or _needs_grad(weights[:-1], state)
        macs += sum((tokens - sequences * (not from_start)) * p.numel() for p in projection)
    return macs


def _stack(kind: str, input: Tensor, *args: Any) -> CallCost:
    """Returns the forward and backward counts and output shapes of a call such as `torch.lstm`.

    `kind` names the type of cell, and `args` are the call's arguments after `input`. With packed
    input, they begin with the batch sizes.
    """
    packed = not isinstance(args[2], bool)
    hidden, weights, bias, layers, _, _, bidirectional = args[packed : packed + 7]
    state, directions = operands(hidden), 1 + bidirectional
    width, output_width = state[-1].shape[-1], state[0].shape[-1]
    projection = output_width * (output_width != width)
    tokens, sequences = math.prod(input.shape[:-1]), state[0].shape[1]
    config = Config(weights[0].shape[1], width, layers, int(bidirectional), int(bias), projection)

    each = len(weights) // (layers * directions)
    backward, to_input = 0, input.requires_grad
    for layer in range(layers):
        own = weights[layer * directions * each : (layer + 1) * directions * each]
        for start in range(0, len(own), each):
            backward += _layer_backward(
                own[start : start + each], tokens, sequences, to_input, state
            )
        to_input = to_input or _needs_grad(own, state)
    shapes = [(*input.shape[:-1], directions * output_width), *(part.shape for part in state)]
    return CallCost(*cost(CELLS[kind], config, tokens), backward, shapes)


def _cell(kind: str, input: Tensor, hidden: Any, *weights: Tensor | None) -> CallCost:
    state, present, batch = operands(hidden), operands(*weights), len(input)
    if input.shape[1] != present[0].shape[1] or len(state[0]) != batch:
        raise ValueError(
            f"the {kind} cell got an input of shape {tuple(input.shape)}, but its hidden state and "
            f"weights need ({len(state[0])}, {present[0].shape[1]})"
        )
    config = Config(input.shape[1], state[0].shape[1], bias=int(len(present) > 2))
    backward = _layer_backward(present, batch, batch, input.requires_grad, state)
    return CallCost(*cost(CELLS[kind], config, batch), backward, [part.shape for part in state])


_KINDS = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN", "rnn_relu": "RNN"}

# By the name of the torch function.
FUNCTIONS: dict[str, Callable[..., CallCost]] = {
    **{name: partial(_stack, kind) for name, kind in _KINDS.items()},
    **{f"{name}_cell": partial(_cell, kind) for name, kind in _KINDS.items()},
}
