"""Folds one model in place: records a run, plans the folds, and applies them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import fx, nn

from torchfast.common._running import Example
from torchfast.common._wrappers import named_modules, unwrap
from torchfast.fold import computed_weights, dropouts, exported, libraries, probe
from torchfast.fold.merge import layer_scales
from torchfast.fold.merge.blocks import Merger
from torchfast.fold.merge.rewrite import Options, leaf_modules_for_search
from torchfast.fold.merge.search import Merge, Search
from torchfast.fold.planner import Plan, is_norm, norms_to_read
from torchfast.fold.record import Record
from torchfast.fold.report import Folded, FoldReport, Merged, Skipped
from torchfast.fold.rewrite import UnstorableWeightsError, rewrite_
from torchfast.fold.verify import to_eval_mode, verify_example


class Request(NamedTuple):
    """The settings of a `fuse_model` call: example inputs, exclusions and `reparameterize`.

    `excluded` maps the name of each module that must not change to the reason.
    """

    examples: list[Example]
    excluded: Mapping[str, str]
    reparameterize: bool | Literal["all"]


class Folding:
    """Folds the BatchNorms of `model` into its layers, in place, when `fold` is called.

    If `model` is a copy, `original` is the model it was copied from, whose weights it must not use.
    """

    def __init__(self, model: Any, request: Request, original: Any = None) -> None:
        self._examples, excluded, self._reparameterize = request
        self._finds_all = self._reparameterize == "all"
        self.model, self._original = model, original
        self._name_modules()
        self._norms = list(filter(is_norm, self._names))
        is_in_inference = not all(each.training for each in (unwrap(model), *self._norms))
        self._dropouts = dropouts.active_dropouts(self._names) if is_in_inference else []
        to_eval_mode(model)
        self._dropped = libraries.children_dropped_by_own_fold(unwrap(model), self._examples[0])
        self._stored: dict[nn.Module, Merged] = {}
        # By name, why a module cannot store its folded weights.
        self.unstorable: dict[str, str] = {}
        self._excluded = {m: excluded[name] for m, name in self._names.items() if name in excluded}
        self._merger: Merger | None = None
        self._merged_into: dict[nn.Module, str] = {}
        self._programs = [
            module
            for module in self._names
            if self._reparameterize and isinstance(module, fx.GraphModule)
            if module not in self._excluded and exported.restore_modules_(module)
        ]

    def _name_modules(self) -> None:
        self._names = {module: names[0] for module, names in named_modules(self.model).items()}

    def _run(self) -> list[Any]:
        self._leaf_modules = {m for m in self._names if isinstance(m, probe.LAYERS) or is_norm(m)}
        if self._merger:  # a layer with a rewritten forward calls a merged layer, so is not a leaf
            self._leaf_modules -= self._merger.blocks
        if self._finds_all:
            self._leaf_modules.update(filter(probe.is_deformable, self._names))
        self._record = Record(
            unwrap(self.model), self._leaf_modules, self._original, bool(self._reparameterize)
        )
        return [self._record.run(example) for example in self._examples]

    def _new_plan(self, reparameterize: bool | Literal["all"]) -> Plan:
        with torch.no_grad():
            return Plan(self._record, self._names, self._excluded, reparameterize)

    def fold(
        self, expected: FoldReport | None = None, unstorable: Mapping[str, str] = {}
    ) -> FoldReport:
        """Folds the model's BatchNorms and returns the report.

        If a module cannot store its new weights, the folds are planned again without it. When the
        folds were first tried on a copy, `expected` is the copy's report, which must be matched,
        and `unstorable` gives by name why modules of the copy could not store their weights.
        """
        with dropouts.marked(self._dropouts):
            self._expected = self._run()
            if self._finds_all:
                self._add_stored_rows(layer_scales.fold_(self._record, self._names, self._excluded))
            if self._reparameterize:
                self._merge(follows_state=False)
                self._after_merging()
        self._excluded |= {
            m: unstorable[name] for m, name in self._names.items() if name in unstorable
        }
        while True:
            self._plan = self._new_plan(self._reparameterize)
            report = self._report()
            if expected and (expected.folded, expected.merged) != (report.folded, report.merged):
                raise ValueError(
                    "the model runs differently from the copy on which the folds were tried; "
                    "use inplace=False"
                )
            try:
                rewrite_(self._plan, self._merger.exact if self._merger else {})
                break
            except UnstorableWeightsError as error:
                reason = self._excluded[error.module] = f"cannot store the folded weights: {error}"
                self.unstorable[self._names[error.module]] = reason
        self._finish({*self._plan.into, *self._plan.after, *self._plan.before})
        return report

    def _finish(self, folded: set[nn.Module]) -> None:
        for program in self._programs:
            exported.remove_identities_(program)
        changed = {*folded, *self._merged_into}
        libraries.disable_folding_methods_(self.model, changed, self._dropped)
        if self._merger:
            self._merger.guard_forwards_()
            changed.update(self._merger.merged, self._stored)
        libraries.refuse_save_pretrained_(self.model, changed)

    def _merge(self, follows_state: bool) -> None:
        norms, record = self._new_plan(False).norms, self._record
        if self._finds_all:
            norms = norms_to_read(record) | norms
            record = self._record_for_all(norms)
        options = Options(self._finds_all, follows_state)
        merger = self._merger = Merger(
            unwrap(self.model), self._examples, record, norms, self._names, self._excluded, options
        )
        merger.merge_()
        if merger.merged:
            self._name_modules()
            self._run()
            self._merged_into = merger.remove_unused_(self._record)

    def _after_merging(self) -> None:
        assert self._merger is not None
        if self._finds_all:
            self._add_stored_rows(
                computed_weights.store_(self._record, self._names, self._excluded)
            )
        else:
            left = norms_to_read(self._record) | dict(self._merger.norms)
            self._merger.add_what_only_all_merges(self._record_for_all(left), left)

    def _add_stored_rows(self, rows: dict[nn.Module, Merged]) -> None:
        """Saves `rows`, the report entries of layers that got new weights, for the final report.

        If there are any, the model has changed, so its run on the examples is recorded again.
        """
        if rows:
            self._stored |= rows
            self._name_modules()
            self._run()

    def _record_for_all(self, norms: Mapping[nn.Module, probe.Norm]) -> Record:
        model = unwrap(self.model)
        record = Record(
            model, leaf_modules_for_search(model, norms, True), None, follow_modules=True
        )
        for example in self._examples:
            record.run(example)
        return record

    def verify(self, original: nn.Module, is_only_rounding: Callable[[Example], bool]) -> float:
        unaltered = self._leaf_modules & self._record.calls.keys() - self._plan.altered
        if self._programs:  # the original does not call its layers as modules
            unaltered = set()
        names = {self._names[module] for module in unaltered} - {
            *(each.name for each in self._merges())
        }
        pairs = zip(self._examples, self._expected, strict=True)
        return max(
            verify_example(original, self.model, *pair, names, is_only_rounding) for pair in pairs
        )

    def _merges(self) -> tuple[Merged, ...]:
        """Returns the report's rows for the merged layers, in the order of the model's modules."""
        merged = self._stored | (self._merger.merged if self._merger else {})
        return tuple(merged[module] for module in self._names if module in merged)

    def _report(self) -> FoldReport:
        names, plan = self._names, self._plan
        into = {norm: tuple(names[module] for module in each) for norm, each in plan.into.items()}
        into |= {module: (name,) for module, name in self._merged_into.items()}
        folded = tuple(Folded(names[norm], into[norm]) for norm in self._norms if norm in into)
        left = [norm for norm in self._norms if norm not in into]
        report = FoldReport(folded, tuple(Skipped(names[m], plan.reasons[m]) for m in left), None)
        if self._merger:
            return replace(report, merged=self._merges(), unmerged=tuple(self._merger.unmerged))
        return self._with_reparameterize_estimate(report, left)

    def _with_reparameterize_estimate(
        self, report: FoldReport, left: list[nn.Module]
    ) -> FoldReport:
        """Adds to the report an estimate of what `reparameterize=True` would merge and fold."""

        def reason_to_skip(merge: Merge) -> str | None:
            return (
                "excluded" if any(step.module in self._excluded for step in merge.steps) else None
            )

        merges = Search(self._record, self._plan.norms, {}, reason_to_skip).merges
        taken_out = {step.module for merge in merges for step in merge.steps}
        sole_readers = (merge.output.readers for merge in merges if len(merge.output.readers) == 1)
        taken_out.update(step.module for [step] in sole_readers if step.module in self._plan.norms)
        if any(norm in self._plan.norms and norm not in taken_out for norm in left):
            taken_out.update(self._new_plan(True).into)
        in_programs = {
            part for m in self._names if isinstance(m, fx.GraphModule) for part in m.modules()
        }
        taken_out.update(norm for norm in left if norm in in_programs and type(norm) is nn.Module)
        return replace(
            report, further_merges=len(merges), further_folds=len(taken_out.intersection(left))
        )
