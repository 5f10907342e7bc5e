"""The real peak of torch's allocator: from its profiler on the CPU, and its statistics on CUDA."""

import gc
from itertools import accumulate

import torch
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile, record_function


def steady_peak(make_step, device="cpu"):
    """The most bytes that are allocated during the third call of the step that `make_step()` makes.

    All that `make_step` allocates counts, and nothing that existed before.
    """
    if torch.device(device).type == "cuda":
        return _steady_peak_on_cuda(make_step, device)

    gc.freeze()  # older garbage is then not freed during the measurement
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            (step := make_step())(), step()
            gc.collect()
            with record_function("steady step"):
                step()
    finally:
        gc.unfreeze()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == "steady step")
    changes = [event for event in events if event.name() == "[memory]"]
    before = sum(event.nbytes() for event in changes if event.start_ns() < start)
    during = (event.nbytes() for event in changes if event.start_ns() >= start)
    return max(accumulate(during, initial=before))


def _steady_peak_on_cuda(make_step, device):
    """Leaves out the workspaces of cuBLAS and cuDNN, as `count_memory` does."""
    # cuBLAS and cuBLASLt keep a workspace for each thread and stream from their first call on, and
    # autograd has a thread of its own. A rehearsal puts all such memory into the baseline.
    (step := make_step())(), step()
    del step
    gc.collect()
    before = _requested_bytes(device, "current")
    (step := make_step())(), step()
    gc.collect()
    with _PeakWithoutConvolutionWorkspaces(device) as meter:
        step()
    return meter.peak - before


def _requested_bytes(device, statistic):
    """`memory_allocated` counts whole cached blocks, each up to 1 MiB larger than its tensor."""
    return torch.cuda.memory_stats(device)[f"requested_bytes.all.{statistic}"]


class _PeakWithoutConvolutionWorkspaces(TorchFunctionMode):
    """cuDNN allocates a workspace in each call, so a convolution counts only with its results.

    A dispatch mode would raise the peak, since under one autograd sums no gradients in place.
    """

    def __init__(self, device):
        super().__init__()
        self.device, self.peak = device, 0

    def __enter__(self):
        self._resume()
        return super().__enter__()

    def __exit__(self, *error):
        self._pause()
        return super().__exit__(*error)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in (torch.conv1d, torch.conv2d, torch.conv3d):
            return func(*args, **(kwargs or {}))
        self._pause()
        result = func(*args, **(kwargs or {}))
        self._resume()
        if result.grad_fn:
            result.grad_fn.register_prehook(self._pause)
            result.grad_fn.register_hook(self._resume)
        return result

    def _pause(self, *_):
        self.peak = max(self.peak, _requested_bytes(self.device, "peak"))

    def _resume(self, *_):
        torch.cuda.reset_peak_memory_stats(self.device)
