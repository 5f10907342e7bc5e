"""The EMA of two arbitrary lists of tensors, of which nothing is cached from call to call."""

from typing import Any

from torch import Tensor

from torchfast.ops import backends, memory
from torchfast.ops.ema.blend import EmaStep, Track, blend_track_


def check_pairs(averages: list[Any], tensors: list[Any]) -> None:
    """Raises unless each EMA tensor and its entry in `tensors` are floats or complex, of one shape.

    It reads no tensor data, so it can run while `torch.compile` traces.
    """
    if len(averages) != len(tensors):
        raise ValueError(f"there are {len(averages)} averages for {len(tensors)} tensors")
    for i, (average, tensor) in enumerate(zip(averages, tensors, strict=True)):
        for name, value in ((f"averages[{i}]", average), (f"tensors[{i}]", tensor)):
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
            if not (value.is_floating_point() or value.is_complex()):
                raise TypeError(f"{name} is {value.dtype}; only floating point can be averaged")
        if tensor.is_complex() and not average.is_complex():
            raise TypeError(f"tensors[{i}] is complex, but averages[{i}] is {average.dtype}")
        if average.shape != tensor.shape:
            raise ValueError(
                f"averages[{i}] has shape {tuple(average.shape)}, "
                f"but tensors[{i}] has {tuple(tensor.shape)}"
            )
        if average.is_meta != tensor.is_meta:
            raise ValueError(
                f"averages[{i}] is on {average.device}, tensors[{i}] on {tensor.device}"
            )


def update_lists_(averages: list[Any], tensors: list[Any], step: EmaStep) -> None:
    """Moves each tensor of `averages` towards its entry in `tensors`, by the weight in `step`.

    It takes one native call if possible, and else one per device, or goes pair by pair.
    """
    if averages and len(averages) == len(tensors) and isinstance(averages[0], Tensor):
        device = averages[0].device
        kernels = backends.kernels(device)
        if kernels and not kernels.update_lists(averages, tensors, step.on(device), True):
            return
    check_pairs(averages, tensors)
    apart, in_order = _split_by_overlap(_distinct_tracks(averages, tensors))
    for device in dict.fromkeys(track.averages[0].device for track in apart):
        group = {track.salt: track for track in apart if track.averages[0].device == device}
        if kernels := backends.kernels(device):
            # The pairs keep their positions, because those select their rounding noise.
            sources = [tensor if i in group else None for i, tensor in enumerate(tensors)]
            rest = kernels.update_lists(averages, sources, step.on(device), False)
            group = {i: group[i] for i in rest if i in group}
        in_order += group.values()
    with memory.writing(any(track.averages[0].is_inference() for track in in_order)):
        for track in in_order:
            blend_track_(track, step)


def _distinct_tracks(averages: list[Tensor], tensors: list[Tensor]) -> list[Track]:
    """Returns a `Track` for each distinct (average, tensor) pair, so tied weights update once.

    It raises for a tensor that cannot be read, and for an expanded average.
    """
    tracks: dict[object, Track] = {}
    for i, (average, tensor) in enumerate(zip(averages, tensors, strict=True)):
        memory.require_readable(average, f"averages[{i}]")
        memory.require_readable(tensor, f"tensors[{i}]")
        if memory.overlaps_itself(average):
            raise ValueError(f"averages[{i}] is expanded: its elements share memory. Clone it")
        pair = memory.identity(average), memory.identity(tensor)
        tracks.setdefault(pair, Track(tensor, (average,), salt=i))
    return list(tracks.values())


def _split_by_overlap(tracks: list[Track]) -> tuple[list[Track], list[Track]]:
    """Splits (average, model tensor) pairs into two lists: independent ones, and overlapping ones.

    The first can be updated in parallel. In the second, an average may share memory with another
    tensor, so the pairs must be updated in order.
    """
    count = len(tracks)
    tensors = [track.averages[0] for track in tracks] + [track.source for track in tracks]
    overlapping = {
        i % count for group in memory.overlapping(tensors) if group[0] < count for i in group
    }
    apart = [track for i, track in enumerate(tracks) if i not in overlapping]
    return apart, [tracks[i] for i in sorted(overlapping)]
