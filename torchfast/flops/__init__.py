"""FLOP counting."""

from torchfast.flops.rnn import RNNFlopMeter, RNNFlops, rnn_flops, rnn_flops_array

__all__ = ["RNNFlopMeter", "RNNFlops", "rnn_flops", "rnn_flops_array"]
