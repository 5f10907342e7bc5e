"""Folds a copy of a model, verifies it, and leaves out the folds that fail on other inputs."""

from bisect import bisect_left
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from torchfast.common._copying import copy_model, flatten_rnn_weights
from torchfast.common._running import Example
from torchfast.common._wrappers import unwrap
from torchfast.fold.folding import Folding, Request
from torchfast.fold.variations import Variation, variation_of
from torchfast.fold.verify import compare_models, run_in_eval_mode


class Trial:
    """Folds the BatchNorms of a copy of `model`, so that the result can be checked against it.

    `model` does not change. The folded copy is `folding.model`, and `report` says what was folded.
    """

    def __init__(self, model: nn.Module, request: Request) -> None:
        self.original, self.request = unwrap(model), request
        self.folding = Folding(runnable_copy(model), request, original=model)
        self.report = self.folding.fold()

    def agrees_on(self, example: Example, expected: object) -> bool:
        folded = self.folding.model
        try:
            found = run_in_eval_mode(folded, example)
            fits = compare_models(self.original, folded, example, expected, found)[1]
        except Exception:  # the original runs on this input, so the folds are at fault
            return False
        return fits or self.is_only_rounding(example)

    def is_only_rounding(self, example: Example) -> bool:
        """Whether a mismatch between the folded and the original model on `example` is rounding.

        True if the model is float32, and the same folds give matching outputs in float64.
        """
        if (precise := self._in_float64) is None:
            return False
        example = example.map(_as_float64)
        try:
            expected = run_in_eval_mode(precise.original, example)
        except Exception:
            return False
        return precise.agrees_on(example, expected)

    @cached_property
    def _in_float64(self) -> "Trial | None":
        dtypes = {p.dtype for p in self.original.parameters() if p.is_floating_point()}
        if dtypes != {torch.float32}:  # in low precision, a large rounding error is reported
            return None
        examples = [example.map(_as_float64) for example in self.request.examples]
        try:
            model = runnable_copy(self.original).double()
            precise = Trial(model, self.request._replace(examples=examples))
        except Exception:  # the model or its device does not support float64
            return None
        return precise if precise.changes() == self.changes() else None

    def changes(self) -> list[tuple[str, ...]]:
        """Returns a tuple of names for each merge of layers and each other folded BatchNorm.

        Excluding the named modules from folding prevents that change.
        """
        merges = [each.parts for each in self.report.merged]
        merged = {part for parts in merges for part in parts}
        return merges + [(each.name,) for each in self.report.folded if each.name not in merged]

    def without(self, changes: list[tuple[str, ...]], reason: str) -> "Trial":
        excluded = {name: reason for names in changes for name in names}
        request = self.request._replace(excluded={**excluded, **self.request.excluded})
        return Trial(self.original, request)


def verified_trial(model: nn.Module, request: Request) -> Trial:
    """Folds a copy of `model`, and raises if its outputs differ on the examples of `request`.

    A fold that is wrong only on a generated input, the first example with other values or sizes, is
    left out. The result holds the folded copy and the report.
    """
    trial = Trial(model, request)
    error = trial.folding.verify(trial.original, trial.is_only_rounding)
    count = len(request.examples)
    tried = ["the example" if count == 1 else f"the {count} examples"]
    if trial.changes() and (variation := variation_of(request.examples[0], trial.original)):
        tried.append(variation.description)
        while trial.changes() and not trial.agrees_on(variation.example, variation.expected):
            trial = _without_first_wrong_change(trial, variation)
            error = trial.folding.verify(trial.original, trial.is_only_rounding)
    trial.report = replace(trial.report, max_error=error, verified_on=tuple(tried))
    return trial


def _without_first_wrong_change(trial: Trial, variation: Variation) -> Trial:
    changes = trial.changes()
    reason = f"would be wrong for {variation.description}"

    def is_wrong_with_first(count: int) -> bool:
        partial = trial.without(changes[count:], reason)
        return not partial.agrees_on(variation.example, variation.expected)

    count = bisect_left(range(len(changes)), True, key=is_wrong_with_first)
    # If the results differ without any of the changes, none can be verified, so all are left out.
    smaller = trial.without([changes[count - 1]] if count else changes, reason)
    if smaller.changes() == changes:
        raise ValueError(
            f"folding changes an output for {variation.description}. "
            "Pass the module that causes this in exclude=. Your model is unchanged."
        )
    return smaller


def runnable_copy(model: nn.Module) -> nn.Module:
    copied = copy_model(model)
    flatten_rnn_weights(copied)
    return copied


def _as_float64(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.dtype == torch.float32 else tensor
