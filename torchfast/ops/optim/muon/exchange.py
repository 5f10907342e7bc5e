"""Sends the shards of each direction to the rank that owns it, and the results back."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from torchfast.common import _sharding
from torchfast.ops import internals
from torchfast.ops.optim.muon.iteration import Call
from torchfast.ops.optim.muon.spread import Spread, part_in

_LARGEST_SENT = 2.0**15  # in float16, which leaves nine decades below it at full precision


def cut(memory: Tensor, sizes: list[int]) -> list[Tensor]:
    return list(memory[: sum(sizes)].split(sizes)) if sizes else []


def all_to_all_calls(
    local: Tensor,
    slots: list[list[Tensor]],
    wholes: list[tuple[Tensor, Spread]],
    spread: Spread,
    buffer: Tensor,
) -> tuple[list[Call], list[Call]]:
    """Returns two lists of calls, which gather Muon's sharded updates and scatter them back.

    The first sends the shards of each update to its owner, the rank that orthogonalises it. The
    second returns the results into `local`.

    Args:
        local: This rank's shards of all updates, as one flat tensor.
        slots: For each rank, the views of `local` that belong to the updates which it owns.
        wholes: For each update that this rank owns, a tensor for all of it, and its sharding.
        spread: The sharding of any of the updates, which gives the process group.
        buffer: Scratch memory in the dtype that is sent.
    """
    places = [
        [part_in(whole, own.boxes[rank]) for whole, own in wholes] for rank in range(spread.ranks)
    ]
    targets = [place for each in places for place in each]
    sizes, own_sizes = ([sum(map(Tensor.numel, each)) for each in side] for side in (places, slots))
    transit, rest = buffer.tensor_split([sum(sizes)])
    blocks = cut(transit, list(map(Tensor.numel, targets)))
    arrived = [block.view_as(target) for block, target in zip(blocks, targets, strict=True)]
    sent = local if buffer.dtype == local.dtype else rest[: len(local)]

    before: list[Call] = [partial(_all_to_all, transit, sent, sizes, own_sizes, spread)]
    after: list[Call] = [partial(_all_to_all, sent, transit, own_sizes, sizes, spread)]
    if targets:
        before.append(partial(internals.copy_all_, targets, arrived))
        after.insert(0, partial(internals.copy_all_, arrived, targets))
    if sent is not local:
        before.insert(0, partial(sent.copy_, local))
        after.append(partial(local.copy_, sent))
    if sent.dtype == torch.float16:  # a momentum's values would underflow or overflow
        every = [slot for each in slots for slot in each]
        scales, first = local.new_empty(len(every)), sum(map(len, slots[: spread.rank]))
        before.insert(0, partial(_scale_, every, scales, spread))
        before += [partial(whole.div_, scales[first + i]) for i, (whole, _) in enumerate(wholes)]
    return before, after


def _scale_(slots: list[Tensor], scales: Tensor, spread: Spread) -> None:
    """Scales each shard of a Muon update in `slots` in place to fit the range of float16.

    The factors, which are written to `scales`, are powers of two on which all ranks in the process
    group of `spread` agree.
    """
    zero = scales.new_zeros(())
    largest = torch.stack([each.norm(torch.inf) if each.numel() else zero for each in slots])
    _sharding.all_reduce_(
        largest, [(spread.group, spread.device_type or largest.device.type)], "MAX"
    )
    scales.copy_((_LARGEST_SENT / largest).log2_().floor_().clamp_(-100, 100).exp2_())
    for slot, scale in zip(slots, scales, strict=True):
        slot.mul_(scale)


def _all_to_all(
    output: Tensor, input: Tensor, sizes: Sequence[int], own_sizes: Sequence[int], spread: Spread
) -> None:
    """Runs `all_to_all_single` in the group of `spread`, receiving `sizes` and sending `own_sizes`.

    Shards that FSDP2 has offloaded go through the GPU, since NCCL cannot send from the CPU.
    """
    is_elsewhere = input.device.type != spread.device_type
    received = torch.empty_like(output, device=spread.device_type) if is_elsewhere else output
    sent = input.to(spread.device_type) if is_elsewhere else input
    dist.all_to_all_single(received, sent, list(sizes), list(own_sizes), spread.group)
    if is_elsewhere:
        output.copy_(received)
