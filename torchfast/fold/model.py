"""fuse_model."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from torchfast._modules import copy_model, named_modules, refuse_tensors, require_module, unwrap
from torchfast._running import Example, tensors_in
from torchfast.fold import probe
from torchfast.fold import verify as verification
from torchfast.fold.planner import Plan, is_norm
from torchfast.fold.record import Record
from torchfast.fold.report import Folded, FoldReport, Skipped
from torchfast.fold.rewrite import Unfit, rewrite_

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
) -> tuple[Model, FoldReport]:
    """Folds every BatchNorm that a run of `model(*args, **kwargs)` shows to be foldable.

    Returns the folded model, in eval mode, and a report with the reason for each one left. Only
    the paths that the examples take are proved; `more_examples` are further `(args, kwargs)`.
    `exclude` names modules that must not change, with all that they contain. On an error `model`
    is as it was, also with `inplace=True`.
    """
    examples = [Example.of(args, kwargs), *map(_further_example, more_examples)]
    require_module(model)
    banned = dict.fromkeys(_excluded(model, exclude), "was excluded")
    refuse_tensors(model, lambda t: t.is_meta, "is on the meta device; folding needs the values")

    with torch.inference_mode(False):
        trial = _Folding(copy_model(model), examples, banned)
        if (relaid := trial.relaid()) and not trial.runs():
            banned |= dict.fromkeys(relaid, "lays out its output as later code needs it")
            trial = _Folding(copy_model(model), examples, banned)
        report = trial.report(trial.verify(unwrap(model)) if verify else None)
        if not inplace:
            return trial.model, report
        del trial
        _Folding(model, examples, banned)
        return model, report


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
    """Folds `model` in place. `banned` has the reason for each name that must not change."""

    def __init__(self, model: Any, examples: list[Example], banned: dict[str, str]) -> None:
        self.model, self._examples = model.eval(), examples
        self._names = {module: names[0] for module, names in named_modules(model).items()}
        self._norms = list(filter(is_norm, self._names))
        self._watched = {m for m in self._names if isinstance(m, probe.LAYERS)} | {*self._norms}
        record = Record(unwrap(model), self._watched)
        self._expected = [record.run(example) for example in examples]

        reasons = {module: banned[name] for module, name in self._names.items() if name in banned}
        while True:
            with torch.no_grad():
                self._plan = Plan(record, self._names, reasons)
            try:
                return rewrite_(self._plan)
            except Unfit as unfit:
                reasons[unfit.module] = f"cannot take it: {unfit}"

    def relaid(self) -> list[str]:
        return [self._names[norm] for norm in self._plan.into if self._plan.changes_layout(norm)]

    def runs(self) -> bool:
        try:
            for example in self._examples:
                verification.run(self.model, example)
        except RuntimeError:  # a `view` of a tensor that is no longer contiguous
            return False
        return True

    def verify(self, original: nn.Module) -> float:
        tolerance, largest = verification.tolerance_for(self.model), 0.0
        for example, expected in zip(self._examples, self._expected, strict=True):
            if next(tensors_in(expected), None) is None and not isinstance(expected, list):
                raise ValueError("the model returns no tensor to compare; pass verify=False")
            try:
                found = verification.run(self.model, example)
            except Exception as error:
                raise ValueError(
                    f"the folded model fails with {error!r}. If it reads an attribute of a "
                    "BatchNorm, name that in exclude=. Your model is unchanged."
                ) from error
            difference, fits = verification.compare(expected, found, tolerance)
            if not fits:
                names = {self._names[module] for module in self._watched - self._plan.altered}
                where = verification.first_difference(
                    original, self.model, example, names, tolerance
                )
                raise ValueError(
                    f"folding changes an output by {difference:.3g}, more than {tolerance:.1e} of "
                    f"its size; {where}. Name the cause in exclude=. Your model is unchanged."
                )
            largest = max(largest, difference)
        return largest

    def report(self, max_error: float | None) -> FoldReport:
        names, plan = self._names, self._plan
        folded = [
            Folded(names[norm], tuple(names[module] for module in plan.into[norm]))
            for norm in self._norms
            if norm in plan.into
        ]
        skipped = [
            Skipped(names[norm], plan.stays[norm]) for norm in self._norms if norm in plan.stays
        ]
        return FoldReport(tuple(folded), tuple(skipped), max_error)
