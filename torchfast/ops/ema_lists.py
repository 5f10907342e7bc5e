"""The EMA of two lists that may be anything: checks them, and remembers their plans."""

from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from torchfast.ops import backends, memory
from torchfast.ops.ema import EmaPlan, Track

_REMEMBERED = 16
_plans: dict[bytes, tuple[EmaPlan, list[int]]] = {}  # they hold no tensors


def check_pairs(averages: list[Any], tensors: list[Any]) -> None:
    """The checks that need no memory, and so can run while torch.compile traces."""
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


def update_lists_(
    averages: list[Any], tensors: list[Any], weights: list[float] | Tensor, noise: int = -1
) -> None:
    key = _fingerprint(averages, tensors)
    if (known := _plans.get(key) if key else None) is None:
        known = _plan(averages, tensors)
        if key:
            if len(_plans) >= _REMEMBERED:
                _plans.clear()
            _plans[key] = known
    plan, rest = known
    if rest:  # the twin's own plan would pay off only if it were reused
        EmaPlan([], [Track(tensors[i], (averages[i],), salt=i) for i in rest]).update(
            weights, noise
        )
    plan.update(weights, noise)
    if plan.native:
        increment_version(averages)


def _plan(averages: list[Any], tensors: list[Any]) -> tuple[EmaPlan, list[int]]:
    """A plan for the pairs that the kernels take, and the positions of the others."""
    check_pairs(averages, tensors)
    plan = EmaPlan(*_split_by_overlap(_distinct_tracks(averages, tensors)))
    return plan, [track.salt for track in plan.take_rest()]


def _fingerprint(averages: list[Any], tensors: list[Any]) -> bytes | None:
    kernels = backends.inspector()
    if kernels is None or len(averages) != len(tensors):
        return None
    return kernels.fingerprint(averages + tensors)


def _distinct_tracks(averages: list[Tensor], tensors: list[Tensor]) -> list[Track]:
    """A pair that is given twice, as tied weights are in a state_dict, counts once."""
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
    """Tracks that can run at once, and those that share written memory and must run in order."""
    count = len(tracks)
    tensors = [track.averages[0] for track in tracks] + [track.source for track in tracks]
    tangled = {
        i % count for group in memory.overlapping(tensors) if group[0] < count for i in group
    }
    apart = [track for i, track in enumerate(tracks) if i not in tangled]
    return apart, [tracks[i] for i in sorted(tangled)]
