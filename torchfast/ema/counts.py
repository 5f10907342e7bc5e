"""The numbers of updates and of skipped updates, kept on the host or on the GPU."""

from collections.abc import Sequence

import torch

from torchfast.ema.schedules import Schedule
from torchfast.ops.ema import progress
from torchfast.ops.ema.progress import BAD_DECAY, SKIPPED, UPDATES
from torchfast.ops.ema.update import Counting


class UpdateCounts:
    """The numbers of an EMA's updates and skipped updates, kept on the host or on the GPU.

    They are Python integers until a kernel first advances them. From then on each is that integer
    plus an offset in the `progress` tensor, and reading it synchronizes. Only the offsets change
    after that, because a captured CUDA graph has the integers built in.
    """

    def __init__(self, updates: int, skipped: int = 0) -> None:
        self.host_updates, self.host_skipped = updates, skipped
        self.on_device = False
        self.progress = torch.empty(0, device="meta")

    def move_to(self, device: torch.device) -> None:
        """Allocates the tensor in which kernels count EMA updates on `device`, keeping the counts.

        This must precede a CUDA graph capture, or each replay would zero the tensor.
        """
        # MPS lacks float64.
        device = torch.device("cpu") if device.type in ("mps", "meta") else device
        if self.progress.device != device:
            self.host_updates, self.host_skipped = self.read()
            self.on_device, self.progress = False, progress.new(device)

    def read(self) -> tuple[int, int]:
        if not self.on_device:
            return self.host_updates, self.host_skipped
        values = self.progress.tolist()
        if values[BAD_DECAY]:
            self.progress[BAD_DECAY].zero_()
            raise ValueError(
                f"the decay must be between 0 and 1, but the schedule left that range after update "
                f"{self.host_updates + int(values[UPDATES])}; the average has not moved since"
            )
        return self.host_updates + int(values[UPDATES]), self.host_skipped + int(values[SKIPPED])

    def count(self, counting: Counting, schedules: Sequence[Schedule]) -> None:
        """Applies one EMA update's change, `counting`, to the counts of updates and skips.

        If the device does the counting, the decay `schedules` are evaluated there too. The fast
        path uses `count_update` of csrc/bindings/device.h instead.
        """
        if counting.clock is None:
            self.write(counting.updates, counting.skipped)
        else:
            progress.advance_(self.progress, counting.clock, schedules, counting.skip)

    def write(self, updates: int, skipped: int) -> None:
        if self.on_device:
            self.progress[UPDATES].fill_(updates - self.host_updates)
            self.progress[SKIPPED].fill_(skipped - self.host_skipped)
        else:
            self.host_updates, self.host_skipped = updates, skipped
