"""Finds in a record the groups of linear steps that one layer can replace.

The steps are visited in the order in which they ran. A base of a value is an earlier value from
which one convolution computes it. A merge that covers more steps supersedes the merges inside it,
unless it would cost more.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import nn

from torchfast.fold import probe
from torchfast.fold.affine import Weights
from torchfast.fold.merge import further_steps
from torchfast.fold.merge.convolution import Convolution, Geometry
from torchfast.fold.merge.steps import (
    LAYER,
    PADDING,
    SCALE,
    Context,
    LinearStep,
    Sum,
    classify,
    spatial_axes_of,
)
from torchfast.fold.plain import has_user_hooks
from torchfast.fold.record import Record, RecordedStep, Value

# The largest factor by which a merge may increase the MACs. Beyond it, merging does not pay.
MAX_GROWTH = 3
_MAX_BASES = 16  # so that a long linear chain is searched in linear time

Term = tuple[float, Value]


class Branch(NamedTuple):
    """Linear operations that lead from one recorded tensor to another, seen as one convolution.

    `steps` holds the operations, and `geometry` the settings of the equivalent convolution.
    """

    geometry: Geometry | str  # a string says why no single convolution equals the steps
    steps: frozenset[RecordedStep] = frozenset()
    in_series: frozenset[RecordedStep] = frozenset()  # the layers and poolings that follow another
    has_kernel: bool = False

    def then(self, step: RecordedStep, linear: LinearStep) -> "Branch":
        has_kernel = linear.kind not in (SCALE, PADDING)
        return Branch(
            _joined(Geometry.then, self.geometry, linear.geometry),
            self.steps | {step},
            self.in_series | {step} if has_kernel and self.has_kernel else self.in_series,
            has_kernel or self.has_kernel,
        )

    def plus(self, other: "Branch") -> "Branch":
        return Branch(
            _joined(Geometry.plus, self.geometry, other.geometry),
            self.steps | other.steps,
            self.in_series | other.in_series,
            self.has_kernel or other.has_kernel,
        )


def _joined(
    join: Callable[[Geometry, Geometry], Geometry | str], a: Geometry | str, b: Geometry | str
) -> Geometry | str:
    return a if isinstance(a, str) else b if isinstance(b, str) else join(a, b)


@dataclass(eq=False)
class Merge:
    """A group of recorded linear operations that one conv or Linear can replace.

    The tensor `output` equals that layer applied to the tensor `base`, plus `other_terms`: the
    `(factor, tensor)` terms of a sum that stay outside the layer.
    """

    base: Value
    output: Value
    terms: list[Term]
    other_terms: list[Term]
    branch: Branch
    steps: dict[RecordedStep, LinearStep | Sum]  # the steps that the merge replaces, in order

    @property
    def geometry(self) -> Geometry:
        assert isinstance(self.branch.geometry, Geometry)
        return self.branch.geometry

    @property
    def layers(self) -> dict[RecordedStep, LinearStep]:
        steps = self.steps.items()
        return {s: each for s, each in steps if isinstance(each, LinearStep) and each.kind == LAYER}

    @property
    def all_steps(self) -> set[RecordedStep]:
        """The recorded operations that the merge replaces, with auxiliary ones such as views."""
        return set(self.steps).union(*(linear.helpers for linear in self.steps.values()))

    @property
    def macs_before(self) -> int:
        geometries = {step: linear.geometry for step, linear in self.layers.items()}
        return sum(
            g.macs(s.outputs[0].shape) for s, g in geometries.items() if isinstance(g, Geometry)
        )

    @property
    def macs_after(self) -> int:
        return self.geometry.macs(self.output.shape)

    @property
    def steps_replaced(self) -> int:
        return len(self.steps) - len(self.other_terms)

    def convolution(self) -> Convolution:
        known = {
            self.base: Convolution.identity(self.geometry.in_channels, len(self.geometry.axes))
        }

        def total(terms: "list[Term] | tuple[Term, ...]") -> Convolution:
            return functools.reduce(Convolution.plus, (known[v].scaled(f) for f, v in terms))

        for step, linear in self.steps.items():
            if step not in self.branch.steps:
                continue
            if isinstance(linear, Sum):
                result = total(linear.terms)
            elif linear.border is None:
                result = known[linear.input].then(linear.convolution())
            else:
                assert isinstance(linear.geometry, Geometry)
                result = known[linear.input]
                result = result._replace(geometry=result.geometry.behind(linear.geometry))
            known[step.outputs[0]] = result
        return total(self.terms)


class Search:
    """Finds, in a recorded run, the groups of linear operations that one layer can replace.

    `merges` holds the groups, which do not overlap, and `refused` the sums of linear branches that
    cannot be merged, each with the reason. `reason_to_skip` returns the caller's own reason against
    a merge, or None.

    `finds_all` is for `reparameterize="all"`. It also merges explicit padding, sums and means of a
    `torch.stack`, matmuls with a constant weight, weights that are recomputed on each call (as in
    LoRA), and per-channel scales before a layer or after a Linear. Without it, every version of
    torchfast must find the same merges, so that a `state_dict` saved by one loads in another.
    """

    def __init__(
        self,
        record: Record,
        norms: Mapping[nn.Module, probe.Norm],
        exact: Mapping[nn.Module, Weights],
        reason_to_skip: Callable[[Merge], str | None],
        finds_all: bool = False,
    ) -> None:
        self._reason_to_skip, self._finds_all = reason_to_skip, finds_all
        further = further_steps.RULES if finds_all else {}
        ranks = set(map(spatial_axes_of, record.steps)) | ({0} if finds_all else set())
        self._merge_of: dict[RecordedStep, Merge] = {}
        self._refusals: list[tuple[Merge, str]] = []
        for spatial in sorted(ranks - {None}):  # type: ignore[type-var]
            assert spatial is not None
            self._context = Context(spatial, norms, exact)
            self._linear: dict[RecordedStep, LinearStep | Sum] = {}
            self._branches: dict[Value, dict[Value, Branch]] = {}
            found = {step: classify(step, self._context, further) for step in record.steps}
            helpers = {step for linear in found.values() if linear for step in linear.helpers}
            for step, linear in found.items():
                if linear and step not in helpers:
                    self._visit(step, linear)
        self.merges = sorted(set(self._merge_of.values()), key=lambda m: next(iter(m.steps)).time)

    @property
    def refused(self) -> list[tuple[Merge, str]]:
        # A sum's last refusal covers the most terms.
        kept: dict[RecordedStep, tuple[Merge, str]] = {}
        for merge, reason in self._refusals:
            owners = {self._merge_of.get(step) for step in merge.branch.steps}
            if None in owners or len(owners) > 1:
                kept[next(iter(merge.layers))] = merge, reason
        return list(kept.values())

    def _branches_to(self, value: Value) -> dict[Value, Branch]:
        """Maps each tensor from which linear operations compute `value` to those operations.

        The nearest tensor comes first: `value` itself, with no operations.
        """
        spatial = self._context.spatial
        identity = Branch(Geometry.per_channel(value.shape[-1 - spatial], spatial, has_bias=False))
        return {value: identity, **self._branches.get(value, {})}

    def _visit(self, step: RecordedStep, linear: LinearStep | Sum) -> None:
        self._linear[step] = linear
        output = step.outputs[0]
        if isinstance(linear, Sum):
            terms = [self._branches_to(value) for _, value in linear.terms]
            sums = {
                base: functools.reduce(Branch.plus, (term[base] for term in terms))
                for base in terms[0]
                if all(base in term for term in terms)
            }
            self._branches[output] = {
                k: b._replace(steps=b.steps | {step}) for k, b in sums.items()
            }
            candidates = list(self._merges_of_sum(output))
        else:
            bases = islice(self._branches_to(linear.input).items(), _MAX_BASES)
            self._branches[output] = {
                b: self._extend_branch(b, branch, step, linear) for b, branch in bases
            }
            candidates = list(self._merges_of_chain(step, output))
        if candidates:
            best = max(candidates, key=self._benefit)
            for superseded in self._overlapped_by(best):
                for its_step in superseded.all_steps:
                    del self._merge_of[its_step]
            self._merge_of.update(dict.fromkeys(best.all_steps, best))

    def _extend_branch(
        self, base: Value, branch: Branch, step: RecordedStep, linear: LinearStep
    ) -> Branch:
        """Returns `branch`, the linear operations from the tensor `base`, with `step` appended.

        `linear` describes `step` as a convolution. A padding with nonzero values can be merged only
        if it pads a 1x1 branch with that branch's bias, which equals padding `base` with zeros.
        """
        longer = branch.then(step, linear)
        if linear.border is None or isinstance(branch.geometry, str):
            return longer
        if branch.geometry.is_pointwise and isinstance(linear.geometry, Geometry):
            bias = self._merge(base, linear.input, [(1, linear.input)], [], []).convolution().bias
            if torch.allclose(bias, linear.border, rtol=1e-12, atol=1e-14):
                return longer._replace(geometry=branch.geometry.behind(linear.geometry))
        return longer._replace(geometry="a branch is padded with other values than its own bias")

    def _merges_of_chain(self, last: RecordedStep, output: Value) -> Iterator[Merge]:
        """Yields the ways to replace a chain of operations that ends in `last` by one layer.

        A chain is layers in series, or a scale after a convolution or after another merge. `output`
        is the result of `last`.
        """
        source = last.inputs[0].source
        follows_function = source is not None and source.name == "convolution"
        if last.name == "clone" or (last.module in self._context.norms and not follows_function):
            return  # a BatchNorm after a layer is folded without rewriting any forward
        for base, branch in self._branches[output].items():
            saves_a_weight = self._finds_all and _computes_its_weight(last, self._linear[last])
            if (len(branch.steps) > 1 or saves_a_weight) and isinstance(branch.geometry, Geometry):
                merge = self._merge(base, output, [(1, output)], [], [])
                saves_work = branch.in_series or saves_a_weight or self._saves_a_scale(merge)
                if not (saves_work or self._overlapped_by(merge)):
                    continue
                if self._is_new(merge) and not self._refusal_reason(merge):
                    yield merge

    def _saves_a_scale(self, merge: Merge) -> bool:
        """Whether `merge` absorbs a per-channel scale into a layer, and so is worth making.

        A Linear would gain too little, so it counts only with `reparameterize="all"`. In that mode
        a BatchNorm module does not count as a scale.
        """
        if self._finds_all:
            kinds = ((step, getattr(each, "kind", None)) for step, each in merge.steps.items())
            return any(kind == SCALE and not s.module and s.name != "clone" for s, kind in kinds)
        scales = (step for step in merge.steps if step not in merge.layers)
        is_scaled = any(
            step.module or not step.name.startswith(("add", "clone")) for step in scales
        )
        return is_scaled and self._context.spatial > 0

    def _merges_of_sum(self, output: Value) -> Iterator[Merge]:
        additions: list[RecordedStep] = []
        terms = self._terms_of(output, additions)
        by_base: dict[Value, dict[int, Branch]] = defaultdict(dict)
        for index, (_, value) in enumerate(terms):
            for base, branch in self._branches_to(value).items():
                by_base[base][index] = branch

        def merge_of(base: Value, chosen: list[int]) -> Merge:
            others = [term for index, term in enumerate(terms) if index not in chosen]
            return self._merge(base, output, [terms[index] for index in chosen], others, additions)

        for base, branches in by_base.items():
            if len(branches) < 2 or not self._is_new(whole := merge_of(base, list(branches))):
                continue
            if not (reason := self._refusal_reason(whole)):
                yield whole
                continue
            if _diverge_at_base(branches):
                self._refusals.append((whole, reason))
            # Some of the branches may still fit together.
            for first in {branch.geometry: index for index, branch in branches.items()}.values():
                chosen = [first]
                for index in branches:
                    if index != first and not self._refusal_reason(
                        merge_of(base, [*chosen, index])
                    ):
                        chosen.append(index)
                if len(chosen) > 1 and self._is_new(merge := merge_of(base, sorted(chosen))):
                    yield merge

    def _terms_of(self, output: Value, additions: list[RecordedStep]) -> list[Term]:
        """Flattens the nested additions that compute `output` into `(factor, tensor)` terms.

        The recorded addition operations are appended to `additions`.
        """
        terms: list[Term] = []
        pending: list[Term] = [(1, output)]
        while pending:
            factor, value = pending.pop()
            linear = self._linear.get(value.source) if value.source else None
            if (
                value.source
                and isinstance(linear, Sum)
                and (value is output or len(value.readers) == 1)
            ):
                additions.append(value.source)
                pending += [(factor * inner, term) for inner, term in reversed(linear.terms)]
            else:
                terms.append((factor, value))
        return terms

    def _merge(
        self,
        base: Value,
        output: Value,
        terms: list[Term],
        others: list[Term],
        additions: list[RecordedStep],
    ) -> Merge:
        branch = functools.reduce(
            Branch.plus, (self._branches_to(value)[base] for _, value in terms)
        )
        steps = sorted({*branch.steps, *additions}, key=lambda step: step.time)
        return Merge(base, output, terms, others, branch, {s: self._linear[s] for s in steps})

    def _overlapped_by(self, merge: Merge) -> set[Merge]:
        return {self._merge_of[step] for step in merge.all_steps if step in self._merge_of}

    def _is_new(self, merge: Merge) -> bool:
        """True if `merge` has a layer, and replaces more operations than the merges it overlaps.

        False if it begins with a lone per-channel scale, which is left to BatchNorm folding. With
        `reparameterize="all"`, that holds only for a BatchNorm or a `clone`.
        """
        first = [linear for step, linear in merge.steps.items() if merge.base in step.inputs]
        begins_with_scale = len(first) == 1 and getattr(first[0], "kind", None) == SCALE
        if self._finds_all and begins_with_scale:  # only a BatchNorm is left to the plain fold
            step = next(iter(merge.steps))
            begins_with_scale = step.module is not None or step.name == "clone"
        inner = self._overlapped_by(merge)
        is_larger = merge.steps_replaced > sum(each.steps_replaced for each in inner)
        return bool(merge.layers) and is_larger and not begins_with_scale

    def _macs_gained_in_series(self, merge: Merge) -> int | None:
        """Returns how many more multiply-adds `merge` saves than the earlier merges it overlaps.

        Returns None if it joins no layers in series beyond those that the earlier merges join.
        """
        inner = self._overlapped_by(merge)
        if not merge.branch.in_series.difference(*(each.branch.in_series for each in inner)):
            return None
        saved_inside = sum(each.macs_before - each.macs_after for each in inner)
        return merge.macs_before - merge.macs_after - max(saved_inside, 0)

    def _benefit(self, merge: Merge) -> tuple[int, int]:
        return self._macs_gained_in_series(merge) or 0, merge.steps_replaced

    def _refusal_reason(self, merge: Merge) -> str | None:
        if isinstance(merge.branch.geometry, str):
            return merge.branch.geometry
        if any(step.module and has_user_hooks(step.module) for step in merge.steps):
            return "a layer in a branch has a hook, which would no longer be called"
        if (gain := self._macs_gained_in_series(merge)) is not None and gain <= 0:
            return "one layer would cost no fewer MACs than its layers in series"
        if merge.layers and merge.macs_after > MAX_GROWTH * merge.macs_before:
            return f"one layer would cost {merge.macs_after / merge.macs_before:.1f} times the MACs"
        return _dataflow_refusal(merge) or self._reason_to_skip(merge)


def _computes_its_weight(step: RecordedStep, linear: LinearStep | Sum) -> bool:
    """Whether a recorded layer recomputes its weight on each call, as `F.linear(x, W + B @ A)`."""
    if isinstance(linear, Sum) or {step, *linear.helpers}.isdisjoint(linear.input.readers):
        return False  # a step inside a layer's call is not among the readers of its input
    value = linear.weight
    while value and value.source and (value.source.is_move or len(value.source.inputs) == 1):
        value = value.source.inputs[0]
    return value is not None and value.source is not None


def _diverge_at_base(branches: dict[int, Branch]) -> bool:
    """Whether the branches of a sum split at their common input, and so share no operation."""
    return not frozenset.intersection(*(branch.steps for branch in branches.values()))


def _dataflow_refusal(merge: Merge) -> str | None:
    """Returns why replacing the operations of `merge` by one layer would break other code, or None.

    Other code may need an intermediate tensor or an in-place write that would vanish, or may change
    an input in place between the operations.
    """
    steps = merge.all_steps
    times = sorted(step.time for step in steps)
    outputs = (step.outputs[0] for step in sorted(steps, key=lambda step: step.time))
    vanishing = [value for value in outputs if value is not merge.output]
    for step in merge.steps:
        if step.in_place:
            aliases = step.outputs[0].memory.values
            if aliases[0].source is None:
                return "a branch is added in place to a tensor from outside"
            vanishing += [v for v in aliases if v.source is None or v.source.time < times[-1]]
    for value in vanishing:
        if other := next((step for step in value.readers if step not in steps), None):
            return f"the result of a branch has another reader: {other.name}"
        is_view = value.source in steps - merge.steps.keys() and value.memory is merge.base.memory
        if value.memory.escaped and value.memory is not merge.output.memory and not is_view:
            return "the result of a branch is returned or kept"
    for value in (value for step in steps for value in step.inputs):
        if any(times[0] < time < times[-1] and time not in times for time in value.memory.writes):
            return "an input is changed in place between the branches"
    return None
