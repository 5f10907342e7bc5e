"""The fallback for offloaded averages: copies the weights to their device and synchronises."""

import torch
from torch import Tensor

from torchfast.ops.ema.blend import Track
from torchfast.ops.memory import is_plain


def is_elsewhere(source: Tensor, average: Tensor) -> bool:
    return source.device != average.device


class Staging:
    """Holds copies of a model's tensors on the device of their EMA, if that is another device.

    `fetch` refreshes the copies before an EMA update.
    """

    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._source_gpus: set[torch.device] = set()

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def near(self, track: Track) -> Track:
        """Returns `track`, a model's tensor and its averages, with all on the averages' device.

        A model's tensor on another device is replaced by a buffer, which `fetch` fills.
        """
        source, device = track.source, track.averages[0].device
        if not (is_elsewhere(source, track.averages[0]) and is_plain(source)):
            return track
        pinned = source.is_cuda and device.type == "cpu"
        with torch.inference_mode(False):
            staged = torch.empty_like(source, device=device, pin_memory=pinned)
        self._pairs.append((staged, source))
        if pinned:
            self._source_gpus.add(source.device)
        return track._replace(source=staged)

    def fetch(self) -> None:
        for staged, source in self._pairs:
            staged.copy_(source, non_blocking=source.device in self._source_gpus)
        for device in self._source_gpus:
            torch.cuda.current_stream(device).synchronize()
