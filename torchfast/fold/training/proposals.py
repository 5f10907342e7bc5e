"""Reads from a recorded run what each BatchNorm could be fused with, and what that would save."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from torchfast.fold.planner import is_norm
from torchfast.fold.record import Record, RecordedStep, Value
from torchfast.fold.training import activations, internals
from torchfast.fold.training.calls import Proposal
from torchfast.fold.training.convolving import Geometry, why_not_folded
from torchfast.fold.training.report import FusedNorm
from torchfast.ops.batch_norm import IDENTITY, RELU, Activation

# The usual operators that save their input for the backward pass. Used only for the report.
_SAVING = ("convolution", "mul", "mm", "addmm", "bmm", "max_pool", "avg_pool", "batch_norm")


def proposals_from(
    record: Record, names: Mapping[nn.Module, str], recomputes: bool
) -> Iterator[tuple[Proposal | None, FusedNorm]]:
    steps: dict[nn.Module, list[RecordedStep]] = defaultdict(list)
    for step in record.steps:
        if step.scope and step.call:
            steps[step.scope[-1].module].append(step)
    for norm, name in names.items():
        if not is_norm(norm) or isinstance(norm, nn.modules.instancenorm._InstanceNorm):
            continue
        calls = [_Call(*ends) for ends in _normalising_steps(steps[norm])]
        if reason := _why_not_fused(norm, bool(steps[norm]), calls):
            yield None, FusedNorm(name, None, None, reason, 0)
            continue
        proposal = calls[0].proposal(norm)
        if any(call.activation != proposal.activation for call in calls):
            proposal = dataclasses.replace(proposal, activation=IDENTITY)
        if not (recomputes and all(call.may_recompute for call in calls)):
            proposal = dataclasses.replace(proposal, may_recompute=False)
        if proposal.conv and not all(call.conv is proposal.conv for call in calls):
            proposal = dataclasses.replace(proposal, conv=None)
        rows = [call.outcome(name, proposal) for call in calls]
        yield proposal, rows[0]._replace(bytes_saved=sum(row.bytes_saved for row in rows))


def _why_not_fused(norm: nn.Module, was_called: bool, calls: list["_Call"]) -> str:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_synchronised = isinstance(norm, nn.SyncBatchNorm) and norm.training and is_distributed
    if is_synchronised and torch.distributed.get_world_size(norm.process_group) > 1:  # type: ignore[arg-type]
        return "its statistics are synchronized across ranks"
    if not was_called:
        return "the example does not call it"
    return "" if calls else "it neither calls F.batch_norm nor only multiplies and adds"


def _normalising_steps(steps: list[RecordedStep]) -> Iterator[tuple[RecordedStep, RecordedStep]]:
    """Yields the first and last operator of each batch normalisation among the recorded `steps`.

    A `batch_norm` operator is both. A FrozenBatchNorm gives its `mul` and its `add`.
    """
    for step in steps:
        if "batch_norm" in step.name:
            yield step, step
        elif step.name == "mul" and _has_constant_operand(step):
            after = _only_reader(step.outputs[0])
            if after in steps and after and after.name == "add" and _has_constant_operand(after):
                yield step, after


def _has_constant_operand(step: RecordedStep) -> bool:
    return [value.is_constant for value in step.inputs] == [False, True]


def _only_reader(value: Value) -> RecordedStep | None:
    """Returns the only operation that reads the recorded tensor `value`, or None.

    Also None if the model returns or keeps the tensor, unless that operation is in place.
    """
    if len(value.readers) != 1:
        return None
    return value.readers[0] if value.readers[0].in_place or not value.memory.escaped else None


def _modules_between(first: RecordedStep, second: RecordedStep) -> tuple[nn.Module, ...]:
    """Returns the modules whose calls end or begin between two recorded operations.

    These are the calls that enclose exactly one of the two.
    """
    return tuple(call.module for call in {*first.scope} ^ {*second.scope})


class _Call:
    """One normalisation in the run, with the conv before it and the activation after it."""

    def __init__(self, first: RecordedStep, last: RecordedStep) -> None:
        self._first, self._last, self._input = first, last, first.inputs[0]
        source, self._activated = self._input.source, last.outputs[0]
        self._conv_step: Any = None
        if source and source.name == "convolution" and source.scope and _only_reader(self._input):
            is_own = isinstance(source.scope[-1].module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
            self._conv_step = source if is_own else None
            is_edited = any(
                source.time < time <= last.time for v in source.inputs for time in v.memory.writes
            )
            if is_edited or isinstance(getattr(source.scope[-1].module, "padding", 0), str):
                self._conv_step = None
        self.conv = self._conv_step.scope[-1].module if self._conv_step else None

        self.activation, self._reader = IDENTITY, _only_reader(self._activated)
        if self._reader and self._reader.call:
            _, args, kwargs = self._reader.call
            if found := activations.of_operator(self._reader.name, args[1:], kwargs):
                self.activation, self._activated = found, self._reader.outputs[0]
        # A write through `.data` could not be noticed in a later run.
        finished = self._activated.source.time if self._activated.source else 0
        self.may_recompute = all(time <= finished for time in self._activated.memory.writes)

    def proposal(self, norm: nn.Module) -> Proposal:
        before = _modules_between(self._conv_step, self._first) if self.conv else ()
        after = (
            _modules_between(self._last, self._reader)
            if self._reader and self.activation != IDENTITY
            else ()
        )
        is_frozen_class = self._first is not self._last
        source = self._activated.source or self._last
        after_activation = {
            m for reader in self._activated.readers for m in _modules_between(source, reader)
        }
        modules = before, after, tuple(after_activation)
        return Proposal(
            norm, self.conv, self.activation, *modules, self.may_recompute, is_frozen_class
        )

    def outcome(self, name: str, proposal: Proposal) -> FusedNorm:
        activation = IDENTITY if internals.has_hooks(proposal.after) else proposal.activation
        obstacle, uses_batch = self._why_not_folded(proposal), proposal.uses_batch_statistics
        if obstacle and proposal.is_frozen_class:
            return FusedNorm(name, None, None, obstacle, 0)
        if obstacle:
            method, reason = "kernel", obstacle
        elif uses_batch:
            method, reason = (
                "covariance",
                "its statistics follow from the input of a widening 1x1 conv",
            )
        else:
            method, reason = "fold", "its statistics are frozen"
        if not obstacle and activation == RELU:
            activation = IDENTITY
        saved = self._tensors_saved(proposal, activation, is_folded=not obstacle)
        size = math.prod(self._input.shape) * self._input.dtype.itemsize
        shown = None if activation == IDENTITY else activations.NAMES.get(activation, "LeakyReLU")
        return FusedNorm(name, method, shown, reason, saved * size)

    def _why_not_folded(self, proposal: Proposal) -> str:
        if proposal.uses_batch_statistics and proposal.activation != IDENTITY:
            return "batch statistics before an activation cannot be folded"
        if proposal.conv is None:
            return "no fold: it is not the only reader of a conv with numeric padding"
        if internals.has_hooks(proposal.before):
            return "no fold: a hook sees the conv's output, or computes its weight"
        _, (_, weight, _, *geometry), _ = self._conv_step.call
        arguments = self._input.shape, weight.shape, Geometry(*geometry)
        return why_not_folded(*arguments, proposal.uses_batch_statistics)

    def _tensors_saved(self, proposal: Proposal, activation: Activation, is_folded: bool) -> int:
        """Returns how many fewer tensors autograd saves for backward once this BatchNorm is fused.

        Only tensors of the size of the BatchNorm's input count. `is_folded` says whether the
        BatchNorm is folded into its conv.
        """
        is_input_kept = not proposal.is_frozen_class
        if is_folded and activation == IDENTITY:
            return is_input_kept
        result = self._activated if activation == self.activation else self._last.outputs[0]
        values = (v for v in result.memory.values if v.source and v.source.time >= self._last.time)
        readers = (step.name for value in values for step in value.readers)
        is_read = any(kind in reader for reader in readers for kind in _SAVING)
        is_in_place = bool(self._reader and self._reader.in_place)
        keeps_output = activation == RELU or (
            is_in_place and activation not in (IDENTITY, *activations.NAMES)
        )
        plain = (
            is_input_kept
            + (activation != IDENTITY and not keeps_output)
            + (keeps_output or is_read)
        )
        return plain - 1 - (is_read and not proposal.may_recompute)
