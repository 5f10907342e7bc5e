"""Loads the `state_dict` of a folded model into an unfolded model, restructuring it to fit.

The keys determine the structure and the state supplies the values, so no weight is computed. A
BatchNorm without keys in the state counts as folded, whichever layer absorbed it and whichever
version of torchfast folded it.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchfast.common._states import load_state, mismatch, with_tied_keys
from torchfast.common._wrappers import named_modules, uncompiled_key, unwrap
from torchfast.fold import probe
from torchfast.fold.folding import Folding, Request
from torchfast.fold.merge import layer_scales
from torchfast.fold.plain import is_computed, overwrite_module_, plain
from torchfast.fold.planner import Plan, is_norm
from torchfast.fold.report import Folded, FoldReport, Skipped
from torchfast.fold.rewrite import replacement_of, write_
from torchfast.fold.trial import runnable_copy
from torchfast.fold.verify import run_in_eval_mode, same_results

_KEPT = "is in the state"
_MERGED_KEY = re.compile(r"(.*\.)?merged(_\d+)?\.weight")


class _PlanOfAnyVersion(Plan):
    def _require_any_length(self, *args: Any) -> None:
        """Skips the check that a fold stays correct when an axis of length 0 or 1 grows.

        A `state_dict` saved by torchfast 0.1 may hold folds that fail this check.
        """


class Loading(Folding):
    """Restructures an unfolded `model` in place to fit `state`, a folded model's `state_dict`.

    `mismatch` describes what still does not fit, and `load` copies the values in.
    """

    def __init__(self, model: nn.Module, request: Request, state: Mapping[str, Any]) -> None:
        super().__init__(model, request)
        self.request, self.state = request, state
        self._run()
        kept = self._kept_modules()
        if self._finds_all:
            scales = {module for module in kept if not isinstance(module, probe.LAYERS)}
            self._add_stored_rows(layer_scales.fold_(self._record, self._names, scales))
        if self._reparameterize:
            # A merged layer stays in the state only if the model also uses it elsewhere.
            calls, uses = self._record.calls, self._record.read_directly
            once = (m for m in calls if len(calls[m]) <= len(self._examples) and m not in uses)
            self._excluded |= {
                m: _KEPT for m in once if m in kept and not m._modules.keys() - {"parametrizations"}
            }
            self._merge(follows_state=True)
        with torch.no_grad():
            folded = self._remove_norms(kept)
        self._finish({*folded, *self._add_absorbed_tensors()})

        into = dict.fromkeys(folded, ()) | {m: (name,) for m, name in self._merged_into.items()}
        self.report = FoldReport(
            tuple(Folded(self._names[m], into[m]) for m in self._norms if m in into),
            tuple(Skipped(self._names[m], f"it {_KEPT}") for m in self._norms if is_norm(m)),
            None,
            self._merges(),
        )
        self.mismatch = mismatch(model, with_tied_keys(model, state))

    def _kept_modules(self) -> set[nn.Module]:
        """Returns the modules with a parameter or buffer of their own in the saved `state_dict`."""
        owners = {re.sub(r"\.(parametrizations\..*|[^.]*)$", "", f".{key}") for key in self.state}
        aliases = named_modules(self.model).items()
        return {
            m for m, names in aliases if any(f".{name}".rstrip(".") in owners for name in names)
        }

    def _remove_norms(self, kept: set[nn.Module]) -> set[nn.Module]:
        """Removes and returns each BatchNorm that the state lacks and a layer could have absorbed.

        Only layers that have a bias in the state count, since folding always adds one.
        """
        layers = (m for m in self._names if isinstance(m, probe.LAYERS))
        unfolded = [m for m in layers if f"{self._names[m]}.bias".lstrip(".") not in self.state]
        plan = _PlanOfAnyVersion(self._record, self._names, dict.fromkeys(unfolded, _KEPT), "all")
        removed = plan.into.keys() - kept
        for norm in removed:
            overwrite_module_(norm, replacement_of(plan, norm))
        return removed

    def _add_absorbed_tensors(self) -> set[nn.Module]:
        """Adds the weights and biases that the folded `state_dict` has and the model lacks.

        A missing tensor is created as zeros, and a parametrized weight becomes a plain parameter.
        Returns the changed modules.
        """
        changed = set()
        for module, name in self._names.items():
            if not (
                isinstance(module, probe.LAYERS) or probe.is_deformable(module) or is_norm(module)
            ):
                continue
            for key in ("weight", "bias"):
                saved = self.state.get(f"{name}.{key}".lstrip("."))
                if not isinstance(saved, Tensor) or key in (own := module.state_dict()):
                    continue
                if is_computed(module):
                    overwrite_module_(module, plain(module))
                if own and getattr(module, key, False) is None:
                    write_(module, key, next(iter(own.values())).new_zeros(_channels_of(module)))
                changed.add(module)
        return changed

    def load(self) -> None:
        load_state(self.model, with_tied_keys(self.model, self.state))

    def parts_of_unsaved_merges(self) -> set[str]:
        """Returns the names of modules merged here into a layer that the saved `state_dict` lacks.

        The caller excludes these modules from merging, and tries again.
        """
        known = set(self._names.values())
        merges = (m for m in self.report.merged if f"{m.name}.weight" not in self.state)
        return {p if p in known else p.rpartition(".")[0] for merge in merges for p in merge.parts}


def _channels_of(module: Any) -> int:
    if is_norm(module):
        return len(module.running_mean)
    return module.out_features if isinstance(module, nn.Linear) else module.out_channels


def loaded_copy(model: nn.Module, request: Request, state: Mapping[str, Any]) -> Loading:
    """Loads `state`, a folded model's `state_dict`, into a restructured copy of `model`.

    Tries each value of `reparameterize`, the requested one first, and raises ValueError if the keys
    fit none. The copy is the `model` attribute of the result.
    """
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise TypeError(f"state must be a state_dict, not a {type(state).__name__}")
    state = {uncompiled_key(key): value for key, value in state.items()}
    levels: list[bool | Literal["all"]] = [request.reparameterize, False, True, "all"]
    problems, fitting = [], []
    for level in dict.fromkeys(levels):
        loading = _restructured_copy(model, request._replace(reparameterize=level), state)
        if loading.mismatch:
            problems.append(loading.mismatch)
            continue
        loading.load()
        if level == request.reparameterize or not loading.report.merged:
            return loading
        fitting.append(loading)
    if not fitting:
        has_merges = any(map(_MERGED_KEY.fullmatch, state))
        raise ValueError(
            f"the state is not a folded form of this model: {problems[-1 if has_merges else 0]}. "
            "The examples must reach every folded BatchNorm and merged block"
        )
    # True and "all" can give the same keys although a merged layer absorbed different operations.
    results = [run_in_eval_mode(unwrap(each.model), request.examples[0]) for each in fitting]
    if not same_results(fitting[0].model, results[0], results[-1]):
        raise ValueError(
            'the keys of the state fit both reparameterize=True and "all", which give different '
            "outputs; pass the reparameterize value that the state was made with"
        )
    return fitting[0]


def _restructured_copy(model: nn.Module, request: Request, state: Mapping[str, Any]) -> Loading:
    while True:
        loading = Loading(runnable_copy(model), request, state)
        unsaved = loading.parts_of_unsaved_merges() - request.excluded.keys()
        if not unsaved:
            return loading
        request = request._replace(excluded={**request.excluded, **dict.fromkeys(unsaved, _KEPT)})
