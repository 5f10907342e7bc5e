"""A step in which some groups take Muon's rule. It is composed of elementwise steps."""

from collections.abc import Mapping, Sequence
from itertools import islice, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfast.ops import internals, memory
from torchfast.ops.ema.blend import EmaStep
from torchfast.ops.ema.update import Tables
from torchfast.ops.optim import record as records
from torchfast.ops.optim.moments import FLOAT32
from torchfast.ops.optim.muon import rounds
from torchfast.ops.optim.muon.normuon import RowNormalizer
from torchfast.ops.optim.muon.spread import spread_of
from torchfast.ops.optim.record import StepOptions
from torchfast.ops.optim.rules import Muon, Rule, Sgd
from torchfast.ops.optim.step import Shards, StepKernels, ValidatedStep
from torchfast.ops.optim.walk import Parameter

_ANY_RULE = Sgd(0, 0, False)  # for kernels that only take the norm


class _Pass(NamedTuple):
    """The indices of some of the parameters in a Muon step, and the kernels that step them."""

    indices: list[int]
    kernels: StepKernels


class _Round(NamedTuple):
    work: rounds.Round
    first: _Pass  # writes the directions into scratch memory
    second: _Pass  # moves the weights
    normalize: RowNormalizer


class MuonStep(NamedTuple):
    gradients: list[Any]
    others: ValidatedStep
    halves: list[tuple[ValidatedStep, ValidatedStep]]  # of each round
    norm: ValidatedStep
    table: None = None  # no one native call does the whole step


class MuonKernels:
    """Runs the step of an optimizer in which some groups use Muon, with `StepKernels`' interface.

    It takes the norm of all gradients, and steps the other groups. Then, for as many Muon
    parameters at a time as fit the scratch memory, it writes the momentum updates there,
    orthogonalises them, and moves the weights. `wholes` are the parameters as the optimizer has
    them, possibly DTensors; the other arguments are those of `StepKernels`.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        wholes: Sequence[Tensor],
        rules: list[Rule],
        shards: Sequence[Shards],
        all_shards: Sequence[Shards],
        record: Tensor,
        exact: bool = False,
    ) -> None:
        self.record, self.skip_flag = record, records.skip_flag(record)
        self._unscaled = torch.zeros_like(record)  # the record with a factor of 1
        self._is_factor = torch.arange(len(record), device=record.device) == records.FACTOR
        bare = [
            p._replace(moments=(), steps=None, started=None, group=0, format=FLOAT32)
            for p in parameters
        ]
        self._norm = StepKernels(bare, [_ANY_RULE], shards, all_shards, record, exact=True)

        found = map(_item, range(len(parameters)), parameters, wholes, repeat(rules))
        items = [item for item in found if item is not None]
        divided = list(rounds.divide(items))
        sizes = rounds.scratch_sizes(divided).items()
        scratch = {key: torch.zeros(size, device=key[0], dtype=key[1]) for key, size in sizes}

        def part(members: dict[int, Parameter], rules: list[Rule], record: Tensor) -> _Pass:
            indices = sorted(members)
            own = [members[i] for i in indices]
            return _Pass(indices, StepKernels(own, rules, [()] * len(own), [()], record, exact))

        others = {i: p for i, p in enumerate(parameters) if not isinstance(rules[p.group], Muon)}
        self._others, self._rounds = part(others, rules, record), list[_Round]()
        # Both halves count the step, to seed their noise, so the second gets copies of the counts.
        self._counts: list[Tensor] = []
        self._copies: list[Tensor] = []
        row_states = {i: p.rows for i, p in enumerate(parameters) if p.rows is not None}
        for each in divided:
            each.bind(scratch)
            first = {i: parameters[i]._replace(weights=slot) for i, slot in each.slots.items()}
            second = {i: self._second_half(parameters[i]) for i in each.slots}
            moving = part(second, _second_halves(rules), self._unscaled)
            normalize = RowNormalizer(each, row_states)
            self._rounds.append(_Round(each, part(first, rules, record), moving, normalize))
        self._moving = [self._others.kernels, *(each.second.kernels for each in self._rounds)]
        self.native = [each for kernels in self._moving for each in kernels.native]

    def _second_half(self, parameter: Parameter) -> Parameter:
        steps = None
        if parameter.steps is not None:
            self._counts.append(parameter.steps)
            self._copies.append(steps := parameter.steps.clone())
        return parameter._replace(moments=(), steps=steps, format=FLOAT32)

    def move_weights(self, addresses: Mapping[int, int]) -> None:
        for kernels in self._moving:
            kernels.move_weights(addresses)

    def squares(self) -> dict[int, Tensor]:
        return self._norm.squares()

    def validate(self, gradients: list[Any], rules: list[Rule], options: StepOptions) -> MuonStep:
        def validate(each: _Pass) -> ValidatedStep:
            return each.kernels.validate([gradients[i] for i in each.indices], rules, options)

        others, halves, updates = validate(self._others), [], _second_halves(rules)
        for work, first, second, _ in self._rounds:
            directions = [None if gradients[i] is None else work.slots[i] for i in second.indices]
            halves.append((validate(first), second.kernels.validate(directions, updates, options)))
        norm = self._norm.validate(gradients, [_ANY_RULE], options)
        return MuonStep(gradients, others, halves, norm._replace(record=self.record))

    def take_norm(self, step: MuonStep) -> None:
        self._norm.take_norm(step.norm)

    def write(self, step: MuonStep, ema: EmaStep, tables: Tables) -> None:
        unused_tables = iter(tables)  # they are in the order of `native`

        def move_weights(kernels: StepKernels, own: ValidatedStep) -> None:
            kernels.write(own, ema, list(islice(unused_tables, len(kernels.native))))

        is_skipped = records.host_can_read(self.record) and bool(self.skip_flag)
        with memory.writing(inference=False):
            self._unscaled.copy_(self.record).masked_fill_(self._is_factor, 1)
            if self._counts:
                internals.copy_all_(self._copies, self._counts)
            move_weights(self._others.kernels, step.others)
            for each, halves in zip(self._rounds, step.halves, strict=True):
                work, first, second, normalize = each
                first.kernels.write(halves[0], ema, ())
                calls = list(work.before)
                for indices, products in () if is_skipped else work.products:
                    if any(step.gradients[i] is not None for i in indices):
                        calls += products
                for call in (*calls, *work.after):
                    call()
                normalize(step.gradients, self.skip_flag)
                move_weights(second.kernels, halves[1])


def _item(index: int, parameter: Parameter, whole: Tensor, rules: list[Rule]) -> rounds.Item | None:
    if not isinstance(rule := rules[parameter.group], Muon):
        return None
    name = f"parameter {parameter.position}"
    spread = spread_of(whole, rule.matrices, name)
    item = rounds.item_of(index, parameter.weights, rule.matrices, spread, name)
    return item if item.matrices.elements else None


def _second_halves(rules: list[Rule]) -> list[Rule]:
    return [rule.second_half() if isinstance(rule, Muon) else _ANY_RULE for rule in rules]
