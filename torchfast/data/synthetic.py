"""Samples that need no files: squares whose colour tells their class, so a model can learn them."""

import numpy as np
import torch

from torchfast.data import ade20k
from torchfast.data.loader import Batch, Request

_SQUARES, _NOISE = 4, 16


class Synthetic:
    def __init__(self, split: str, pool: int, size: int, seed: int, device: torch.device) -> None:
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
        self._images, self._masks = (torch.from_numpy(x).to(device) for x in (images, masks))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, request: Request) -> Batch:
        chosen = [index % len(self._images) for index in request[1]]
        return self._images[chosen], self._masks[chosen] if self._has_masks else None
