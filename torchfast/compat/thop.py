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
    """Adds `macs + elementwise`, which is thop's measure. The module tells which formula holds."""
    cost = rnn_flops(m, x[0])
    m.total_ops += cost.macs + cost.elementwise


count_gru = count_lstm = count_rnn_cell = count_gru_cell = count_lstm_cell = count_rnn
