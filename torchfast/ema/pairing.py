"""Pairs a model with its averages once, and knows when that pairing has gone stale."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from torchfast._modules import like, require_module
from torchfast.ema.slots import Slot, require_match, slots_of
from torchfast.ops import memory
from torchfast.ops.ema import EmaPlan, Track
from torchfast.ops.loader import fork_safe
from torchfast.ops.watch import Seen, Watch


def average_dtype(tensor: Tensor) -> torch.dtype:
    """In 16 bits a step of a ten-thousandth is lost, so such weights are averaged in float32."""
    return torch.float32 if tensor.is_floating_point() and tensor.itemsize < 4 else tensor.dtype


class Pairing:
    def __init__(self, model: nn.Module, copies: Sequence[nn.Module]) -> None:
        require_module(model)
        self.model, self.copies = model, tuple(copies)
        seen = Seen()
        slots = slots_of(model, seen)
        sources = {name: seen.tensor(slot.tensor) for name, slot in slots.items()}
        for name, source in sources.items():
            memory.require_readable(source, name)
        with fork_safe(), torch.inference_mode(False):
            for copy in copies:
                _conform(copy, slots, sources)

        columns = [slots_of(copy, seen) for copy in copies]
        tracks: dict[object, Track] = {}
        self._written = []
        for name, source in sources.items():
            averages = [column[name].tensor for column in columns]
            aliases = tuple(map(seen.tensor, averages))
            is_integer = not (source.is_floating_point() or source.is_complex())
            track = Track(source, aliases, is_integer, parameter=slots[name].table == "_parameters")
            tracks[tuple(map(id, averages))] = track  # tied tensors count once
            self._written += averages
        self.plan = EmaPlan(list(tracks.values()))
        self.watch = Watch(seen)
        self.device = self._written[0].device if self._written else torch.device("cpu")

    def update(self, weights: Sequence[float] | Tensor) -> None:
        """The caller holds the result of `watch.pin()`."""
        if self.plan.native:  # first, while the watch has left these tensors in the cache
            increment_version(self._written)
        self.plan.update(weights)


def _conform(copy: nn.Module, live: dict[str, Slot], sources: dict[str, Tensor]) -> None:
    """Undoes whatever would make an update of `copy` wrong or slow, and keeps its values."""
    slots = slots_of(copy)
    require_match({name: slot.tensor for name, slot in slots.items()}, sources, "the model")
    for name, slot in slots.items():
        memory.require_readable(slot.tensor, f"the average of {name}")

    owners, tensors = {s.owner for s in live.values()}, {id(s.tensor) for s in live.values()}
    for name, slot in slots.items():
        if slot.owner in owners:
            raise ValueError(f"the module of {name} is part of both the model and the average")
        if id(slot.tensor) in tensors:
            slot.put(like(slot.tensor, slot.tensor.detach().clone()))
    slots = slots_of(copy)

    followed: dict[int, object] = {}
    for name, slot in slots.items():
        source = memory.identity(sources[name])
        if followed.setdefault(id(slot.tensor), source) != source:  # untied in the model only
            _untie(slot, name, slots)
    slots = slots_of(copy)

    averages = {id(slot.tensor): (slot.tensor, sources[name]) for name, slot in slots.items()}
    pairs = list(averages.values())
    everything = [average for average, _ in pairs] + list(sources.values())
    shared = {i for group in memory.overlapping(everything) for i in group}
    for i, (average, source) in enumerate(pairs):
        dtype = average_dtype(source)
        if dtype.is_floating_point:
            dtype = torch.promote_types(dtype, average_dtype(average))
        if not (memory.is_plain(average) and memory.is_plain(source)):
            continue
        strides = torch.empty_like(source, device="meta").stride()
        if i in shared or average.dtype != dtype or average.stride() != strides:
            fresh = torch.empty_like(source, dtype=dtype, device=average.device)
            average.data = fresh.copy_(average.detach())


def _untie(slot: Slot, name: str, slots: dict[str, Slot]) -> None:
    first = next(n for n, other in slots.items() if other[:3] == slot[:3])
    if first != name:
        raise ValueError(
            f"the model does not match the average: {first} and {name} are one module's tensor "
            "in the average, and two in the model"
        )
    slot.put(like(slot.tensor, slot.tensor.detach().clone()))
