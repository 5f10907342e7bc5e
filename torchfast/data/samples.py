"""The dataset that a DataLoader worker runs: it decodes and transforms one batch at a time."""

from typing import Protocol

import numpy as np
import torch

from torchfast.data.images import Sample
from torchfast.data.loader import Batch, Request
from torchfast.data.transforms import EvalTransform, TrainTransform, cv2


class Source(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...


class Samples:
    def __init__(
        self, source: Source, transform: TrainTransform | EvalTransform, seed: int
    ) -> None:
        self._source, self._transform, self._seed = source, transform, seed

    def __len__(self) -> int:
        return len(self._source)

    @staticmethod
    def prepare_worker(index: int) -> None:
        cv2.setNumThreads(0)

    def __getitem__(self, request: Request) -> Batch:
        epoch, indices = request
        # The final 1 keeps these seeds distinct from the one that shuffles the epoch.
        pairs = [
            self._transform(*self._source[i], np.random.default_rng([self._seed, epoch, i, 1]))
            for i in indices
        ]
        masks = [mask for _, mask in pairs if mask is not None]
        images = torch.stack([image.permute(1, 2, 0) for image, _ in pairs]).contiguous()
        return images, torch.stack(masks) if masks else None
