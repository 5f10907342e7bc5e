"""Sorts parameters once, into those that the kernels step and those that torch does."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchfast.common import _sharding
from torchfast.ops import backends, memory
from torchfast.ops.ema.blend import EmaStep, Track
from torchfast.ops.optim import walk as optim
from torchfast.ops.optim.foreach import (
    ForeachStep,
    suits_fused_hyper,
    suits_fused_operators,
    sum_of_squares,
)
from torchfast.ops.optim.walk import SUM_OF_SQUARES, Hyper, Parameter, StepOptions

if TYPE_CHECKING:
    from torchfast.ops import _cpu

# The process groups across which a tensor is sharded; none for a tensor that each rank has whole.
Shards = tuple[Any, ...]
Describe = Callable[[int], Parameter]
_NO_UPDATE = EmaStep()


class _NativePart(NamedTuple):
    device: torch.device
    shards: Shards
    positions: list[int]
    plan: "_cpu.OptimPlan"


class _TorchPart(NamedTuple):
    key: object  # equal for steps whose gradients and hyperparameters are of the same kinds
    fused: list[int]
    foreach: ForeachStep
    singly: list[int]


class OptimPlan:
    """Runs an optimizer step as `prepare`, then `finish`.

    After `prepare`, the record tells whether the step is skipped. The native parts hold raw
    pointers. The caller must check that the tensors have not moved (see watch.py), and must
    increment the weights' version counters.

    Args:
        parameters: The parameters, or this rank's shards of them, in the order of their groups.
        shards: The process groups across which each parameter is sharded.
        all_shards: The distinct shardings of all parameters, in the same order on every rank.
        record: A tensor from `optim.new_record`.
        exact: The pure-torch path uses `optim.step_` instead of torch's fused operators.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        shards: Sequence[Shards],
        all_shards: Sequence[Shards],
        record: Tensor,
        exact: bool = False,
    ) -> None:
        self.record, self.skip_flag = record, optim.skip_flag(record)
        self._shards, self._all_shards = shards, all_shards
        self._overlapping = _sharing_memory(parameters)
        self._exact = exact
        groups = defaultdict(list)
        for i, parameter in enumerate(parameters):
            if i not in self._overlapping:
                groups[parameter.weights.device, shards[i]].append(i)

        self.native: list[_NativePart] = []
        self.rest = sorted(self._overlapping)
        for (device, own_shards), positions in groups.items():
            if kernels := backends.kernels(device):
                plan = kernels.plan_optim([parameters[i] for i in positions])
                if len(plan.rest) < len(positions):
                    self.native.append(_NativePart(device, own_shards, positions, plan))
                positions = [positions[i] for i in plan.rest]
            self.rest += positions
        self._is_one_unsharded_part = [(p.device, p.shards) for p in self.native] == [
            (record.device, ())
        ] and (not any(all_shards))
        self._by_torch: _TorchPart | None = None  # cached from the last step that needed one
        self._held_for_graphs: list[_TorchPart] = []  # replays go on using their scratch memory

    def prepare(
        self, gradients: list[Any], hypers: list[Hyper], options: StepOptions, describe: Describe
    ) -> None:
        """Computes the norm, decides whether to skip, and steps the pure-torch parameters.

        `describe(position)` must return that Parameter, because the native plans keep no tensors.
        """
        rest = [i for i in self.rest if gradients[i] is not None]
        for part in self.native:
            is_all = len(part.positions) == len(gradients)
            own = gradients if is_all else [gradients[i] for i in part.positions]
            rest += [part.positions[i] for i in part.plan.read_gradients(own)]
        by_torch = self._torch_part(rest, gradients, hypers, describe) if rest else None

        record = self.record
        if self._is_one_unsharded_part and not rest:
            if options.has_norm:
                self.native[0].plan.sum_squares(record)
        else:
            with memory.writing(inference=False):
                if options.has_norm:
                    record[SUM_OF_SQUARES].copy_(self._sum_of_squares(gradients, rest, options))
                optim.decide_(record, options.on(record.device))
        for device, _, _, plan in self.native:
            own_record = record if self._is_one_unsharded_part else record.to(device)
            plan.prepare([h.on(device) for h in hypers], options.on(device), own_record)
        if by_torch:
            if backends.capturing(record.device):
                self._held_for_graphs.append(by_torch)
            with memory.writing(inference=False):
                by_torch.foreach.step(
                    [gradients[i] for i in by_torch.fused], hypers, options, record
                )
                for i in by_torch.singly:
                    parameter = describe(i)
                    device = optim.counting_device(parameter.weights)
                    hyper = hypers[parameter.group].on(device)
                    optim.step_(parameter, gradients[i], hyper, record.to(device))

    def _sum_of_squares(
        self, gradients: list[Any], rest: list[int], options: StepOptions
    ) -> Tensor:
        device, sums = self.record.device, []
        for shards in self._all_shards:
            own_gradients = [gradients[i] for i in rest if self._shards[i] == shards]
            total = sum_of_squares(own_gradients, device, options.grad_scale is not None)
            for part in (part for part in self.native if part.shards == shards):
                part.plan.sum_squares(own := optim.new_record(part.device))
                total += own[SUM_OF_SQUARES].to(device)
            _sharding.all_reduce_(total, shards, "SUM")
            sums.append(total)
        return torch.stack(sums).sum()

    def _torch_part(
        self, rest: list[int], gradients: list[Any], hypers: list[Hyper], describe: Describe
    ) -> _TorchPart:
        """Checks and groups the pure-torch parameters, again only if their gradients' metadata or
        the kinds of hyperparameter change."""
        takes = list(map(suits_fused_hyper, hypers))
        key = rest, _outlines([gradients[i] for i in rest]), takes
        if self._by_torch is None or self._by_torch.key != key:
            for i in rest:
                _require_steppable(describe(i), gradients[i], hypers)
            fused = [
                i
                for i in rest
                if not (self._exact or i in self._overlapping or gradients[i].is_sparse)
                and takes[describe(i).group]
                and suits_fused_operators(describe(i))
            ]
            foreach = ForeachStep([describe(i) for i in fused], [gradients[i] for i in fused])
            self._by_torch = _TorchPart(key, fused, foreach, sorted(set(rest).difference(fused)))
        return self._by_torch

    def plan_averages(self, tracks: list[Track]) -> tuple[list["_cpu.OptimAverages"], list[Track]]:
        """Returns tables with which `finish` also updates averages, and the remaining tracks."""
        tables = []
        for part in self.native:
            tables.append(part.plan.plan_averages(tracks))
            tracks = [tracks[i] for i in tables[-1].rest]
        return tables, tracks

    def finish(
        self, tables: Sequence["_cpu.OptimAverages"] = (), step: EmaStep = _NO_UPDATE
    ) -> None:
        """The one pass over the weights, their gradients, their moments and their averages."""
        for i, part in enumerate(self.native):
            part.plan.step(tables[i] if tables else None, step.on(part.device))


def _sharing_memory(parameters: Sequence[Parameter]) -> set[int]:
    """The parameters that must be stepped one after the other, such as one that is listed twice."""
    owned = [
        (i, tensor)
        for i, p in enumerate(parameters)
        for tensor in (p.weights, *p.moments, p.steps)
        if tensor is not None
    ]
    return {owned[k][0] for group in memory.overlapping([t for _, t in owned]) for k in group}


def _outlines(gradients: list[Tensor]) -> list[Any]:
    """The gradient metadata that `_require_steppable` and ForeachStep depend on.

    With `map`, the loops run in C.
    """
    kinds = list(map(attrgetter("__class__", "layout", "dtype", "device", "shape"), gradients))
    plain = [
        g for g, kind in zip(gradients, kinds, strict=True) if kind[:2] == (Tensor, torch.strided)
    ]
    has_memory = map(bool, map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, plain)))
    return [*kinds, *map(Tensor.stride, plain), *map(Tensor.is_neg, plain), *has_memory]


def _require_steppable(parameter: Parameter, gradient: Tensor, hypers: list[Hyper]) -> None:
    name, weights = f"parameter {parameter.salt}", parameter.weights
    if gradient.shape != weights.shape or gradient.device != weights.device:
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)} on {weights.device}, but its gradient has "
            f"{tuple(gradient.shape)} on {gradient.device}"
        )
    if not gradient.is_sparse:
        memory.require_readable(gradient, f"the gradient of {name}")
    elif hypers[parameter.group].is_adam:
        raise RuntimeError(f"Adam cannot take the sparse gradient of {name}; use SparseAdam for it")
