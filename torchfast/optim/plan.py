"""The tensors that an optimizer step works on, and the check that they have not changed."""

from collections.abc import Callable, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _sharding
from torchfast.ops import backends
from torchfast.ops.optim.plan import OptimPlan
from torchfast.ops.optim.walk import Parameter
from torchfast.ops.watch import ModelSnapshot, Watch

_gradient_of = attrgetter("grad")

# Takes a parameter and its group. Returns its moments, its step count and its `started` flag (see
# `ops.optim.Parameter`), or None if it has no optimizer state yet.
StateReader = Callable[[Tensor, dict[str, Any]], tuple[Sequence[Tensor], Any, Any] | None]


class StepPlan:
    """Covers the parameters with optimizer state. The first gradient of another makes it stale."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        read_state: StateReader,
        structure: object,
        record: Tensor,
        snapshot: ModelSnapshot,
    ) -> None:
        self._structure, self._state = structure, optimizer.state
        self._all = _parameters_of(optimizer)
        self.stepped: list[Tensor] = []
        self._stateless: list[Tensor] = []
        self._described: list[tuple[Any, ...]] = []
        for state in snapshot.items(self._state).values():
            if isinstance(state, dict):
                snapshot.items(state)
        grouped = [
            (p, i) for i, group in enumerate(optimizer.param_groups) for p in group["params"]
        ]
        for position, (parameter, group) in enumerate(grouped):
            if (state := read_state(parameter, optimizer.param_groups[group])) is None:
                self._stateless.append(parameter)
            else:
                self.stepped.append(parameter)
                self._described.append((parameter, *state, group, position))

        shards = [_sharding.shard_groups(parameter) for parameter in self.stepped]
        all_shards = list(dict.fromkeys(map(_sharding.shard_groups, self._all))) or [()]
        parameters = [self._describe(i, snapshot.tensor) for i in range(len(self.stepped))]
        self.kernels = OptimPlan(parameters, shards, all_shards, record)
        self._watch = Watch(snapshot, (), {})
        self._has_dtensors = any(map(_sharding.is_sharded, self.stepped))
        self.has_hidden_shards = any(map(_sharding.is_flattened_by_fsdp1, self._all))
        self._inspector = backends.inspector() if self.kernels.native else None

    def _describe(self, i: int, local: Callable[[Tensor], Tensor]) -> Parameter:
        weights, moments, steps, started, group, position = self._described[i]
        counters = (None if tensor is None else local(tensor) for tensor in (steps, started))
        return Parameter._make(
            [local(weights), tuple(map(local, moments)), *counters, group, position]
        )

    def describe(self, i: int) -> Parameter:
        return self._describe(i, _sharding.local)

    def pin(self, optimizer: torch.optim.Optimizer, structure: object) -> object | None:
        """Returns None if the plan is stale, or else an object that keeps its memory alive."""
        if structure != self._structure or optimizer.state is not self._state:
            return None
        if not all(map(is_, _parameters_of(optimizer), self._all)):
            return None
        if self._stateless and any(map(is_not, map(_gradient_of, self._stateless), repeat(None))):
            return None
        return self._watch.pin(allow_moves=False)

    def gradients(self) -> list[Any]:
        """This rank's shard of each stepped parameter's gradient, or None where there is none."""
        gradients = list(map(_gradient_of, self.stepped))
        if self._has_dtensors:
            return list(map(_sharding.local_gradient, self.stepped, gradients))
        return gradients

    def bump_versions(self, gradients: list[Any]) -> None:
        """Increments the weights' version counters, since the kernels write behind autograd."""
        if self._inspector:
            has_gradient = map(is_not, gradients, repeat(None))
            self._inspector.bump_versions(list(compress(self.stepped, has_gradient)))


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))
