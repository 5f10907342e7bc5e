"""Applies a model's merges block by block. A block is the smallest module around a merge."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchfast.common._contents import public_attributes
from torchfast.common._reach import leaves_in
from torchfast.common._running import Example, state_restored
from torchfast.fold import probe
from torchfast.fold.affine import Weights
from torchfast.fold.merge import export_branches, guards, tracing
from torchfast.fold.merge.attributes import record_accesses
from torchfast.fold.merge.rewrite import MergedLayer, Options, rewrite_block_
from torchfast.fold.merge.search import Merge, Search
from torchfast.fold.merge.tracing import UntraceableError
from torchfast.fold.plain import has_user_hooks, overwrite_module_
from torchfast.fold.record import ModuleCall, Record
from torchfast.fold.report import Merged, Skipped


class Merger:
    """Replaces groups of linear operations in a model, such as parallel convs, by single layers.

    `record` is a recorded run of the model. It must be made with `follow_modules=True`, so that it
    says in which module each operation ran.
    """

    def __init__(
        self,
        model: nn.Module,
        examples: list[Example],
        record: Record,
        norms: Mapping[nn.Module, probe.Norm],
        names: dict[nn.Module, str],
        excluded: Mapping[nn.Module, str],
        options: Options,
    ) -> None:
        self._options = options
        self._model, self._examples, self._record = model, examples, record
        self.norms, self._names, self._excluded = norms, dict(names), excluded
        self._untraceable: dict[nn.Module, str] = {}
        self._assigned: dict[nn.Module, str] = {}  # an attribute that a run of the model sets
        self._layers: dict[nn.Module, MergedLayer] = {}
        self._frozen: dict[nn.Module, guards.Frozen] = {}  # by the block
        self.exact: dict[nn.Module, Weights] = {}
        self.merged: dict[nn.Module, Merged] = {}
        self.unmerged: list[Skipped] = []

    @property
    def blocks(self) -> set[nn.Module]:
        """The modules whose `forward` has been rewritten to call a merged layer."""
        return set(self._frozen)

    def merge_(self) -> None:
        """Replaces each mergeable group of layers by one, and rewrites the enclosing `forward`.

        If a module's `forward` cannot be rewritten, its submodules are searched again.
        """
        done: set[tuple[nn.Module, frozenset[nn.Module]]] = set()
        while True:
            search = Search(
                self._record, self.norms, {}, self._block_refusal_reason, self._options.finds_all
            )
            blocks = [each for each in _blocks_of(search.merges) if each not in done]
            if not blocks:
                break
            calls = self._calls_of([block for block, _ in blocks])
            for block, inlined in blocks:
                done.add((block, inlined))
                self._rewrite(block, inlined, calls[block])
        self.unmerged = self._as_rows(search.refused)

    def add_what_only_all_merges(
        self, record: Record, norms: Mapping[nn.Module, probe.Norm]
    ) -> None:
        """Reports the further modules in which `reparameterize="all"` finds layers to merge.

        Searches the recorded run `record`, and appends each such module to `self.unmerged` with the
        reason why it is not merged. The model does not change.
        """
        search = Search(record, norms, {}, self._exclusion_reason, finds_all=True)
        only_all = [
            (m, 'only reparameterize="all" merges them') for m in search.merges if len(m.layers) > 1
        ]
        named = {name for name, _ in self.unmerged}
        rows = self._as_rows([*only_all, *search.refused])
        self.unmerged += [row for row in rows if row.name not in named]

    def _as_rows(self, refusals: list[tuple[Merge, str]]) -> list[Skipped]:
        blocks = ((_scope_of(merge)[-1].module, reason) for merge, reason in refusals)
        rows = (Skipped(self._name_of(b), _advice_for(b) or why) for b, why in blocks)
        return list(dict.fromkeys(rows))

    def _rewrite(
        self, block: nn.Module, inlined: frozenset[nn.Module], calls: list[Example]
    ) -> None:
        try:
            for module in block.modules():
                if module in self._assigned:
                    raise UntraceableError(
                        f"might freeze {self._name_of(module)}.{self._assigned[module]}, "
                        "which is assigned while the model runs"
                    )
            self._require_same_options_in_export(block, calls)
            layers, frozen = rewrite_block_(
                block, inlined, calls, self.norms, self.exact, self._exclusion_reason, self._options
            )
        except UntraceableError as error:
            self._untraceable[block] = f"its forward {error}"
            return
        earlier = self._frozen.get(block, guards.Frozen((), ()))
        self._frozen[block] = guards.Frozen(
            [*earlier.reads, *frozen.reads], [*earlier.bypassed, *frozen.bypassed]
        )
        keys = {part: path for path, part in block.named_modules()}
        for each in layers:
            self._names[each.layer] = f"{self._names[block]}.{keys[each.layer]}".lstrip(".")
            self._layers[each.layer], self.exact[each.layer] = each, each.weights
            self.merged[each.layer] = self._describe(each)

    def _require_same_options_in_export(self, block: nn.Module, calls: list[Example]) -> None:
        """Raises if `torch.export` passes the module `block` other options than the eager `calls`.

        Options are the argument names, and the values that are None, bool or str. A rewritten
        forward accepts only the options that it was traced with, so the export would fail.
        """
        if block is self._model or isinstance(block, fx.GraphModule) or self._options.follows_state:
            return
        arguments = tracing.arguments_of(block, calls[0])
        has_options = len(arguments) > 1 or tracing.fixed_arguments(arguments)
        if has_options and self._options_in_export[block] - {tracing.options_of(arguments)}:
            raise UntraceableError("is called with other options while the model is exported")

    @cached_property
    def _options_in_export(self) -> dict[nn.Module, set[str]]:
        return export_branches.options_in_export(self._model, self._examples[0])

    def _describe(self, new: MergedLayer) -> Merged:
        """Returns the report row of a merged layer: what it replaces, its MACs and parameters.

        If it replaces the result of an earlier merge, the row lists that merge's original modules.
        """
        tensors = {
            f"{self._names[owner]}.{key}".lstrip("."): getattr(owner, key)
            for owner, key in new.tensors
        }
        parts: list[str] = []
        macs = new.macs_before
        parameters = sum(t.numel() for t in tensors.values() if isinstance(t, nn.Parameter))
        for module in new.modules:
            inner = self.merged.pop(module, None)
            parts += inner.parts if inner else [self._names[module]]
            parameters += inner.parameters_before if inner else self._count_parameters(module)
            macs += inner.macs_before - inner.macs_after if inner else 0
        name, after = self._names[new.layer], self._count_parameters(new.layer)
        return Merged(name, (*parts, *tensors), macs, new.macs_after, parameters, after)

    def _count_parameters(self, module: nn.Module) -> int:
        """Counts a module's parameters, except those of a merged layer among its children."""
        held = (
            p for child in module.children() if child in self._layers for p in child.parameters()
        )
        return sum(parameter.numel() for parameter in set(module.parameters()) - set(held))

    def _name_of(self, module: nn.Module) -> str:
        return self._names.get(module) or type(module).__name__

    def _exclusion_reason(self, merge: Merge) -> str | None:
        for module in (step.module for step in merge.steps):
            if module is not None and module in self._excluded:
                return f"{self._name_of(module)} {self._excluded[module]}"
        return None

    def _block_refusal_reason(self, merge: Merge) -> str | None:
        block, inlined = _block_of(merge)
        for module in (block, *inlined):
            if module in self._excluded:
                return f"{self._name_of(module)} {self._excluded[module]}"
            if module is not block and has_user_hooks(module):
                return f"{self._name_of(module)} has a hook, which would no longer be called"
        return self._untraceable.get(block) or self._exclusion_reason(merge)

    def _calls_of(self, blocks: list[nn.Module]) -> dict[nn.Module, list[Example]]:
        """Runs the model on the examples, and returns the arguments that each of `blocks` gets.

        For each of these modules, one call is kept per combination of argument types, tensor ranks,
        and bool or str values. Attributes that are assigned during the runs are noted too.
        """
        calls: dict[nn.Module, dict[str, Example]] = defaultdict(dict)

        def keep(block: nn.Module, args: Any, kwargs: Any) -> None:
            kinds = [
                x.ndim if isinstance(x, Tensor) else x if isinstance(x, bool | str) else type(x)
                for x in leaves_in((args, kwargs))
            ]
            if (kind := repr((kinds, list(kwargs)))) not in calls[block]:
                calls[block][kind] = Example(args, kwargs).map(Tensor.clone)

        owners = [m for block in blocks for m in block.modules() if not isinstance(m, probe.LAYERS)]
        for example in self._examples:
            with state_restored(self._model), torch.no_grad():  # which also removes the hooks
                for block in blocks:
                    block.register_forward_pre_hook(keep, with_kwargs=True)
                with record_accesses(dict.fromkeys(owners)) as accesses:
                    example.map(Tensor.clone).run(self._model)
            self._assigned.update(list(accesses.assignments))
        return {block: list(calls[block].values()) for block in blocks}

    def remove_unused_(self, record: Record) -> dict[nn.Module, str]:
        """Removes the modules and tensors that merged layers replaced, unless they are still used.

        `record` is a recorded run of the merged model, which shows what is used. Returns, for each
        module that was emptied or lost a tensor, the name of its merged layer.
        """
        gone = {}
        for layer, each in self._layers.items():
            for owner, key in each.tensors:
                table = owner._parameters if key in owner._parameters else owner._buffers
                if key in table and (owner, key) not in record.tensors_read:
                    table[key] = None
                    gone[owner] = layer
            for module in each.modules:
                if module not in record.calls and module not in record.read_directly:
                    _make_empty_(module, keep=self._layers)
                    gone[module] = layer

        def last(layer: nn.Module) -> nn.Module:
            return last(gone[layer]) if layer in gone else layer

        return {module: self._names[last(layer)] for module, layer in gone.items()}

    def guard_forwards_(self) -> None:
        """Makes each rewritten `forward` raise if its module is edited in a way it would ignore.

        Call this last, since the checks also reject torchfast's own later edits.
        """
        for block, frozen in self._frozen.items():
            if not isinstance(block, fx.GraphModule):
                guards.add_(block, frozen)


def _advice_for(block: nn.Module) -> str | None:
    """Returns the advice to call `merge_and_unload()` if `block` is a peft module, or else None.

    The report shows this advice in place of the reason why the module's layers were not merged.
    """
    if type(block).__module__.startswith("peft."):
        return "it is an adapter of peft; call the model's merge_and_unload() before folding"
    return None


def _make_empty_(module: nn.Module, keep: Collection[nn.Module]) -> None:
    """Turns a layer that a merge replaced into a bare Module, with only the children in `keep`.

    The layer is not deleted, so that its siblings keep their indices. Unlike an Identity, a bare
    Module raises if code that the examples never ran still calls it.
    """
    settings = public_attributes(module, (), ()).items()
    empty = nn.Module()
    vars(empty).update((name, value) for name, value in settings if not isinstance(value, Tensor))
    empty._modules.update((key, child) for key, child in module.named_children() if child in keep)
    overwrite_module_(module, empty)


def _scope_of(merge: Merge) -> tuple[ModuleCall, ...]:
    """Returns the module calls that enclose every operation `merge` replaces, outermost first."""
    levels = zip(*(step.scope for step in merge.all_steps), strict=False)
    return tuple(level[0] for level in levels if len(set(level)) == 1)


def _block_of(merge: Merge) -> tuple[nn.Module, set[nn.Module]]:
    """Returns the innermost module around the operations of `merge`, and the submodules to inline.

    Tracing must inline each submodule whose `forward` runs one of the operations, or computes a
    constant for one.
    """
    scope = _scope_of(merge)
    steps = [*merge.all_steps]
    for step in steps:  # the loop appends to this list
        steps += [value.source for value in step.inputs if value.is_constant and value.source]
    inside = [step.scope[len(scope) :] for step in steps if step.scope[: len(scope)] == scope]
    return scope[-1].module, {call.module for calls in inside for call in calls}


def _blocks_of(merges: list[Merge]) -> list[tuple[nn.Module, frozenset[nn.Module]]]:
    """Returns the innermost module around each merge, with the submodules to inline in its trace.

    Inner modules come first, since an outer one may inline their rewritten forwards.
    """
    inlined: dict[nn.Module, set[nn.Module]] = defaultdict(set)
    for merge in sorted(merges, key=lambda merge: -len(_scope_of(merge))):
        block, modules = _block_of(merge)
        inlined[block] |= modules
    return [(block, frozenset(modules)) for block, modules in inlined.items()]
