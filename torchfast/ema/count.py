"""The number of updates, which the replays of a CUDA graph advance without running any Python."""

import torch
from torch import Tensor


class UpdateCount:
    """A plain integer until an update is captured; then that integer plus an offset on the device.

    The integer is baked into the graph. The offset must exist before the capture, or else each
    replay would set it to zero again.
    """

    def __init__(self, value: int) -> None:
        self._base, self._captured = value, False
        self._offset = torch.empty(0, device="meta")

    def reserve(self, device: torch.device) -> None:
        if not self._captured and self._offset.device != device and device.type != "mps":
            with torch.inference_mode(False):
                self._offset = torch.zeros((), dtype=torch.float64, device=device)

    def get(self) -> int:
        return self._base + int(self._offset) if self._captured else self._base

    def set(self, value: int) -> None:
        if self._captured:
            self._offset.fill_(value - self._base)
        else:
            self._base = value

    def advance_in_graph(self) -> Tensor:
        self._captured = True
        return self._offset.add_(1) + self._base

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return UpdateCount, (self.get(),)
