"""Decodes and checks images and masks, as people really save them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from torchfast._extras import needing

with needing("data"):
    from PIL import Image

MAX_PIXELS = 1 << 26
Picture = Image.Image
Pixels = np.ndarray[Any, Any]
Sample = tuple[Picture, Pixels | None]


@contextmanager
def naming(name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, IndexError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{name}: {error}") from None


def _decoded(picture: Picture) -> Picture:
    width, height = picture.size
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it has {width}x{height} pixels; the limit is {MAX_PIXELS:,}")
    picture.load()
    return picture


def as_rgb(image: Any) -> Picture:
    """From a PIL image of any mode, a uint8 array (H, W[, C]), or a uint8 tensor ([C,] H, W)."""
    if isinstance(image, Tensor):
        image = (image.movedim(0, -1) if image.ndim == 3 else image).numpy(force=True)
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim not in (2, 3) or image.shape[2:] > (4,):
            raise ValueError(
                f"an image must be uint8 with 1 to 4 channels, not {image.dtype} of {image.shape}"
            )
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    if not isinstance(image, Picture):
        raise TypeError(f"expected a PIL image, an array or a tensor, not {type(image).__name__}")
    if _decoded(image).mode.startswith("I;16"):  # which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError(f"an image of mode {image.mode} has no known range; save it with 8 bits")
    return image if image.mode == "RGB" else image.convert("RGB")


def as_labels(mask: Any, size: tuple[int, int], largest: int = 255) -> Pixels:
    """uint8 (H, W). A palette's indices are labels, whatever their colours."""
    if isinstance(mask, Picture) and len(_decoded(mask).getbands()) > 1:
        raise ValueError(f"the mask is in colour ({mask.mode}); it must hold one label per pixel")
    labels = mask.numpy(force=True) if isinstance(mask, Tensor) else np.asarray(mask)
    labels = labels[0] if labels.ndim == 3 and len(labels) == 1 else labels
    if labels.ndim != 2 or labels.dtype.kind not in "bui":
        raise ValueError(f"a mask must be integers of (H, W), not {labels.dtype} of {labels.shape}")
    if (found := labels.shape[::-1]) != size:
        raise ValueError("the mask is {}x{}, but its image is {}x{}".format(*found, *size))
    for label in (labels.max(), labels.min() if labels.dtype.kind == "i" else 0):
        if not 0 <= label <= largest:
            raise ValueError(f"the mask has the label {label}; labels are 0 to {largest}")
    return labels.astype(np.uint8, copy=False)
