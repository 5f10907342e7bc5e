"""Folding BatchNorms into the layers beside them."""

from torchfast.fold.pairs import fuse_conv_and_bn, fuse_pairs_

__all__ = ["fuse_conv_and_bn", "fuse_pairs_"]
