"""Exact RNN counts as hooks for thop: `thop.profile(..., custom_ops={nn.LSTM: count_lstm})`."""

from typing import Any

from torchfast.flops import rnn_flops

__all__ = [
    "count_gru",
    "count_gru_cell",
    "count_lstm",
    "count_lstm_cell",
    "count_rnn",
    "count_rnn_cell",
]


def count_rnn(m: Any, x: tuple[Any, ...], y: Any) -> None:
    """A thop hook that adds a recurrent module's operations in one call to its `total_ops`.

    These are the multiply-accumulates plus the elementwise operations. `count_gru`, `count_lstm`
    and the three `count_*_cell` are this same function, since the module's class selects the
    formula.

        ops, params = thop.profile(lstm, (sequences,), custom_ops={nn.LSTM: count_lstm})

    Args:
        m: An RNN, GRU or LSTM, or one of their cells.
        x: The positional arguments of the module's call.
        y: The module's output, which is not used.
    """
    cost = rnn_flops(m, x[0])
    m.total_ops += cost.macs + cost.elementwise


count_gru = count_lstm = count_rnn_cell = count_gru_cell = count_lstm_cell = count_rnn
