"""The metadata of a model's tensors and of their averages, which each update reuses."""

import weakref
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfast.common import _sharding
from torchfast.ema import offload
from torchfast.ema.conform import conform, require_fit, require_same_sharding
from torchfast.ema.rules import AVERAGE, IGNORE, MIRROR, SHARE, TensorRules
from torchfast.ema.slots import Slot, slots_of
from torchfast.ema.unusual.attributes import pairs_with_extra_state
from torchfast.ops import backends
from torchfast.ops.change_detection import ChangeDetector, ModelSnapshot
from torchfast.ops.ema import staging
from torchfast.ops.ema.blend import Track
from torchfast.ops.ema.update import EmaKernels, Tables
from torchfast.ops.loader import fork_safe

_requires_grad, _follow = attrgetter("requires_grad"), methodcaller("follow")


class Division(NamedTuple):
    """An EMA's tensors, split by whether an optimizer's kernel updates them during its own step.

    `tables` lists those that the kernels of `optimizer` update, and `rest` updates the others.
    """

    optimizer: Any  # a weak reference to the optimizer's kernels, which hold the moments
    tables: Tables
    rest: EmaKernels


class ModelCache:
    """Pairs each tensor of a model with its EMA copies, and holds the kernels that update them.

    EMA updates reuse it until the model's tensors change.

    Attributes:
        kernels: Updates the EMA tensors, except those of `late_kernels`.
        late_kernels: If the EMA is offloaded to the CPU, updates the EMA tensors of large
            parameters that only an optimizer writes, which a side stream may therefore read.
        division: `kernels` as last split between a torchfast optimizer's kernel and the rest.
        streams: The GPU's streams if the EMA is offloaded, and otherwise None.
        device: Where the kernels run.
    """

    def __init__(
        self,
        model: nn.Module,
        averages: Sequence[nn.Module],
        rules: TensorRules,
        snapshot: ModelSnapshot,
        may_offload: bool,
    ) -> None:
        self.model, self._averages, self.is_stale = model, list(averages), False
        live = slots_of(model, snapshot)
        self.with_extra_state = pairs_with_extra_state(model, averages)
        for average in averages:
            require_fit(average, live, rules)
            require_same_sharding(average, live, rules)
        sources = {
            name: snapshot.tensor(slot.tensor) for name, slot in rules.followed(live).items()
        }
        self._frozen = {
            n: slot.tensor for n, slot in live.items() if rules.of(n) in (SHARE, MIRROR)
        }
        for name in (name for name, tensor in self._frozen.items() if tensor.requires_grad):
            raise ValueError(
                f"{name} has become trainable, but trainable_only keeps no average of it; "
                f'create the ModelEMA with policy={{"{name}": "average"}}'
            )
        for name, slot in live.items():
            if rules.of(name) == SHARE:
                snapshot.tensor(slot.tensor)
            elif rules.of(name) == IGNORE:
                snapshot.disregard(slot.owner, slot.table, slot.key, {slot.key})

        with fork_safe(), torch.inference_mode(False):
            for average in averages:
                conform(average, live, sources, rules)
            self.streams = offload.pin_averages(averages, sources) if may_offload else None
        tracks, names = self._make_tracks(sources, rules, snapshot)
        written = {id(average) for track in tracks.values() for average in track.averages}
        self._make_kernels(tracks, live)

        # The detector may update the address of a moved tensor, unless it is tied or frozen.
        name_counts = Counter(id(slot.tensor) for slot in live.values())
        fixed = {
            id(sources[name])
            for name, slot in rules.followed(live).items()
            if name_counts[id(slot.tensor)] > 1 or len(names[name]) > 1 or name in self._frozen
        }
        setters = self.kernels.address_setters | self.late_kernels.address_setters
        self._detector = ChangeDetector()
        self._detector.add(snapshot, written, {k: f for k, f in setters.items() if k not in fixed})

        groups = (_sharding.shard_groups(s.tensor, with_replicas=True) for s in live.values())
        self.process_groups = list(dict.fromkeys(chain.from_iterable(groups)))

    def _make_tracks(
        self, sources: dict[str, Tensor], rules: TensorRules, snapshot: ModelSnapshot
    ) -> tuple[dict[str, Track], dict[str, list[str]]]:
        """Pairs each of the model's tensors in `sources` with its EMA tensors, as a `Track`.

        It returns the pairs by name, with only one for tied weights, and a map from each name to
        all names of the same tensor. `rules` tells which tensors are copied instead of averaged,
        and `snapshot` records the EMA tensors for change detection.
        """
        columns = [slots_of(average, snapshot) for average in self._averages]
        tied: dict[object, list[str]] = {}
        for name in sources:
            tied.setdefault(tuple(id(column[name].tensor) for column in columns), []).append(name)
        tracks = {}
        self._written: list[Tensor] = []
        for *_, name in tied.values():
            source, averages = sources[name], [column[name].tensor for column in columns]
            is_integer = not (source.is_floating_point() or source.is_complex())
            tracks[name] = Track(
                source,
                tuple(map(snapshot.tensor, averages)),
                copy=is_integer or rules.of(name) != AVERAGE,
                salt=zlib.crc32(name.encode()),
            )
            self._written += map(_sharding.local, averages)
        return tracks, {name: names for names in tied.values() for name in names}

    def _make_kernels(self, tracks: dict[str, Track], live: dict[str, Slot]) -> None:
        places = [(t.source.device, t.averages[0].device) for t in tracks.values()]
        is_remote = [staging.is_elsewhere(t.source, t.averages[0]) for t in tracks.values()]
        self.device_mismatch = next(compress(places, is_remote), None)
        self.staging = staging.Staging()
        offloaded = self.streams is not None
        late = [name for name in tracks if offloaded and offload.can_be_read_late(live[name])]
        self.read_late = {name: live[name].tensor for name in late}
        self.late_kernels = EmaKernels([tracks.pop(name) for name in late], offloaded)
        near = tracks.values() if offloaded else map(self.staging.near, tracks.values())
        self.kernels = EmaKernels(list(near), offloaded)
        self.division: Division | None = None
        self.is_elsewhere = offloaded or bool(self.staging)

        devices = [pair[0 if offloaded else 1] for pair in places]
        self.device = next(filter(backends.is_asynchronous, devices), backends.CPU)
        is_native = self.kernels.native or self.late_kernels.native
        self._inspector = backends.inspector() if is_native else None
        self.is_one_table = [device for device, _ in self.kernels.native] == [self.device] and not (
            self.kernels.rest or self.is_elsewhere
        )
        self.can_decide_on_device = (
            backends.is_asynchronous(self.device)
            and backends.kernels(self.device) is not None
            and not self.staging
        )

    def check(self, model: nn.Module, averages: list[nn.Module], allow_moves: bool) -> object:
        """Checks that this cache still describes `model` and its EMA copies, `averages`.

        It returns None if not, and otherwise an object that keeps the tensors alive. With
        `allow_moves`, a tensor that only has a new address can leave the cache valid.
        """
        if self.model is not model or self._averages != averages or self.is_stale:
            return None
        if any(map(_requires_grad, self._frozen.values())):
            return None
        return self._detector.check(allow_moves)

    def divide(self, optimizer: Any, is_capturing: bool) -> Division:
        """Splits the EMA tensors into those that the optimizer's kernels can update, and the rest.

        `optimizer` is the optimizer's `StepKernels`. The split is cached, and it raises if a new
        one is needed during a CUDA graph capture (`is_capturing`).
        """
        old = self.division
        if old and old.optimizer() is optimizer and all(map(_follow, filter(None, old.tables))):
            return old
        if is_capturing:
            raise RuntimeError(
                "this optimizer has not updated the EMA yet; step once before the capture"
            )
        self.division = Division(weakref.ref(optimizer), *self.kernels.divided(optimizer.native))
        return self.division

    def bump_versions(self) -> None:
        """Increments the averages' version counters, since the kernels bypass autograd."""
        if self._inspector:
            self._inspector.bump_versions(self._written)
