"""Lets torch.optim.swa_utils.AveragedModel use the EMA kernels."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torchfast.ema.schedules import Schedule
from torchfast.ema.timing import as_schedule, decay_at
from torchfast.ops.ema.blend import EmaStep
from torchfast.ops.ema.lists import update_lists_


def multi_avg_fn(
    decay: float | Schedule = 0.999,
) -> Callable[[Sequence[Tensor], Sequence[Tensor], Tensor | int], None]:
    """Makes an update function for `torch.optim.swa_utils.AveragedModel` from the EMA kernels.

        averaged = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=multi_avg_fn(0.999))
        averaged.update_parameters(model)

    Args:
        decay: A constant decay, or a schedule.

    Returns:
        The function to pass as `multi_avg_fn`.
    """
    return partial(_average, as_schedule(decay))


@torch.no_grad()
def _average(
    schedule: Schedule, averages: Sequence[Tensor], tensors: Sequence[Tensor], done: Tensor | int
) -> None:
    """Moves `averages` towards `tensors` in place, with the decay `schedule(done + 1)`.

    `done` is the number of earlier updates, and integer tensors are copied. AveragedModel calls
    this once for each device and dtype.
    """
    if averages and (averages[0].is_floating_point() or averages[0].is_complex()):
        n = int(done) + 1
        update_lists_(list(averages), list(tensors), EmaStep([1 - decay_at(schedule, n)], n))
    else:
        for average, tensor in zip(averages, tensors, strict=True):
            average.copy_(tensor)
