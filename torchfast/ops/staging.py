"""Brings weights to the device of their averages, where the kernels can read them."""

import torch
from torch import Tensor

from torchfast.ops import backends
from torchfast.ops.ema import Track
from torchfast.ops.memory import is_plain


def is_elsewhere(track: Track) -> bool:
    return track.source.device != track.averages[0].device


class Staging:
    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._senders: set[torch.device] = set()

    def near(self, track: Track) -> Track:
        """The track, with a stand-in for a source that is on another device."""
        source, device = track.source, track.averages[0].device
        if not (is_elsewhere(track) and is_plain(source)):
            return track
        pinned = source.is_cuda and device.type == "cpu"
        with torch.inference_mode(False):
            stand_in = torch.empty_like(source, device=device, pin_memory=pinned)
        self._pairs.append((stand_in, source))
        if pinned:
            self._senders.add(source.device)
        return track._replace(source=stand_in)

    def fetch(self) -> None:
        if any(map(backends.capturing, self._senders)):
            raise RuntimeError("an average on the CPU cannot be updated inside a CUDA graph")
        for stand_in, source in self._pairs:
            stand_in.copy_(source, non_blocking=source.device in self._senders)
        for device in self._senders:
            torch.cuda.current_stream(device).synchronize()
