"""Native weight EMA, conv-BN folding and exact FLOP counting for PyTorch."""

from torchfast.ema import ModelEMA
from torchfast.flops import (
    FlopMeter,
    FlopReport,
    Flops,
    ModelInfo,
    Profile,
    RNNFlopMeter,
    RNNFlops,
    Throughput,
    count_flops,
    model_info,
    profile,
    register_flop_rule,
    rnn_flops,
    rnn_flops_array,
)
from torchfast.fold import FoldReport, fuse_conv_and_bn, fuse_model, fuse_pairs_
from torchfast.ops import backend, ema_update_, use_backend

__version__ = "0.1.0"

__all__ = [
    "FlopMeter",
    "FlopReport",
    "Flops",
    "FoldReport",
    "ModelEMA",
    "ModelInfo",
    "Profile",
    "RNNFlopMeter",
    "RNNFlops",
    "Throughput",
    "backend",
    "count_flops",
    "ema_update_",
    "fuse_conv_and_bn",
    "fuse_model",
    "fuse_pairs_",
    "model_info",
    "profile",
    "register_flop_rule",
    "rnn_flops",
    "rnn_flops_array",
    "use_backend",
]
