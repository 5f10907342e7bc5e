"""Samples that need no files: squares whose colour tells their class, so a model can learn them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfast.data import ade20k
from torchfast.data.loader import Batch, Request

_SQUARES, _NOISE = 4, 16


class Synthetic:
    """A pool of generated samples. It is made on the CPU, and `keep_on` caches it on a device."""

    _on_device: tuple[Tensor, Tensor] | None = None

    def __init__(self, split: str, pool: int, size: int, seed: int) -> None:
        self._count, self._has_masks = ade20k.SAMPLES[split], split != "test"
        colours = np.random.default_rng(seed).integers(
            0, 256 - _NOISE, (ade20k.CLASSES + 1, 3), np.uint8
        )
        random = np.random.default_rng([seed, self._count])
        shape = min(pool, self._count), _SQUARES, _SQUARES
        squares = random.integers(1, ade20k.CLASSES + 1, shape, np.uint8)
        places = np.arange(size) * _SQUARES // size
        masks, images = (x.take(places, 2).take(places, 1) for x in (squares, colours[squares]))
        images += random.integers(0, _NOISE, images.shape, np.uint8)
        self._images, self._masks = torch.from_numpy(images), torch.from_numpy(masks)

    def keep_on(self, device: torch.device) -> None:
        if self._on_device is None or self._on_device[0].device != device:
            self._on_device = self._images.to(device), self._masks.to(device)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the copy on the device, since another process may use another GPU."""
        return vars(self) | {"_on_device": None}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, request: Request) -> Batch:
        images, masks = self._on_device or (self._images, self._masks)
        chosen = [index % len(images) for index in request[1]]
        return images[chosen], masks[chosen] if self._has_masks else None
