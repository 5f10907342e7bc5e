"""Transforms of an image together with its mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfast.common import _checks
from torchfast.data import colour
from torchfast.data.colour import cv2
from torchfast.data.geometry import Window, choose_window, labels_in, pixels_in, with_shorter_side
from torchfast.data.images import Pixels, as_labels, as_photo
from torchfast.data.sizes import Sizes

Pair = tuple[Tensor, Tensor | None]
_FILL = 123, 116, 103


@dataclass(frozen=True, kw_only=True)
class TrainTransform(Sizes):
    """Augments an image and its mask: random resize, crop, flip, colour jitter and padding.

        transform = TrainTransform(base_size=64, final_size=64)
        image, mask = transform(np.zeros((50, 70, 3), np.uint8), np.ones((50, 70), np.uint8))

    Args:
        base_size: The image is resized to a square of this side times a random scale.
        min_resize_scale: The smallest such scale.
        max_resize_scale: The largest such scale.
        final_size: The side to which the square is then cropped or padded.
        flip: The probability of a horizontal flip.
        jitter: The probability of each change: brightness, contrast, saturation and hue.
    """

    flip: float = 0.5
    jitter: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.real("flip", self.flip, 0, 1)
        _checks.real("jitter", self.jitter, 0, 1)

    def __call__(
        self, image: Any, mask: Any = None, random: np.random.Generator | None = None
    ) -> Pair:
        """Transforms one sample.

        Args:
            image: A PIL image, a uint8 array (H, W[, C]) or a uint8 tensor ([C,] H, W). A PIL image
                with an EXIF orientation is turned upright first.
            mask: Integer labels from 0 to 255, as a PIL image, an array or a tensor of (H, W).
            random: The generator to draw from. By default one is seeded from torch's global
                generator, which differs in each DataLoader worker.

        Returns:
            uint8 tensors of (3, S, S) and (S, S), where S is `final_size`. The second is None if no
            mask was given.
        """
        random = random or np.random.default_rng(int(torch.randint(1 << 62, (), device="cpu")))
        if not isinstance(random, np.random.Generator):
            raise TypeError("random must be a numpy Generator, such as np.random.default_rng(seed)")
        photo = as_photo(image)
        size = int(self.base_size * random.uniform(self.min_resize_scale, self.max_resize_scale))
        labels = None if mask is None else as_labels(mask, photo)
        window, labels = choose_window(labels, size, min(size, self.final_size), random)
        pixels = pixels_in(photo.upright, window)
        if random.random() < self.flip:
            cv2.flip(pixels, 1, pixels)
            labels = None if labels is None else cv2.flip(labels, 1)
        for step_, amount in self._colour_steps(random):
            step_(pixels, amount)
        return _padded(pixels, labels, self.final_size)

    def _colour_steps(self, random: np.random.Generator) -> list[tuple[Callable[..., None], float]]:
        steps = [
            (colour.brightness_, 1 + random.uniform(-32 / 255, 32 / 255)),
            (colour.saturation_, random.uniform(0.5, 1.5)),
            (colour.hue_, random.uniform(-18 / 255, 18 / 255)),
        ]
        steps.insert(
            1 if random.random() < 0.5 else 3, (colour.contrast_, random.uniform(0.5, 1.5))
        )
        return [step for step in steps if random.random() < self.jitter]


@dataclass(frozen=True)
class EvalTransform:
    """Resizes an image and its mask without augmentation: to a square, or keeping the aspect.

        image, mask = EvalTransform(64)(np.zeros((50, 70, 3), np.uint8))

    Args:
        final_size: The side of the square.
        keep_aspect: Give that length to the image's shorter side instead, unless the longer would
            exceed four times as much, and leave the mask at its own size.
    """

    final_size: int = 512
    keep_aspect: bool = False

    def __post_init__(self) -> None:
        Sizes(final_size=self.final_size)

    def __call__(self, image: Any, mask: Any = None, random: object = None) -> Pair:
        """Resizes one sample: the image bilinearly, and the mask by nearest neighbour.

        Args:
            image: A PIL image, an array or a tensor, as `TrainTransform` takes it.
            mask: Its labels, as `TrainTransform` takes them.
            random: Ignored. It is accepted so that both transforms can be called alike.

        Returns:
            uint8 tensors of (3, S, S) and (S, S), unless the aspect is kept. The second is None if
            no mask was given.
        """
        photo, whole = as_photo(image), Window(self.final_size, 0, 0, self.final_size)
        if self.keep_aspect:
            own = None if mask is None else torch.from_numpy(np.array(as_labels(mask, photo)))
            return with_shorter_side(photo.upright, self.final_size), own
        labels = None if mask is None else labels_in(as_labels(mask, photo), whole)
        return _padded(pixels_in(photo.upright, whole), labels, self.final_size)


def _padded(pixels: Pixels, labels: Pixels | None, size: int) -> Pair:
    before = (size - len(pixels)) // 2
    after = size - len(pixels) - before

    def pad(array: Pixels, fill: Any) -> Tensor:
        if after:
            array = cv2.copyMakeBorder(array, *(before, after) * 2, cv2.BORDER_CONSTANT, value=fill)
        return torch.from_numpy(array)

    return pad(pixels, _FILL).permute(2, 0, 1), None if labels is None else pad(labels, 0)
