"""Averages in pinned host memory, which a GPU kernel updates while the next step computes."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common import _sharding
from torchfast.ema.slots import Slot, slots_of
from torchfast.ops import backends, memory
from torchfast.ops.attached import GlobalStepHook
from torchfast.ops.ema import staging
from torchfast.ops.ema.blend import EmaStep
from torchfast.ops.ema.update import EmaKernels
from torchfast.ops.internals import version_of
from torchfast.ops.streams import Streams

# Parameters of up to this many elements are read on the main stream. That is cheap, and they are
# the ones that training loops edit after the step, as CLIP clamps its temperature.
_SMALL = 4096
_ALIGNMENT = 256
# The optimizers of these packages call their closure before they write any weight.
_CLOSURE_FIRST = ("torch.optim.", "torchfast.", "timm.optim.", "bitsandbytes.")
_all_steps = GlobalStepHook()  # global, since any optimizer may hold some of the weights


def can_be_read_late(slot: Slot) -> bool:
    """Whether an offloaded EMA update may read this tensor on a side stream, after the step.

    This holds for large trainable parameters, which only an optimizer should write. It does not
    hold for an embedding with `max_norm`, whose forward pass writes its weight.
    """
    renormalises = getattr(slot.owner, "max_norm", None) is not None  # in an Embedding's forward
    is_trained = slot.table == "_parameters" and slot.tensor.requires_grad
    return is_trained and slot.tensor.numel() > _SMALL and not renormalises


def pin_averages(averages: Sequence[nn.Module], sources: Mapping[str, Tensor]) -> Streams | None:
    """Moves EMA modules on the CPU into pinned memory, if the model's GPU can update them there.

    `sources` has the model's tensors by name. Returns the streams of that GPU, or else None.
    """
    remote = [
        (sources[name].device, slot, _sharding.local(slot.tensor))
        for average in averages
        for name, slot in slots_of(average).items()
        if name in sources and staging.is_elsewhere(sources[name], _sharding.local(slot.tensor))
    ]
    devices = {device for device, _, _ in remote}
    if len(devices) != 1 or not all(tensor.is_cpu for _, _, tensor in remote):
        return None
    if (streams := backends.offload_streams(*devices)) is None:
        return None
    parameters = []
    for _, slot, tensor in {id(entry[2]): entry for entry in remote}.values():
        if not memory.is_plain(tensor) or streams.is_pinned(tensor) or tensor.numel() == 0:
            continue
        if slot.table == "_parameters":
            parameters.append(tensor)
        else:  # a forward pass may resize a buffer, so it needs an allocation of its own
            tensor.data = streams.pinned_like(tensor).copy_(tensor)
    _pin_in_blocks(parameters, streams)
    return streams


def _pin_in_blocks(tensors: list[Tensor], streams: Streams) -> None:
    """Moves the data of `tensors` into a few shared blocks of pinned memory.

    Pinning them singly would waste memory, as torch rounds each allocation up to a power of two.
    """

    def padded(tensor: Tensor) -> int:
        return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT

    waiting = sorted(tensors, key=padded, reverse=True)
    while waiting:
        fillable = 1 << sum(map(padded, waiting)).bit_length() - 1
        size = max(fillable, 1 << (padded(waiting[0]) - 1).bit_length())
        block = streams.pinned_like(torch.empty(size, dtype=torch.uint8, device="meta"))
        used, left = 0, []
        for tensor in waiting:
            if used + padded(tensor) > size:
                left.append(tensor)
                continue
            # With a storage of its own, a tensor is saved without its neighbours.
            storage = block.untyped_storage()[used : used + tensor.nbytes]
            pinned = tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
            tensor.data = pinned.copy_(tensor.detach())
            used += padded(tensor)
        waiting = left


class Transfer:
    """Runs the GPU's update of an EMA in pinned host memory, possibly on a side stream.

    It makes later writes to the model's weights, and reads of the EMA, wait for that update.
    """

    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self._event: Any = None
        self._keep_alive: object = None
        self._being_read: dict[str, Tensor] = {}
        self._versions: list[int] = []
        self._may_overlap = True
        _all_steps.listen(self._before_step)

    @property
    def is_running(self) -> bool:
        return self._event is not None

    def start(
        self, kernels: EmaKernels, step: EmaStep, keep_alive: object, read_late: dict[str, Tensor]
    ) -> None:
        """Launches `kernels` to apply the EMA update `step` to averages in pinned host memory.

        If `read_late`, the parameters by name that may be read while training goes on, is not
        empty, the update may run on the side stream. `keep_alive` is held until it has finished.
        """
        overlaps = bool(read_late) and self._may_overlap
        with self.streams.on_side_stream() if overlaps else nullcontext():
            kernels.update(step, in_background=True)
            self._event, self._keep_alive = self.streams.record_event(), keep_alive
        self._being_read = read_late if overlaps else {}
        self._versions = list(map(version_of, self._being_read.values()))

    def before_weights_change(self) -> None:
        """Makes the current stream wait until the offloaded EMA update has read the weights."""
        if backends.capturing(self.streams.device):
            # A capture cannot wait for an earlier event, and synchronized when it began. But its
            # replays will write weights without calling this, so no later update may overlap them.
            self._may_overlap, self._versions = False, []  # captured writes have not run yet
        elif self._being_read:
            self.streams.wait_event(self._event)
            self._warn_of_early_writes()

    def wait(self) -> None:
        """Synchronizes the host with the running update, if there is one."""
        if self._event is not None:
            # Starting a capture has synchronised already.
            if not backends.capturing(self.streams.device):
                self._event.synchronize()
            self._event = self._keep_alive = None
            self._warn_of_early_writes()

    def _warn_of_early_writes(self) -> None:
        being_read, self._being_read = self._being_read, {}
        for (name, tensor), version in zip(being_read.items(), self._versions, strict=False):
            if version_of(tensor) != version:
                self._may_overlap = False
                warnings.warn(
                    f"{name} was written after the optimizer's step, while the EMA on the CPU may "
                    "still have been reading it, so one update may have seen the new values. From "
                    "now on the GPU finishes each update first, which is slower. To keep the "
                    "overlap, edit weights in a step hook that is registered before attach()",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes an optimizer step wait until the update has read the weights.

        The wait comes after the closure, in which Lightning runs the forward and backward passes.
        """
        closure = args[1] if len(args) == 2 else kwargs.get("closure")
        if not (closure and type(optimizer).step.__module__.startswith(_CLOSURE_FIRST)):
            return self.before_weights_change()

        def closure_then_wait() -> Any:
            loss = closure()
            self.before_weights_change()
            return loss

        return args[:1], kwargs | {"closure": closure_then_wait}
