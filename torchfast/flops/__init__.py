"""FLOP counting."""

from torchfast.flops.count import count_flops
from torchfast.flops.info import ModelInfo, model_info
from torchfast.flops.meter import FlopMeter, Throughput
from torchfast.flops.profiling import Profile, profile
from torchfast.flops.report import FlopReport, Flops
from torchfast.flops.rnn import RNNFlopMeter, RNNFlops, rnn_flops, rnn_flops_array
from torchfast.flops.rules import register_flop_rule

__all__ = [
    "FlopMeter",
    "FlopReport",
    "Flops",
    "ModelInfo",
    "Profile",
    "RNNFlopMeter",
    "RNNFlops",
    "Throughput",
    "count_flops",
    "model_info",
    "profile",
    "register_flop_rule",
    "rnn_flops",
    "rnn_flops_array",
]
