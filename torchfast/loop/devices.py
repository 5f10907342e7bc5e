"""Chooses a device without setting environment variables such as CUDA_VISIBLE_DEVICES."""

import logging
import time

import torch

from torchfast.common import _checks, _clock, _ranks

log = logging.getLogger(__name__)


def select_device(
    device: str | int | torch.device | None = "", batch_size: int = 0
) -> torch.device:
    """Returns the device that this process should use, or raises ValueError if it is missing.

        model.to(select_device("cpu"))

    Args:
        device: "cpu", "mps", a GPU such as 0 or "cuda:1", or a list such as "0,1". "" and None mean
            a GPU if there is one, and otherwise the CPU. The processes of `torchrun` take the
            listed GPUs in turn, and a single process takes the first.
        batch_size: If positive, it must be divisible by the number of GPUs listed.

    Returns:
        The `torch.device`.
    """
    chosen = device_of_rank(device, _ranks.local_rank())
    gpus = len(listed_gpus(device)) if chosen.type == "cuda" else 1
    if gpus > 1 and _checks.integer("batch_size", batch_size, -1) > 0 and batch_size % gpus:
        raise ValueError(f"a batch of {batch_size} does not divide between {gpus} GPUs")
    log.info("torch %s on %s", torch.__version__, chosen)
    return chosen


def device_of_rank(device: str | int | torch.device | None, local_rank: int) -> torch.device:
    """Returns the device that `select_device` chooses for `local_rank` on this machine."""
    text = str(device).strip().lower()
    if text in ("", "none"):
        text = "cuda" if torch.cuda.is_available() else "cpu"
    if text in ("mps", "mps:0") and not torch.backends.mps.is_available():
        raise ValueError("the device mps is not available here; choose cpu")
    if text in ("cpu", "cpu:0", "mps", "mps:0"):
        return torch.device(text[:3])
    listed = listed_gpus(text)
    return _ranks.gpu_of(local_rank, None if text == "cuda" else listed)


def listed_gpus(device: str | int | torch.device | None) -> list[int]:
    """The indices of the GPUs that `device` names. A bare "cuda" names this process's GPU."""
    text, count = str(device).strip().lower(), torch.cuda.device_count()
    names = [name.strip().removeprefix("cuda:") for name in text.strip("[](),").split(",")]
    if text in ("", "none", "cuda"):
        names = [str(_ranks.gpu_of(_ranks.local_rank()).index)]
    if not all(name.isdecimal() for name in names):
        raise ValueError(f"the device {text!r} must read like cpu, mps, 0, cuda:1 or 0,1")
    indices = [int(name) for name in names]
    if len(set(indices)) < len(indices):
        raise ValueError(f"the device {text!r} names a GPU twice")
    if max(indices) >= count:
        raise ValueError(f"there is no cuda:{max(indices)}: torch sees {count} GPUs here")
    return indices


def synchronized_time() -> float:
    """Reads the clock after the current GPU, if one is in use, has finished its queued work.

        start = synchronized_time()
        model(images)
        seconds = synchronized_time() - start

    Returns:
        The value of `time.time()`, in seconds.
    """
    _clock.now()
    return time.time()
