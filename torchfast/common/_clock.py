"""Wall time that includes the accelerator's work."""

import time

import torch


def now(device: torch.device | None = None) -> float:
    """Returns `perf_counter()` after synchronizing `device`, or the current GPU if in use."""
    if device is not None and device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)
    elif device is None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
