"""Fused optimizers with a weight EMA, conv-BN folding, and counts of FLOPs and memory."""

import importlib
from typing import TYPE_CHECKING, Any

from torchfast import optim as optim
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
from torchfast.fold import (
    FoldReport,
    TrainingFusionReport,
    fuse_conv_and_bn,
    fuse_for_training_,
    fuse_model,
    fuse_pairs_,
)
from torchfast.ops import backend, ema_update_, use_backend

if TYPE_CHECKING:
    from torchfast import compat as compat
    from torchfast import data as data
    from torchfast import graph as graph
    from torchfast import integrations as integrations
    from torchfast import loop as loop
    from torchfast import train as train
    from torchfast.graph import export_graphs
    from torchfast.memory import MemoryReport, count_memory, largest_batch

__version__ = "0.3.0"

__all__ = [
    "FlopMeter",
    "FlopReport",
    "Flops",
    "FoldReport",
    "MemoryReport",
    "ModelEMA",
    "ModelInfo",
    "Profile",
    "RNNFlopMeter",
    "RNNFlops",
    "Throughput",
    "TrainingFusionReport",
    "backend",
    "count_flops",
    "count_memory",
    "ema_update_",
    "export_graphs",
    "fuse_conv_and_bn",
    "fuse_for_training_",
    "fuse_model",
    "fuse_pairs_",
    "largest_batch",
    "model_info",
    "profile",
    "register_flop_rule",
    "rnn_flops",
    "rnn_flops_array",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    """What stands around the core loads on first use."""
    if name in ("compat", "data", "graph", "integrations", "loop", "train"):
        return importlib.import_module(f"torchfast.{name}")
    if name == "export_graphs":
        return importlib.import_module("torchfast.graph").export_graphs
    if name in ("MemoryReport", "count_memory", "largest_batch"):
        return getattr(importlib.import_module("torchfast.memory"), name)
    raise AttributeError(f"module 'torchfast' has no attribute {name!r}")
