"""Resizes an image or mask to a square and crops it, resampling only the cropped window."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from torchfast.data.colour import cv2
from torchfast.data.images import Image, Picture, Pixels

_TRIES, _LARGEST_SHARE = 10, 0.75


class Window(NamedTuple):
    size: int  # the side of the whole resized square
    left: int
    top: int
    side: int


def choose_window(
    labels: Pixels | None, size: int, side: int, random: np.random.Generator
) -> tuple[Window, Pixels | None]:
    """Draws a random square crop, of side `side`, of an image that is resized to `size` x `size`.

    It makes up to 10 tries for a crop in which no class has 75% or more of the labelled pixels, and
    otherwise uses the last. Returns the crop's `Window`, and its part of the mask `labels`, if any.
    """
    for left, top in random.integers(size - side + 1, size=(_TRIES, 2)).tolist():
        window = Window(size, left, top, side)
        inside = None if labels is None else labels_in(labels, window)
        if inside is None or size == side:
            break
        counts = cv2.calcHist([inside], [0], None, [256], [0, 256])[1:]
        if counts.max() < _LARGEST_SHARE * counts.sum():  # this implies at least two classes
            break
    return window, inside


def labels_in(labels: Pixels, window: Window) -> Pixels:
    def nearest(length: int, start: int) -> Pixels:
        """Returns the nearest source index of each pixel of the crop along one axis.

        The source has `length` pixels, and the crop begins at `start` after resizing. The positions
        are summed step by step as in Pillow, so that ties round alike.
        """
        steps = np.full(start + window.side, length / window.size)
        steps[0] /= 2
        return steps.cumsum()[start:].astype(np.intp)

    rows, columns = map(nearest, labels.shape, (window.top, window.left))
    return labels[rows[0] : rows[-1] + 1].take(columns, 1).take(rows - rows[0], 0)


def pixels_in(image: Picture, window: Window) -> Pixels:
    """Returns the pixels of the crop `window` of `image`, as if resized to a square first.

    Only the crop is resampled, bilinearly with antialiasing. OpenCV or torch does that where it
    can, and Pillow is the slower, general fallback.
    """
    size, left, top, side = window
    (width, height), across, down = image.size, image.width / size, image.height / size
    box = x, y, right, bottom = (
        left * across,
        top * down,
        min((left + side) * across, width),
        min((top + side) * down, height),
    )
    if size >= max(width, height):  # enlarging needs no antialiasing
        x0, y0 = max(int(x) - 1, 0), max(int(y) - 1, 0)
        part = image.crop((x0, y0, min(int(right) + 2, width), min(int(bottom) + 2, height)))
        source = [[across, 0, x - x0 + (across - 1) / 2], [0, down, y - y0 + (down - 1) / 2]]
        flags, edge = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
        return cv2.warpAffine(np.asarray(part), np.array(source), (side, side), None, flags, edge)
    if side == size:
        whole = torch.from_numpy(np.array(image)).unsqueeze(0).permute(0, 3, 1, 2)
        resized = F.interpolate(whole, (size, size), mode="bilinear", antialias=True)
        return resized[0].permute(1, 2, 0).contiguous().numpy()
    return np.array(image.resize((side, side), Image.Resampling.BILINEAR, box))


def with_shorter_side(image: Picture, side: int) -> torch.Tensor:
    """Resizes the shorter side to `side` as mmsegmentation does: bilinear, without antialiasing."""
    scale = min(side / min(image.size), 4 * side / max(image.size))
    width, height = (max(1, int(length * scale + 0.5)) for length in image.size)
    return torch.from_numpy(cv2.resize(np.asarray(image), (width, height))).permute(2, 0, 1)
