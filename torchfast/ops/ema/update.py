"""Updates a fixed list of averages, with native kernels where possible and else with torch."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchfast.ops import backends
from torchfast.ops.ema.blend import EmaStep, Track, blend_track_, has_nonfinite
from torchfast.ops.ema.foreach import ForeachEma
from torchfast.ops.ema.progress import NONFINITE, Clock
from torchfast.ops.memory import writing

if TYPE_CHECKING:
    from torchfast.ops import _cpu


class Counting(NamedTuple):
    """How one EMA update changes `counts`, the numbers of updates and of skipped updates.

    Without a `clock`, `updates` and `skipped` are the new values. With one, the device advances the
    counts itself, unless the flag `skip` is nonzero.
    """

    counts: Any  # an ema.counts.UpdateCounts
    updates: int = 0
    skipped: int = 0
    clock: Clock | None = None
    skip: Tensor | None = None


class EmaKernels:
    """Updates a fixed list of EMA tensors, with native kernels where possible and else with torch.

    No average may overlap another, or any tensor of the model. The kernels hold raw pointers, so
    the caller must check that the tensors have not moved (see change_detection.py), and must
    increment the averages' version counters.

    Args:
        tracks: Each tensor of the model (the source) with its averages.
        offloaded: Each average that is not on its source's device is in pinned host memory, and the
            kernels of the source's device update it there.
        exact: The pure-torch path gives the kernels' result bit for bit, at the cost of speed.
    """

    def __init__(self, tracks: Sequence[Track], offloaded: bool = False, exact: bool = False):
        groups = defaultdict(list)
        for track in tracks:
            device = track.source.device if offloaded else track.averages[0].device
            groups[device, device != track.averages[0].device].append(track)

        self.native: list[tuple[torch.device, _cpu.EmaTable]] = []
        self.rest: list[Track] = []  # the tracks that the kernels do not take
        # By the id of a source: a function that gives the native table the source's new address.
        self.address_setters: dict[int, Callable[[int], None]] = {}
        for (device, is_in_host_memory), group in groups.items():
            if kernels := backends.kernels(device):
                table = kernels.ema_table(group, len(group[0].averages), is_in_host_memory)
                self.native.append((device, table))
                for segment, i in enumerate(table.taken):
                    self.address_setters[id(group[i].source)] = partial(table.move_source, segment)
                group = [group[i] for i in table.rest]
            self.rest += group
        if backends.inspector() is None:  # the detector then points the aliases at the new memory
            self.address_setters |= {id(track.source): lambda _: None for track in self.rest}
        self._exact = exact
        self._foreach: list[ForeachEma] = []
        self._inference = any(a.is_inference() for track in self.rest for a in track.averages)

    def scan(self, progress: Tensor, clock: Clock) -> None:
        """Checks the model's tensors for inf and NaN, before an EMA update.

        If it finds one, it sets the NONFINITE entry of the state tensor `progress`. `clock` is the
        EMA's timing in the form that the kernels take.
        """
        if self.rest:
            with writing(self._inference):
                for track in self.rest:
                    if track.source.is_floating_point() or track.source.is_complex():
                        progress[NONFINITE].add_(has_nonfinite(track).to(progress.device))
        for device, table in self.native:
            table.scan(local := progress.to(device), clock)
            if local is not progress:
                progress[NONFINITE].copy_(local[NONFINITE])

    def divided(self, passes: Sequence[Any]) -> "tuple[Tables, EmaKernels]":
        """Splits the EMA tensors by whether an optimizer's kernels, `passes`, can update them.

        It returns a table of averages (or None) for each kernel, and an EmaKernels for the rest.
        """
        tables, remaining = [], dict(self.native)
        for part in passes:
            own = remaining.get(part.device)
            tables.append(table := None if own is None else part.table.divide(own))
            if table is not None:
                remaining[part.device] = table.rest
        rest = copy.copy(self)
        rest.native = [item for item in remaining.items() if item[1].taken]
        return tables, rest

    def update(self, step: EmaStep, in_background: bool = False) -> None:
        for device, table in self.native:
            table.update(step.on(device), in_background, None)
        if not self.rest:
            return
        with writing(self._inference):
            if self._exact or step.progress is not None or step.noise >= 0:
                for track in self.rest:
                    blend_track_(track, step)
                return
            if not self._foreach:
                self._foreach += [ForeachEma(self.rest, k) for k in range(len(step.weights))]
            for foreach, weight in zip(self._foreach, step.weights, strict=True):
                foreach.update(weight)


Tables = Sequence["_cpu.DividedAverages | None"]  # one for each native pass of an optimizer


class EmaUpdate(NamedTuple):
    """One update of an EMA, validated and not yet written. The default is no update at all."""

    counting: Counting | None = None
    step: EmaStep = EmaStep()
    tables: Tables = (None,)  # the averages that the optimizer's kernel updates
    rest: EmaKernels | None = None  # updates all others; None if no average moves
    # If true, one native call can do all writes, and `rest_table` covers all of `rest`.
    is_native: bool = True
    rest_table: "_cpu.EmaTable | None" = None
    keep_alive: object = None  # holds the memory that the kernels read
    from_optimizer: bool = False  # the weights will not change before the next optimizer step
