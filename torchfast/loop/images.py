"""Rescaling of a batch, as test-time augmentation needs."""

import math

from torch import Tensor
from torch.nn import functional as F

from torchfast.common import _checks

_GREY = 0.447  # the mean of ImageNet


def scale_images(
    images: Tensor, ratio: float, *, same_shape: bool = False, multiple: int = 32
) -> Tensor:
    """Resizes a batch bilinearly, and pads it with grey (0.447) on the right and at the bottom.

        smaller = scale_images(torch.rand(2, 3, 64, 64), 0.4)  # 25x25, padded to 32x32

    Args:
        images: Floating-point images of shape (N, C, H, W).
        ratio: The factor for the height and the width.
        same_shape: Pad or crop the result to the original height and width.
        multiple: Without `same_shape`, each side is padded to a multiple of this.

    Returns:
        The new batch, or `images` itself if `ratio` is 1.
    """
    ratio, multiple = _checks.real("ratio", ratio), _checks.integer("the multiple", multiple, 1)
    if images.ndim != 4 or not images.is_floating_point():
        raise ValueError(
            f"images must be floats of (N, C, H, W), not {images.dtype} of {tuple(images.shape)}"
        )
    if ratio == 1:
        return images
    old = images.shape[2:]
    height, width = scaled = [int(side * ratio) for side in old]
    if 0 in scaled:
        raise ValueError(f"a ratio of {ratio} leaves nothing of {old[0]}x{old[1]} pixels")
    full = old if same_shape else [multiple * math.ceil(side * ratio / multiple) for side in old]
    resized = F.interpolate(images, scaled, mode="bilinear")
    return F.pad(resized, (0, full[1] - width, 0, full[0] - height), value=_GREY)
