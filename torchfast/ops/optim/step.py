"""Steps a fixed list of parameters, with native kernels where possible and else with torch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchfast.common import _sharding
from torchfast.ops import backends, memory
from torchfast.ops.ema.blend import EmaStep
from torchfast.ops.ema.update import Tables
from torchfast.ops.optim import record as records
from torchfast.ops.optim.foreach import ForeachStep, suits_fused_operators
from torchfast.ops.optim.record import SUM_OF_SQUARES, StepOptions
from torchfast.ops.optim.rules import Rule
from torchfast.ops.optim.walk import Parameter, step_

if TYPE_CHECKING:
    from torchfast.ops import _cpu

# The process groups across which a tensor is sharded; none for a tensor that each rank has whole.
Shards = tuple[Any, ...]
_has_tensors = attrgetter("has_tensors")
_ONLY_THE_SUM = StepOptions(torch.inf, True, False)


class _NativePart(NamedTuple):
    device: torch.device
    shards: Shards
    positions: list[int]
    table: "_cpu.OptimTable"


class _TorchPart(NamedTuple):
    key: object  # equal for steps whose gradients and hyperparameters are of the same kinds
    fused: list[int]
    foreach: ForeachStep
    singly: list[int]


class ValidatedStep(NamedTuple):
    """The checked gradients and settings of an optimizer step that has not changed anything yet.

    It keeps alive the tensors that the kernels will read.
    """

    gradients: list[Any]
    rules: list[Rule]
    options: StepOptions
    record: Tensor | None  # None if the gradients are taken as they are
    by_torch: _TorchPart | None
    rules_on_devices: list[list[Rule]]
    table: "_cpu.OptimTable | None"  # if this one native table does the whole step


class StepKernels:
    """Steps a fixed list of parameters, with native kernels where possible and else with torch.

    A step calls `validate`, `take_norm` and `write`, in this order. The kernels hold raw pointers,
    so the caller must check that the tensors have not moved (see change_detection.py), and must
    increment the weights' version counters.

    Args:
        parameters: The parameters, in the order of their groups.
        rules: The formula and hyperparameters of each group. Later steps may have other values.
        shards: The process groups across which each parameter is sharded.
        all_shards: The distinct shardings of all parameters, in the same order on every rank.
        record: A tensor from `new_record`, for the gradient norm and the decision to clip or skip.
        exact: The pure-torch path uses the reference implementation, not torch's fused operators.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        rules: list[Rule],
        shards: Sequence[Shards],
        all_shards: Sequence[Shards],
        record: Tensor,
        exact: bool = False,
    ) -> None:
        self.record, self.skip_flag = record, records.skip_flag(record)
        self._parameters, self._shards, self._all_shards = parameters, shards, all_shards
        self._overlapping = _sharing_memory(parameters)
        self._exact = exact
        self.rest: list[int] = []  # the positions of the parameters that no kernel takes
        groups = defaultdict(list)
        for i, parameter in enumerate(parameters):
            if i in self._overlapping or not memory.is_plain(parameter.weights):
                self.rest.append(i)
            else:
                groups[parameter.weights.device, shards[i]].append(i)

        self.native: list[_NativePart] = []
        self._segments: dict[int, tuple[_cpu.OptimTable, int]] = {}  # by a parameter's position
        for (device, own_shards), positions in groups.items():
            if kernels := backends.kernels(device):
                table = kernels.optim_table([parameters[i] for i in positions], rules)
                if taken := table.taken:
                    self.native.append(_NativePart(device, own_shards, positions, table))
                for segment, i in enumerate(taken):
                    self._segments[parameters[positions[i]].position] = table, segment
                positions = [positions[i] for i in table.rest]
            self.rest += positions
        places = [(part.device, part.shards) for part in self.native]
        self._is_one_part = places == [(record.device, ())] and not any(all_shards)
        self._by_torch: _TorchPart | None = None  # cached from the last step that needed one
        self._squares_by_torch: list[records.Squares] = []  # of the last step
        self._held_for_graphs: list[_TorchPart] = []  # replays go on using their scratch memory

    def move_weights(self, addresses: Mapping[int, int]) -> None:
        """Points the native kernels at parameters whose data has moved to a new address.

        `addresses` maps a parameter's index in the optimizer to that address.
        """
        for position, address in addresses.items():
            if position in self._segments:
                table, segment = self._segments[position]
                table.move_weights(segment, address)

    def validate(
        self, gradients: list[Any], rules: list[Rule], options: StepOptions
    ) -> ValidatedStep:
        """Checks the gradients and allocates what the step needs. It writes nothing."""
        rest = [i for i in self.rest if gradients[i] is not None] if self.rest else []
        rules_on_devices, has_tensors = [], any(map(_has_tensors, rules))
        for device, _, positions, table in self.native:
            is_all = len(positions) == len(gradients)
            rules_on_devices.append([rule.on(device) for rule in rules] if has_tensors else rules)
            own = gradients if is_all else [gradients[i] for i in positions]
            if refused := table.read(rules_on_devices[-1], own):
                rest += [positions[i] for i in refused]
        by_torch = self._torch_part(rest, gradients, rules) if rest else None
        if by_torch:
            by_torch.foreach.allocate(options.may_scale)
        whole = self.native[0].table if self._is_one_part and not rest else None
        is_plain = whole and not (options.has_norm or options.may_scale or options.may_skip)
        record = None if is_plain else self.record
        return ValidatedStep(gradients, rules, options, record, by_torch, rules_on_devices, whole)

    def take_norm(self, step: ValidatedStep) -> None:
        """Computes the gradient norm and the decision to clip or skip, into `step.record`."""
        record, options, self._squares_by_torch = step.record, step.options, []
        if record is None:
            return
        options = options.on(record.device) if options.has_tensors else options
        if step.table:
            return step.table.decide(options, record)
        with memory.writing(inference=False):
            if options.has_norm:
                record[SUM_OF_SQUARES].copy_(self._sum_of_squares(step))
            records.decide_(record, options)

    def squares(self) -> dict[int, Tensor]:
        """Returns the sum of squares of each gradient on this rank, from the last norm computation.

        The keys are the parameters' indices in the optimizer.
        """
        found: dict[int, Tensor] = {}
        for device, _, positions, table in self.native:
            taken = table.taken
            table.write_squares(sums := torch.zeros(len(taken), dtype=torch.float64, device=device))
            found.update(
                zip((positions[i] for i in taken), sums.to(self.record.device), strict=True)
            )
        for numbers, sums in self._squares_by_torch:
            found.update(zip(numbers, sums, strict=True))
        return {self._parameters[i].position: each for i, each in found.items()}

    def write(self, step: ValidatedStep, ema: EmaStep, tables: Tables) -> None:
        """Applies the validated optimizer `step` to the weights, the moments and the step counts.

        The same kernels apply the EMA update `ema` to the averages that `tables` lists.
        """
        # The pure-torch part runs first: the kernels also update the averages of parameters whose
        # gradients they rejected.
        if by_torch := step.by_torch:
            gradients, record = step.gradients, self.record
            if memory.is_plain(record) and backends.capturing(record.device):
                self._held_for_graphs.append(by_torch)
            with memory.writing(inference=False):
                for i in by_torch.singly:  # these allocate, and so may fail
                    parameter = self._parameters[i]
                    device = records.counting_device(parameter.weights)
                    rule = step.rules[parameter.group].on(device)
                    step_(parameter, gradients[i], rule, record.to(device))
                fused = [gradients[i] for i in by_torch.fused]
                by_torch.foreach.step(fused, step.rules, step.options, record)
        padded = chain(tables, repeat(None))
        for (device, _, _, table), averages in zip(self.native, padded, strict=False):
            own_record = None if step.record is None else step.record.to(device)
            table.step(own_record, ema.on(device), averages, None, None)

    def _sum_of_squares(self, step: ValidatedStep) -> Tensor:
        rest = sorted(step.by_torch.fused + step.by_torch.singly) if step.by_torch else []
        sums, are_scaled = [], step.options.grad_scale is not None
        for shards in self._all_shards:
            gradients = {i: step.gradients[i] for i in rest if self._shards[i] == shards}
            self._squares_by_torch.append(
                records.sums_of_squares(gradients, self.record, are_scaled)
            )
            total = self._squares_by_torch[-1].sums.sum()
            for part in (part for part in self.native if part.shards == shards):
                part.table.decide(_ONLY_THE_SUM, own := records.new_record(part.device))
                total += own[SUM_OF_SQUARES].to(total.device)
            _sharding.all_reduce_(total, shards, "SUM")
            sums.append(total)
        return torch.stack(sums).sum()

    def _torch_part(self, rest: list[int], gradients: list[Any], rules: list[Rule]) -> _TorchPart:
        """Validates the parameters at the indices `rest`, which no native kernel steps.

        It returns them split into those for torch's fused operators, and those stepped one by one.
        The result is cached until the gradients' metadata or the hyperparameters' types change.
        """
        parameters, takes = self._parameters, [rule.has_fused_operator for rule in rules]
        key = rest, _gradient_metadata([gradients[i] for i in rest]), takes
        if self._by_torch is None or self._by_torch.key != key:
            for i in rest:
                _require_steppable(parameters[i], gradients[i], rules[parameters[i].group])
            fused = [
                i
                for i in rest
                if not (self._exact or i in self._overlapping or gradients[i].is_sparse)
                and takes[parameters[i].group]
                and suits_fused_operators(parameters[i])
            ]
            foreach = ForeachStep([parameters[i] for i in fused], [gradients[i] for i in fused])
            self._by_torch = _TorchPart(key, fused, foreach, sorted(set(rest).difference(fused)))
        return self._by_torch


def _sharing_memory(parameters: Sequence[Parameter]) -> set[int]:
    """The indices of parameters whose memory overlaps, which must be stepped one at a time."""
    owned = [
        (i, tensor)
        for i, p in enumerate(parameters)
        for tensor in (p.weights, *p.moments, p.steps)
        if tensor is not None
    ]
    return {owned[k][0] for group in memory.overlapping([t for _, t in owned]) for k in group}


def _gradient_metadata(gradients: list[Tensor]) -> list[Any]:
    """Returns the gradients' types, dtypes, devices, shapes and memory layouts, as a cache key.

    While it stays equal, the gradients need no new validation. With `map`, the loops run in C.
    """
    kinds = list(map(attrgetter("__class__", "layout", "dtype", "device", "shape"), gradients))
    plain = [
        g for g, kind in zip(gradients, kinds, strict=True) if kind[:2] == (Tensor, torch.strided)
    ]
    sizes = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, plain))
    views = (map(read, plain) for read in (Tensor.stride, Tensor.storage_offset, Tensor.is_neg))
    return [*kinds, *zip(sizes, *views, strict=True)]


def _require_steppable(parameter: Parameter, gradient: Tensor, rule: Rule) -> None:
    name, weights = f"parameter {parameter.position}", parameter.weights
    if gradient.shape != weights.shape or gradient.device != weights.device:
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)} on {weights.device}, but its gradient has "
            f"{tuple(gradient.shape)} on {gradient.device}"
        )
    if not gradient.is_sparse:
        memory.require_readable(gradient, f"the gradient of {name}")
    elif not rule.takes_sparse_gradients:
        raise RuntimeError(
            f"{type(rule).__name__} cannot take the sparse gradient of {name}; "
            "use SGD or torch's SparseAdam for it"
        )
