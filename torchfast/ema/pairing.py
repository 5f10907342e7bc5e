"""Pairs a model with its averages once, and knows when that pairing has gone stale."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from torchfast import _sharding
from torchfast.ema.conform import conform, require_fit, require_same_sharding
from torchfast.ema.recipe import COPY, SHARE, Recipe
from torchfast.ema.slots import slots_of
from torchfast.ops.ema import EmaPlan, Track
from torchfast.ops.loader import fork_safe
from torchfast.ops.staging import Staging
from torchfast.ops.watch import Seen, Watch


class Pairing:
    def __init__(self, model: nn.Module, copies: Sequence[nn.Module], recipe: Recipe) -> None:
        self.model, self.copies = model, list(copies)
        seen = Seen()
        live = slots_of(model, seen)
        for copy in copies:
            require_fit(copy, live, recipe)
            require_same_sharding(copy, live, recipe)
        sources = {name: seen.tensor(slot.tensor) for name, slot in recipe.followed(live).items()}
        shared = {name: slot.tensor for name, slot in live.items() if recipe.rule(name) == SHARE}
        for tensor in shared.values():
            seen.tensor(tensor)
        self._frozen = shared
        with fork_safe(), torch.inference_mode(False):
            for copy in copies:
                conform(copy, live, sources, recipe)

        columns = [slots_of(copy, seen) for copy in copies]
        tracks: dict[object, Track] = {}
        self._written: list[Tensor] = []
        for name, source in sources.items():
            averages = [column[name].tensor for column in columns]
            is_integer = not (source.is_floating_point() or source.is_complex())
            tracks[tuple(map(id, averages))] = Track(  # tied tensors count once
                source,
                tuple(map(seen.tensor, averages)),
                copy=is_integer or recipe.rule(name) == COPY,
                salt=zlib.crc32(name.encode()),
                parameter=live[name].table == "_parameters",
            )
            self._written += map(_sharding.local, averages)
        self._staging = Staging()
        self.plan = EmaPlan([self._staging.near(track) for track in tracks.values()])
        self.watch = Watch(seen)
        self.device = self._written[0].device if self._written else torch.device("cpu")
        tensors: list[Any] = [slot.tensor for slot in live.values()]
        self._meshes = list(
            dict.fromkeys(t.device_mesh for t in tensors if _sharding.is_sharded(t))
        )

    def update(self, weights: Sequence[float] | Tensor, noise: int | Tensor, guard: bool) -> bool:
        """False if the guard found a non-finite weight. The caller holds `watch.pin()`."""
        for name, tensor in self._frozen.items():
            if tensor.requires_grad:
                raise ValueError(
                    f"{name} has become trainable, but trainable_only keeps no average of it; "
                    f'create the ModelEMA with policy={{"{name}": "average"}}'
                )
        self._staging.fetch()
        if guard and not _sharding.true_everywhere(self.plan.sources_are_finite(), self._meshes):
            return False
        if self.plan.native:  # first, while the watch has left these tensors in the cache
            increment_version(self._written)
        self.plan.update(weights, noise)
        return True
