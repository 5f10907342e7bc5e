"""Streams, events and pinned memory of one CUDA device. The tests emulate this class."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Streams:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pinned_like(self, tensor: Tensor) -> Tensor:
        """Uninitialised host memory that the device's kernels can read and write."""
        return torch.empty_like(tensor, device="cpu", pin_memory=True)

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor.is_pinned()

    @functools.cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @contextmanager
    def on_side_stream(self) -> Iterator[None]:
        """Runs the block on a side stream, after all work now queued on the current stream."""
        self._side_stream.wait_stream(torch.cuda.current_stream(self.device))
        # Without the device guard, `stream` would select the caller's GPU on exit, and create a
        # context there.
        with torch.cuda.device(self.device), torch.cuda.stream(self._side_stream):
            yield

    def record_event(self) -> torch.cuda.Event:
        return torch.cuda.current_stream(self.device).record_event()

    def wait_event(self, event: torch.cuda.Event) -> None:
        """Makes the current stream wait for `event`, without blocking the host."""
        torch.cuda.current_stream(self.device).wait_event(event)
