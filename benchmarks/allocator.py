"""The real peak of torch's allocator, as its profiler records it on the CPU."""

import gc
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile, record_function


def steady_peak(make_step, device="cpu"):
    """The most bytes that are allocated during the third call of the step that `make_step()` makes.

    All that `make_step` allocates counts, and nothing that existed before.
    """
    gc.collect()
    if torch.device(device).type == "cuda":
        before = torch.cuda.memory_allocated(device)
        (step := make_step())(), step()
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        (step := make_step())(), step()
        gc.collect()
        with record_function("steady step"):
            step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == "steady step")
    changes = [event for event in events if event.name() == "[memory]"]
    before = sum(event.nbytes() for event in changes if event.start_ns() < start)
    during = (event.nbytes() for event in changes if event.start_ns() >= start)
    return max(accumulate(during, initial=before))
