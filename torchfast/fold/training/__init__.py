"""Fusing convs, BatchNorms and activations during training. docs/architecture.md has the design."""

from torchfast.fold.training.model import fuse_for_training_
from torchfast.fold.training.report import TrainingFusionReport

__all__ = ["TrainingFusionReport", "fuse_for_training_"]
