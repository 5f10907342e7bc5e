"""Pairs a model's tensors with their averages once, so that each update can reuse the pairs."""

import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress
from operator import attrgetter

import torch
from torch import Tensor, nn

from torchfast.common import _sharding
from torchfast.ema import offload
from torchfast.ema.conform import conform, require_fit, require_same_sharding
from torchfast.ema.rules import AVERAGE, IGNORE, MIRROR, SHARE, TensorRules
from torchfast.ema.slots import Slot, slots_of
from torchfast.ops import backends
from torchfast.ops.ema import staging
from torchfast.ops.ema.blend import Track
from torchfast.ops.ema.plan import EmaPlan
from torchfast.ops.fusion import AnyOptimPlan, FusedAverages
from torchfast.ops.loader import fork_safe
from torchfast.ops.watch import ModelSnapshot, Watch

_requires_grad = attrgetter("requires_grad")


class ModelPlan:
    """The work of one update, split into `parameters` and `buffers`.

    Attributes:
        parameters: Updates the averages of the tensors that only an optimizer writes.
        buffers: Updates those of the tensors that a forward pass may write too. If the averages are
            offloaded, that includes the frozen and the small parameters.
        fused: `parameters` as it was divided for the last step of one of torchfast's optimizers.
        watch: Detects changes to the model or the averages that make this plan stale.
        streams: The GPU's streams if the averages are offloaded, and otherwise None.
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
        for average in averages:
            require_fit(average, live, rules)
            require_same_sharding(average, live, rules)
        sources = {
            name: snapshot.tensor(slot.tensor) for name, slot in rules.followed(live).items()
        }
        self._frozen = {
            n: slot.tensor for n, slot in live.items() if rules.of(n) in (SHARE, MIRROR)
        }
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
        self._make_plans(tracks, live)

        # The watch may follow a tensor to a new address, unless the tensor is tied or frozen.
        name_counts = Counter(id(slot.tensor) for slot in live.values())
        fixed = {
            id(sources[name])
            for name, slot in rules.followed(live).items()
            if name_counts[id(slot.tensor)] > 1 or len(names[name]) > 1 or name in self._frozen
        }
        setters = self.buffers.address_setters | self.parameters.address_setters
        self.watch = Watch()
        self.watch.add(snapshot, written, {k: f for k, f in setters.items() if k not in fixed})
        groups = (_sharding.shard_groups(s.tensor, with_replicas=True) for s in live.values())
        self.process_groups = list(dict.fromkeys(chain.from_iterable(groups)))

    def _make_tracks(
        self, sources: dict[str, Tensor], rules: TensorRules, snapshot: ModelSnapshot
    ) -> tuple[dict[str, Track], dict[str, list[str]]]:
        """Returns one track per distinct tensor, and for each name all names tied to it."""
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
                parameter=columns[0][name].table == "_parameters",
            )
            self._written += map(_sharding.local, averages)
        return tracks, {name: names for names in tied.values() for name in names}

    def _make_plans(self, tracks: dict[str, Track], live: dict[str, Slot]) -> None:
        places = [(t.source.device, t.averages[0].device) for t in tracks.values()]
        is_apart = [staging.is_elsewhere(t.source, t.averages[0]) for t in tracks.values()]
        self.device_mismatch = next(compress(places, is_apart), None)
        self.staging = staging.Staging()
        if self.streams:
            first = [name for name in tracks if offload.can_be_read_late(live[name])]
            self.read_late = {name: live[name].tensor for name in first}
        else:
            tracks = {name: self.staging.near(track) for name, track in tracks.items()}
            first = [name for name, track in tracks.items() if track.parameter]
        offloaded = self.streams is not None
        parameters = [tracks.pop(name) for name in first]
        self.parameters = EmaPlan(parameters, offloaded)
        self.fused: FusedAverages | None = None
        self.buffers = EmaPlan(list(tracks.values()), offloaded)

        devices = [pair[0 if offloaded else 1] for pair in places]
        self.device = next(filter(backends.is_asynchronous, devices), backends.CPU)
        self._inspector = (
            backends.inspector() if self.parameters.native or self.buffers.native else None
        )
        self.can_decide_on_device = (
            backends.is_asynchronous(self.device)
            and backends.kernels(self.device) is not None
            and not self.staging
        )

    def is_for(self, model: nn.Module, averages: list[nn.Module]) -> bool:
        """Whether the plan was made for these module objects. `watch` checks their tensors."""
        return self.model is model and self._averages == averages and not self.is_stale

    def fused_with(self, optimizer: AnyOptimPlan, may_plan: bool) -> FusedAverages | None:
        """Divides `parameters` for this optimizer's pass, unless the averages are elsewhere."""
        if self.fused is None or not self.fused.holds_for(optimizer):
            if self.streams or self.staging:
                return None
            if not may_plan:
                raise RuntimeError(
                    "the EMA has not met this optimizer; step once before the capture"
                )
            self.fused = FusedAverages(optimizer, self.parameters)
        return self.fused

    def require_still_frozen(self) -> None:
        if self._frozen and any(map(_requires_grad, self._frozen.values())):
            name = next(name for name, tensor in self._frozen.items() if tensor.requires_grad)
            raise ValueError(
                f"{name} has become trainable, but trainable_only keeps no average of it; "
                f'create the ModelEMA with policy={{"{name}": "average"}}'
            )

    def bump_versions(self) -> None:
        """Increments the averages' version counters, since the kernels write behind autograd."""
        if self._inspector:
            self._inspector.bump_versions(self._written)
