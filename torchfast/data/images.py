"""Decodes and checks images and masks, in all common modes, bit depths and orientations."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchfast.common._extras import needing
from torchfast.data.orientation import (
    UPRIGHT,
    orientation_of,
    to_upright,
    untagged_mask_orientation,
)

with needing("data"):
    from PIL import Image

MAX_PIXELS = 1 << 26
Picture = Image.Image
Pixels = np.ndarray[Any, Any]
Sample = tuple[Picture, Pixels | None]


@contextmanager
def errors_prefixed(name: object) -> Iterator[None]:
    """Turns a decoding error into a ValueError that begins with `name`."""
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


class Photo(NamedTuple):
    """An upright RGB image, and the size and EXIF orientation with which it was stored."""

    upright: Picture
    stored_size: tuple[int, int]
    orientation: int


def as_photo(image: Any) -> Photo:
    stored, orientation = _as_rgb(image), orientation_of(image)
    return Photo(to_upright(stored, orientation), stored.size, orientation)


def as_labels(
    mask: Any, photo: Photo, largest: int = 255, mask_orientation: str | None = None
) -> Pixels:
    """Returns a segmentation mask as uint8 (H, W), rotated to align with the upright `photo`.

    Raises for a label above `largest`. `mask_orientation` says whether the mask was drawn on the
    photo's "upright" or "stored" pixels; a mask's own EXIF orientation takes precedence.
    """
    labels, orientation = _as_labels(mask, largest), orientation_of(mask)
    if orientation == UPRIGHT:
        orientation = untagged_mask_orientation(
            labels.shape[::-1], photo.stored_size, photo.orientation, mask_orientation
        )
    if orientation != UPRIGHT:
        labels = np.asarray(to_upright(Image.fromarray(labels), orientation))
    if (found := labels.shape[::-1]) != photo.upright.size:
        problem = "the mask is {}x{}, but its image is {}x{}".format(*found, *photo.upright.size)
        is_turned = {orientation, photo.orientation} != {UPRIGHT}
        raise ValueError(problem + ", after their EXIF orientation" * is_turned)
    return labels


def _as_rgb(image: Any) -> Picture:
    """Converts a PIL image, a uint8 array (H, W[, C]) or a uint8 tensor ([C,] H, W) to RGB."""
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
    if _decoded(image).mode.startswith("I;16"):  # `convert` would clip 16-bit values
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError(f"an image of mode {image.mode} has no known range; save it with 8 bits")
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_labels(mask: Any, largest: int) -> Pixels:
    """Converts a segmentation mask to a uint8 array (H, W), without applying EXIF rotation.

    A palette's indices are the labels. Raises ValueError unless all are from 0 to `largest`.
    """
    if isinstance(mask, Picture) and len(_decoded(mask).getbands()) > 1:
        raise ValueError(f"the mask is in colour ({mask.mode}); it must hold one label per pixel")
    labels = mask.numpy(force=True) if isinstance(mask, Tensor) else np.asarray(mask)
    labels = labels[0] if labels.ndim == 3 and len(labels) == 1 else labels
    if labels.ndim != 2 or labels.dtype.kind not in "bui":
        raise ValueError(f"a mask must be integers of (H, W), not {labels.dtype} of {labels.shape}")
    if not labels.size:
        raise ValueError("the mask has no pixels")
    for label in (labels.max(), labels.min() if labels.dtype.kind == "i" else 0):
        if not 0 <= label <= largest:
            raise ValueError(f"the mask has the label {label}; labels are 0 to {largest}")
    return labels.astype(np.uint8, copy=False)
