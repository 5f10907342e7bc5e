"""`fuse_model`, which records a run of a model, plans the folds, applies and verifies them."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import fx, nn

from torchfast.common._contents import refuse_tensors
from torchfast.common._copying import copy_model, flatten_rnn_weights
from torchfast.common._running import Example
from torchfast.common._wrappers import named_modules, require_module, unwrap
from torchfast.fold import exported, libraries, probe
from torchfast.fold.merge.blocks import Merger
from torchfast.fold.merge.search import Merge, Search
from torchfast.fold.plain import become, shallow_twin
from torchfast.fold.planner import Plan, is_norm
from torchfast.fold.record import Record
from torchfast.fold.report import Folded, FoldReport, Merged, Skipped
from torchfast.fold.rewrite import Unfit, rewrite_
from torchfast.fold.verify import to_eval_mode, verify_example

Model = TypeVar("Model", bound=nn.Module)


def fuse_model(
    model: Model,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    inplace: bool = False,
    verify: bool = True,
    exclude: Iterable[str | nn.Module] = (),
    more_examples: Iterable[tuple[Any, Mapping[str, Any] | None]] = (),
    reparameterize: bool = False,
) -> tuple[Model, FoldReport]:
    """Folds every BatchNorm that a run of `model(*args, **kwargs)` shows to be foldable.

        fused, report = fuse_model(model, images, reparameterize=True)
        print(report)

    Args:
        model: The model to fold. It is folded as in eval mode, whichever mode it is in.
        args: An example input: a tensor, or a tuple of the positional arguments. The folds are
            checked only on the code paths that the examples take.
        kwargs: The keyword arguments of the example.
        inplace: Change `model` itself instead of a copy. After an error it is unchanged.
        verify: Compare the outputs with the original's, and raise ValueError if they differ.
        exclude: Modules, or their names, that must not change. Their submodules are excluded too.
        more_examples: Further `(args, kwargs)` pairs, which cover further code paths.
        reparameterize: Also merge linear branches into one layer, and fold BatchNorms across sums,
            averages and splits. This changes the keys of the folded model's `state_dict`.

    Returns:
        The folded model in eval mode, and a `FoldReport` that says where each BatchNorm went or why
        it was left.
    """
    examples = [Example.of(args, kwargs), *map(_further_example, more_examples)]
    require_module(model)
    banned = _excluded(model, exclude)
    refuse_tensors(model, lambda t: t.is_meta, "is on the meta device; folding needs the values")

    with torch.inference_mode(False), _collector_paused():
        trial = _Folding(_runnable_copy(model), examples, banned, reparameterize, original=model)
        report = trial.fold()
        if verify:
            report = replace(report, max_error=trial.verify(unwrap(model)))
        if report.folded or report.merged:
            libraries.warn_of_save_pretrained(unwrap(model))
        if not inplace:
            return trial.model, report
        unfit = trial.unfit
        del trial
        with _restored_on_error(model):
            _Folding(model, examples, banned, reparameterize).fold(report, unfit)
        return model, report


@contextmanager
def _restored_on_error(model: nn.Module) -> Iterator[None]:
    """Restores the modules but not their tensors, which are written only once nothing can fail."""
    saved = {module: shallow_twin(module) for module in model.modules()}
    try:
        yield
    except BaseException:
        for module, before in saved.items():
            become(module, before)
            if isinstance(module, fx.GraphModule):
                module.recompile()
        raise


def _runnable_copy(model: nn.Module) -> nn.Module:
    copied = copy_model(model)
    flatten_rnn_weights(copied)
    return copied


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, whose scans of the copy and its record double the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _further_example(pair: Any) -> Example:
    if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], Mapping | None)):
        raise TypeError("each of more_examples must be a pair (args, kwargs); kwargs may be None")
    return Example.of(*pair)


def _excluded(model: nn.Module, exclude: Iterable[str | nn.Module]) -> set[str]:
    if exclude == ():
        return set()
    names = named_modules(model)
    modules: dict[Any, nn.Module] = {name: m for m, aliases in names.items() for name in aliases}
    modules |= {module: module for module in model.modules()}
    found = set()
    for item in [exclude] if isinstance(exclude, str | nn.Module) else exclude:
        if item not in modules:
            what = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
            raise ValueError(f"exclude has {what}, which is no module of the model")
        found |= {names[module][0] for module in named_modules(modules[item])}
    return found


class _Folding:
    """Records `model`, to fold it in place. `excluded` names the modules that must not change."""

    def __init__(
        self,
        model: Any,
        examples: list[Example],
        excluded: set[str],
        reparameterize: bool,
        original: Any = None,
    ) -> None:
        to_eval_mode(model)
        self.model, self._examples, self._original = model, examples, original
        self._reparameterize = reparameterize
        self.unfit: dict[str, str] = {}  # by name, why a module cannot store its folded weights
        self._name_modules()
        self._banned = {m: "was excluded" for m, name in self._names.items() if name in excluded}
        self._norms = list(filter(is_norm, self._names))
        self._merger: Merger | None = None
        self._merged_into: dict[nn.Module, str] = {}
        self._programs = [
            module
            for module in self._names
            if reparameterize and isinstance(module, fx.GraphModule) and module not in self._banned
            if exported.restore_modules_(module)
        ]
        self._expected = self._run()

    def _name_modules(self) -> None:
        self._names = {module: names[0] for module, names in named_modules(self.model).items()}

    def _run(self) -> list[Any]:
        self._watched = {m for m in self._names if isinstance(m, probe.LAYERS) or is_norm(m)}
        self._record = Record(
            unwrap(self.model), self._watched, self._original, self._reparameterize
        )
        return [self._record.run(example) for example in self._examples]

    def _new_plan(self, extended: bool) -> Plan:
        with torch.no_grad():
            return Plan(self._record, self._names, self._banned, extended)

    def fold(self, expected: FoldReport | None = None, unfit: Mapping[str, str] = {}) -> FoldReport:
        """Plans and applies the folds, planning again if a module cannot store its new weights.

        For an in-place fold, `expected` and `unfit` are the results of the trial on a copy.
        """
        if self._reparameterize:
            self._merge()
        self._banned |= {m: unfit[name] for m, name in self._names.items() if name in unfit}
        while True:
            self._plan = self._new_plan(self._reparameterize)
            report = self._report()
            if expected and (expected.folded, expected.merged) != (report.folded, report.merged):
                raise ValueError("the model runs differently from its copy; use inplace=False")
            try:
                rewrite_(self._plan, self._merger.exact if self._merger else {})
                break
            except Unfit as error:
                reason = self._banned[error.module] = f"cannot take it: {error}"
                self.unfit[self._names[error.module]] = reason
        for program in self._programs:
            exported.remove_identities_(program)
        libraries.disarm_folding_methods_(
            self.model,
            {*self._plan.into, *self._plan.after, *self._plan.before, *self._merged_into},
        )
        return report

    def _merge(self) -> None:
        norms = self._new_plan(extended=False).norms
        model = unwrap(self.model)
        self._merger = Merger(model, self._examples, self._record, norms, self._names, self._banned)
        self._merger.merge_()
        if self._merger.merged:
            self._name_modules()
            self._run()
            self._merged_into = self._merger.remove_unused_(self._record)

    def verify(self, original: nn.Module) -> float:
        unaltered = self._watched & self._record.calls.keys() - self._plan.altered
        if self._programs:  # the original does not call its layers as modules
            unaltered = set()
        names = {self._names[module] for module in unaltered} - {
            *(each.name for each in self._merges())
        }
        pairs = zip(self._examples, self._expected, strict=True)
        return max(verify_example(original, self.model, *pair, names) for pair in pairs)

    def _merges(self) -> tuple[Merged, ...]:
        """The merged layers, in the order of the model's modules."""
        merged = self._merger.merged if self._merger else {}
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
        return self._with_further_gains(report, left)

    def _with_further_gains(self, report: FoldReport, left: list[nn.Module]) -> FoldReport:
        """Adds to the report an estimate of what `reparameterize=True` would merge and fold."""

        def veto(merge: Merge) -> str | None:
            return "excluded" if any(step.module in self._banned for step in merge.steps) else None

        merges = Search(self._record, self._plan.norms, {}, veto).merges
        taken_out = {step.module for merge in merges for step in merge.steps}
        sole_readers = (merge.output.readers for merge in merges if len(merge.output.readers) == 1)
        taken_out.update(step.module for [step] in sole_readers if step.module in self._plan.norms)
        if any(norm in self._plan.norms and norm not in taken_out for norm in left):
            taken_out.update(self._new_plan(extended=True).into)
        in_programs = {
            part for m in self._names if isinstance(m, fx.GraphModule) for part in m.modules()
        }
        taken_out.update(norm for norm in left if norm in in_programs and type(norm) is nn.Module)
        return replace(
            report, further_merges=len(merges), further_folds=len(taken_out.intersection(left))
        )
