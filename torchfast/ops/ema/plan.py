"""Sorts a model's tensors once, into those that the kernels update and those that torch does."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchfast.ops import backends
from torchfast.ops.ema.blend import EmaStep, Track, blend_track_, has_nonfinite
from torchfast.ops.ema.foreach import ForeachEma
from torchfast.ops.ema.progress import NONFINITE, Clock
from torchfast.ops.interrupts import Call
from torchfast.ops.memory import writing

if TYPE_CHECKING:
    from torchfast.ops import _cpu


class EmaPlan:
    """Updates a fixed list of tracks. No average may overlap another, or any source.

    The native plans hold raw pointers, not tensors. The caller must check that the tensors have not
    moved (see watch.py), and must increment the averages' version counters.

    Args:
        tracks: The sources and their averages.
        offloaded: Each average that is not on its source's device is in pinned host memory, and the
            kernels of the source's device update it there.
        exact: The pure-torch path gives the kernels' result bit for bit, at the cost of speed.
    """

    def __init__(self, tracks: Sequence[Track], offloaded: bool = False, exact: bool = False):
        groups = defaultdict(list)
        for track in tracks:
            device = track.source.device if offloaded else track.averages[0].device
            groups[device, device != track.averages[0].device].append(track)

        self.native: list[tuple[torch.device, _cpu.EmaPlan]] = []
        self.rest: list[Track] = []  # the tracks that the kernels do not take
        # By the id of a source: a function that tells the native plan the source's new address.
        self.address_setters: dict[int, Callable[[int], None]] = {}
        for (device, is_in_host_memory), group in groups.items():
            if kernels := backends.kernels(device):
                plan = kernels.plan_ema(group, len(group[0].averages), is_in_host_memory)
                self.native.append((device, plan))
                for segment, i in enumerate(plan.taken):
                    self.address_setters[id(group[i].source)] = partial(plan.move_source, segment)
                group = [group[i] for i in plan.rest]
            self.rest += group
        if backends.inspector() is None:  # that watch points a source's alias at the new memory
            self.address_setters |= {id(track.source): lambda _: None for track in self.rest}
        self._exact = exact
        self._twins: list[ForeachEma] = []
        self._inference = any(a.is_inference() for track in self.rest for a in track.averages)

    def scan(self, progress: Tensor, clock: Clock) -> None:
        """Sets the NONFINITE flag in `progress` if a source is not finite."""
        if self.rest:
            with writing(self._inference):
                for track in self.rest:
                    if track.source.is_floating_point() or track.source.is_complex():
                        progress[NONFINITE].add_(has_nonfinite(track).to(progress.device))
        for device, plan in self.native:
            plan.scan(local := progress.to(device), clock)
            if local is not progress:
                progress[NONFINITE].copy_(local[NONFINITE])

    def with_native(self, native: list[tuple[torch.device, "_cpu.EmaPlan"]]) -> "EmaPlan":
        """A plan with these native parts, and the same tracks for torch."""
        plan = copy.copy(self)
        plan.native = native
        return plan

    def calls(self, step: EmaStep) -> list[Call]:
        """`update` as calls that have yet to be made, and that are native where they can be."""
        calls = []
        for device, plan in self.native:
            if step.progress is not None and step.progress.device != device:
                return [partial(self.update, step)]
            calls.append(partial(plan.update, step, False))
        return [*calls, partial(self._update_rest, step)] if self.rest else calls

    def update(self, step: EmaStep, in_background: bool = False) -> None:
        for device, plan in self.native:
            plan.update(step.on(device), in_background)
        if self.rest:
            self._update_rest(step)

    def _update_rest(self, step: EmaStep) -> None:
        with writing(self._inference):
            self._blend_rest(step)

    def _blend_rest(self, step: EmaStep) -> None:
        if self._exact or step.progress is not None or step.noise >= 0:
            for track in self.rest:
                blend_track_(track, step)
            return
        if not self._twins:
            self._twins += [ForeachEma(self.rest, k) for k in range(len(step.weights))]
        for twin, weight in zip(self._twins, step.weights, strict=True):
            twin.update(weight)
