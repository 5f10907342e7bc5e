"""Folding BatchNorms into the layers beside them."""

from torchfast.fold.model import fuse_model
from torchfast.fold.pairs import fuse_conv_and_bn, fuse_pairs_
from torchfast.fold.report import FoldReport

__all__ = ["FoldReport", "fuse_conv_and_bn", "fuse_model", "fuse_pairs_"]
