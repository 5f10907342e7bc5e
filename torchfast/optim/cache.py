"""Caches the metadata of the tensors that an optimizer steps, and detects when it is stale."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchfast.common import _sharding
from torchfast.ops import backends, memory
from torchfast.ops.change_detection import ChangeDetector, ModelSnapshot
from torchfast.ops.optim.moments import PACKED, MomentFormat
from torchfast.ops.optim.muon.step import MuonKernels
from torchfast.ops.optim.record import host_can_read, unscaling_factor
from torchfast.ops.optim.rules import Muon, Rule
from torchfast.ops.optim.step import Shards, StepKernels
from torchfast.ops.optim.walk import Parameter
from torchfast.optim import formats
from torchfast.optim import state as states
from torchfast.optim.hyperparameters import Hyperparameters

_gradient_of, _parameters_of = attrgetter("grad"), itemgetter("params")


class Entry(NamedTuple):
    """One of an optimizer's parameters, with its overall position, name and group index."""

    position: int
    name: str
    parameter: Tensor
    group: int


class _CachedParameter(NamedTuple):
    described: Parameter
    parameter: Tensor
    shards: Shards


def entries_of(optimizer: Optimizer) -> Iterator[Entry]:
    position = 0
    for index, group in enumerate(optimizer.param_groups):
        names = group.get("param_names", ())
        for i, parameter in enumerate(group["params"]):
            yield Entry(
                position, names[i] if i < len(names) else f"parameter {position}", parameter, index
            )
            position += 1


def _expected_gradient_dtype(parameter: Tensor) -> torch.dtype:
    if parameter.grad is not None:
        return parameter.grad.dtype
    return (parameter.is_leaf and parameter.grad_dtype) or parameter.dtype


class ParameterCache:
    """Caches the parameters that are ready for a step. Others are added at their first gradient.

    Until then a parameter is neither checked nor changed, and may be lazy or offloaded.

    Attributes:
        kernels: Steps the cached parameters. It is rebuilt when a parameter is added.
    """

    kernels: StepKernels | MuonKernels

    def __init__(self, optimizer: Optimizer, settings: Hyperparameters, record: Tensor) -> None:
        self._state, self._record = optimizer.state, record
        self._sizes = list(map(len, map(_parameters_of, optimizer.param_groups)))
        self._kinds, self._formats = settings.kinds, settings.formats
        self._uncached = list(entries_of(optimizer))
        self._all = self._uncached_parameters = [entry.parameter for entry in self._uncached]
        self._all_shards = list(dict.fromkeys(map(_sharding.shard_groups, self._all))) or [()]
        self.has_hidden_shards = any(map(_sharding.is_flattened_by_fsdp1, self._all))
        self._cached: list[_CachedParameter] = []
        self._with_sparse_moments: list[Entry] = []
        self.unstarted: list[Entry] = []  # the entries whose state has the STARTED flag
        self._detector = ChangeDetector()
        # The 16-bit parameters, whose gradients may be float32, and their gradients' last dtypes.
        self._low_precision: list[Tensor] = []
        self._gradient_dtypes: list[torch.dtype] = []
        self._moves: dict[int, int] = {}  # the new addresses of weights, by position

    def check(self, optimizer: Optimizer, settings: Hyperparameters, allow_moves: bool) -> object:
        """Checks that the cached metadata still matches the optimizer's parameters and state.

        Returns None if the cache is stale, or else an object that keeps the tensors alive. With
        `allow_moves`, weights that have only moved to another address update the cache instead.
        """
        groups = list(map(_parameters_of, optimizer.param_groups))
        gradients, dtypes = map(_gradient_of, self._low_precision), self._gradient_dtypes
        if not (
            optimizer.state is self._state
            and settings.kinds == self._kinds
            and list(map(len, groups)) == self._sizes
            and all(map(is_, chain.from_iterable(groups), self._all))
            and list(map(getattr, gradients, repeat("dtype"), dtypes)) == dtypes
        ):
            return None
        keep_alive = self._detector.check(allow_moves)
        if keep_alive is None:
            return None
        for entry in self._with_sparse_moments:
            if self._keys_to_make(entry, settings.rules[entry.group]):
                return None
        if self._moves:
            self.kernels.move_weights(self._moves)
            self._moves.clear()
        return keep_alive

    def has_new_grads(self) -> bool:
        """True if a parameter that is not yet cached has a gradient."""
        return any(map(is_not, map(_gradient_of, self._uncached_parameters), repeat(None)))

    def add_params(self, rules: list[Rule]) -> object:
        """Caches the parameters that now have a gradient, and creates their optimizer state.

        An empty cache also takes the others that could be stepped as they are. `rules` has each
        group's update rule. Returns an object that keeps the tensors' memory alive; if this raises,
        the cache must be dropped.
        """
        gradients = list(map(_gradient_of, self._uncached_parameters))
        has_gradient = list(map(is_not, gradients, repeat(None)))
        joining = list(compress(self._uncached, has_gradient))
        for _, name, parameter, group in joining:
            states.require_steppable(self._state.get(parameter, {}), rules[group], parameter, name)
        with torch.inference_mode(False), memory.writing(inference=False):
            for entry in joining:
                format = self._format_of(entry)
                states.complete_(self._state, rules[entry.group], format, entry.parameter)
        idle = [entry for entry, has in zip(self._uncached, has_gradient, strict=True) if not has]
        if not self._cached:
            joining += [entry for entry in idle if self._is_ready(entry, rules[entry.group])]
        joined = {entry.position for entry in joining}
        self._uncached = [entry for entry in idle if entry.position not in joined]
        self._uncached_parameters = [entry.parameter for entry in self._uncached]
        snapshot = self._add_entries(joining, rules)

        parameters = [cached.described for cached in self._cached]
        shards = [cached.shards for cached in self._cached]
        self._stepped = [cached.parameter for cached in self._cached]
        arguments = rules, shards, self._all_shards, self._record
        if any(isinstance(rule, Muon) for rule in rules):
            vars(self).pop("kernels", None)  # free the old scratch memory first
            with torch.inference_mode(False):
                self.kernels = MuonKernels(parameters, self._stepped, *arguments)
        else:
            self.kernels = StepKernels(parameters, *arguments)
        self._inspector = backends.inspector() if self.kernels.native else None
        self._has_dtensors = any(map(_sharding.is_sharded, self._stepped))
        is_float64 = bool(parameters) and parameters[0].weights.dtype == torch.float64
        self.norm_dtype = torch.float64 if is_float64 else torch.float32
        return snapshot

    def _format_of(self, entry: Entry) -> MomentFormat:
        return formats.format_for(entry.parameter, self._formats[entry.group])

    def _keys_to_make(self, entry: Entry, rule: Rule) -> list[str]:
        state = self._state.get(entry.parameter, {})
        return states.keys_to_make(state, rule, self._format_of(entry), entry.parameter)

    def _is_ready(self, entry: Entry, rule: Rule) -> bool:
        """Whether a parameter without a gradient could be stepped as it is."""
        parameter, state = entry.parameter, self._state.get(entry.parameter, {})
        if not parameter.requires_grad or (rule.moments and not state):
            return False
        try:
            states.require_steppable(state, rule, parameter, entry.name)
            return not self._keys_to_make(entry, rule)
        except (TypeError, ValueError, RuntimeError):
            return False

    def _add_entries(self, joining: list[Entry], rules: list[Rule]) -> ModelSnapshot:
        snapshot, setters = ModelSnapshot(), {}
        for entry in joining:
            position, _, parameter, group = entry
            state = snapshot.item(self._state, parameter) if parameter in self._state else {}
            if (format := self._format_of(entry)) is PACKED:  # watch for exp_avg being added
                snapshot.all_items(state)
            moments = [snapshot.item(state, key) for key in format.keys(rules[group].moments)]
            steps = snapshot.item(state, states.STEP) if states.STEP in state else None
            started = state.get(states.STARTED)
            has_rows = states.normalizes_rows(rules[group])
            rows = snapshot.item(state, states.ROWS) if has_rows else None
            setters[id(snapshot.tensor(parameter))] = partial(self._moves.__setitem__, position)
            for tensor in (*moments, steps, started, rows):
                if tensor is not None:
                    snapshot.tensor(tensor)
            local = _sharding.local(parameter), tuple(map(_sharding.local, moments))
            gradient_dtype = _expected_gradient_dtype(parameter)
            described = Parameter(*local, steps, started, group, position, format, gradient_dtype)
            described = (
                described._replace(rows=_sharding.local(rows)) if rows is not None else described
            )
            self._cached.append(
                _CachedParameter(described, parameter, _sharding.shard_groups(parameter))
            )
            if parameter.itemsize == 2:
                self._low_precision.append(parameter)
                self._gradient_dtypes.append(gradient_dtype)
            if any(moment.is_sparse for moment in moments):
                self._with_sparse_moments.append(entry)
            if started is not None:
                self.unstarted.append(entry)
        self._cached.sort(key=attrgetter("described.position"))
        written = {id(alias) for _, alias in snapshot.tensors.values()}
        self._detector.add(snapshot, written, setters)
        return snapshot

    def gradients(self) -> list[Any]:
        """This rank's shard of each cached parameter's gradient, or None where there is none."""
        gradients = list(map(_gradient_of, self._stepped))
        if self._has_dtensors:
            return list(map(_sharding.local_gradient, self._stepped, gradients))
        return gradients

    def gradient_norms(self) -> Tensor:
        """Each parameter's gradient norm in the last step. With shards, call it on all ranks."""
        squares, zero = self.kernels.squares(), self._record.new_zeros(())
        sums = [squares.get(position, zero) for position in range(len(self._all))]
        for shards in filter(None, self._all_shards):
            own = [i for i, p in enumerate(self._all) if _sharding.shard_groups(p) == shards]
            _sharding.all_reduce_(totals := torch.stack([sums[i] for i in own]), shards, "SUM")
            for i, total in zip(own, totals, strict=True):
                sums[i] = total
        return (torch.stack(sums).sqrt() * unscaling_factor(self._record)).to(self.norm_dtype)

    def bump_versions(self, gradients: list[Any]) -> None:
        """Increments the weights' version counters, since the kernels bypass autograd."""
        if self._inspector:
            has_gradient = map(is_not, gradients, repeat(None))
            self._inspector.bump_versions(list(compress(self._stepped, has_gradient)))

    def remove_started_flags(self, rules: list[Rule], may_synchronize: bool) -> None:
        """Removes from the state the "started" flags, which torch's optimizers do not have.

        A flag tells whether new moments have seen a gradient; on the CPU, moments that have not are
        removed with it. Nothing is done if reading would synchronize, unless `may_synchronize`.
        """
        has_values = memory.is_plain(self._record)
        if has_values and not (may_synchronize or host_can_read(self._record)):
            return
        unstarted, self.unstarted = self.unstarted, []
        for _, _, parameter, group in unstarted:
            state = self._state[parameter]
            if not has_values or state.get(states.STARTED, True):
                state.pop(states.STARTED, None)
            elif host_can_read(self._record):  # on a GPU, rebuilding the cache would synchronize
                for key in (*rules[group].moments, states.STARTED):
                    del state[key]
