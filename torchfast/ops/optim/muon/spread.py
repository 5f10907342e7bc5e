"""Which ranks share the work on a parameter, and which part of its matrices each of them holds."""

import math
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchfast.common import _sharding
from torchfast.ops.optim.rules.muon import MatrixOptions

Box = tuple[slice, ...]  # a rank's range along each axis of the matrices

_joint_groups = weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]()  # of each world


class Spread(NamedTuple):
    group: Any
    rank: int
    ranks: int
    device_type: str | None = None  # on which the group communicates, if that is known
    sizes: tuple[int, ...] = ()  # of the whole matrices' axes
    boxes: tuple[Box, ...] = ()  # of each rank; empty if each has the whole


def part_in(whole: torch.Tensor, box: Box) -> torch.Tensor:
    return whole[(slice(None),) * (whole.ndim - len(box)) + box]


def spread_of(parameter: Any, options: MatrixOptions, name: str) -> Spread | None:
    """Returns which ranks share Muon's work on a parameter, and which block of it each holds.

    It returns None if this rank works alone, as on its own experts of a stacked weight. For an
    unsupported DTensor placement, a ValueError cites the parameter by `name`.
    """
    if not _sharding.is_sharded(parameter):
        is_shared = options.distributed and dist.is_initialized()
        return (
            Spread(dist.group.WORLD, dist.get_rank(), dist.get_world_size()) if is_shared else None
        )
    mesh, first = parameter.device_mesh, options.stack_axes(parameter.ndim)
    cuts = {
        axis: placement
        for axis, placement in enumerate(parameter.placements)
        if not placement.is_replicate() and mesh.size(axis) > 1
        if getattr(placement, "dim", math.inf) >= first
    }
    if not cuts:
        return None
    here = mesh.get_coordinate()
    members = mesh.mesh[tuple(slice(None) if a in cuts else here[a] for a in range(mesh.ndim))]
    group = mesh.get_group(*cuts) if len(cuts) == 1 else _joint_group(members.flatten().tolist())

    def box_of(rank: int) -> Box:
        [place] = (members == rank).nonzero().tolist()
        chunks = zip(cuts.values(), place, members.shape, strict=True)
        # FSDP2's strided placement cuts what tensor parallelism has left, and so comes last.
        ordered = sorted(chunks, key=lambda chunk: hasattr(chunk[0], "split_factor"))
        return _box(parameter.shape, [(cut.dim, i, n) for cut, i, n in ordered])[first:]

    if all(hasattr(placement, "dim") for placement in cuts.values()):
        boxes, rank = tuple(map(box_of, dist.get_process_group_ranks(group))), dist.get_rank(group)
        held = _sharding.local(parameter).shape[first:]
        if _is_contiguous(parameter) and held == tuple(s.stop - s.start for s in boxes[rank]):
            return Spread(group, rank, len(boxes), mesh.device_type, parameter.shape[first:], boxes)
    raise ValueError(
        "Muon takes matrices of which each rank holds one block, as under FSDP2 and tensor "
        f"parallelism, but {name} is placed as {parameter.placements}"
    )


def first_of_row_shards(shape: torch.Size, options: MatrixOptions, ranks: int) -> Spread | None:
    """Returns the sharding that Muon would see on rank 0 if FSDP2 split `shape` over `ranks`.

    It serves for counting memory, and has no process group. It is None for a single rank, and for
    stacked matrices, which are not cut.
    """
    if ranks == 1 or options.stack_axes(len(shape)):
        return None
    boxes = tuple(_box(shape, [(0, rank, ranks)]) for rank in range(ranks))
    return Spread(None, 0, ranks, None, shape, boxes)


def _is_contiguous(parameter: Any) -> bool:
    """Whether the strided placements of the DTensor `parameter` leave each rank one whole block.

    They do if each `split_factor` is the number of shards that the later mesh axes make along the
    same dimension, as under FSDP2 with tensor parallelism.
    """
    placements, mesh = parameter.placements, parameter.device_mesh
    for axis, placement in enumerate(placements):
        later = [
            mesh.size(other)
            for other in range(axis + 1, mesh.ndim)
            if getattr(placements[other], "dim", None) == getattr(placement, "dim", ())
        ]
        if getattr(placement, "split_factor", math.prod(later)) != math.prod(later):
            return False
    return True


def _box(shape: torch.Size, chunks: list[tuple[int, int, int]]) -> Box:
    """Returns one slice per axis, which select a rank's shard of a tensor of the given `shape`.

    Each (axis, index, count) of `chunks` in turn cuts that axis into `count` pieces, and keeps
    number `index`. As in DTensor, the last pieces may be short.
    """
    box = [slice(0, size) for size in shape]
    for axis, index, count in chunks:
        start, stop = box[axis].start, box[axis].stop
        size = -((start - stop) // count)
        box[axis] = slice(min(start + index * size, stop), min(start + (index + 1) * size, stop))
    return tuple(box)


def _joint_group(ranks: list[int]) -> Any:
    """Returns a cached process group of the global `ranks`, which span several axes of a mesh.

    Only those ranks take part in creating it.
    """
    if len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    groups = _joint_groups.setdefault(dist.group.WORLD, {})
    if (key := tuple(sorted(ranks))) not in groups:
        groups[key] = dist.new_group(list(key), use_local_synchronization=True)
    return groups[key]
