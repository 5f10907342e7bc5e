"""Folding BatchNorms into the layers beside them."""

from torchfast.fold.model import fuse_model
from torchfast.fold.pairs import fuse_conv_and_bn, fuse_pairs_
from torchfast.fold.report import FoldReport
from torchfast.fold.training import TrainingFusionReport, fuse_for_training_

__all__ = [
    "FoldReport",
    "TrainingFusionReport",
    "fuse_conv_and_bn",
    "fuse_for_training_",
    "fuse_model",
    "fuse_pairs_",
]
