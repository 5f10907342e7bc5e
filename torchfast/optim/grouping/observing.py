"""The roles that a dry run shows: which weights enter a product, along which axes, and where."""

import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfast.common._internals import OperatorMode, is_pointwise, operands, schema_of, written_by
from torchfast.common._reach import owner_of
from torchfast.common._running import Example, deliver_signals, protected_run
from torchfast.common._wrappers import named_modules
from torchfast.dry_run.base import is_integral
from torchfast.dry_run.functions import CpuFunctions
from torchfast.dry_run.internals import is_wrapper_subclass
from torchfast.dry_run.on_cpu import CpuRun
from torchfast.dry_run.running import best_run, run_with_stand_ins, runnable, unsharded
from torchfast.dry_run.scopes import ModuleScopes
from torchfast.dry_run.stand_ins import StandIns
from torchfast.dry_run.undo import Undo
from torchfast.optim.grouping import axes, roles
from torchfast.optim.grouping.by_class import declared_outputs
from torchfast.optim.grouping.roles import Role

# For each product, the position of its first factor.
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1}
_CONVS = "convolution", "deform_conv2d"
# Operators whose result is still the weight: a cast, a normalised weight, several weights in one.
_KEEPING = """
    clone _to_copy _weight_norm_interface native_batch_norm native_layer_norm constant_pad_nd flip
    repeat cat stack index index_select fake_quantize_per_channel_affine_cachemask
""".split()  # noqa: SIM905


@dataclass(eq=False)
class _Weight:
    """One parameter, and how a forward pass has used it in matmuls and convolutions."""

    tensor: Tensor
    path: list[str]
    bit: int
    is_declared_output: bool
    uses: set[Role] = field(default_factory=set)
    interleaves: int = 1


class _Origin(NamedTuple):
    """Which of the model's weights and inputs a tensor's storage was computed from.

    `upstream` and `latest` are sets of weights, as bit masks with one bit for each weight.
    """

    made_of: tuple[tuple[_Weight, list[axes.Span]], ...] = ()  # if it is a weight, or made of some
    upstream: int = 0  # the weights whose products it depends on, with a gradient
    latest: int = 0  # those of the last product, if no other values have entered since
    is_feature: bool = False  # whether any product or lookup has come before it
    is_input: bool = False  # whether it depends on the example


class _Observer(OperatorMode):
    """A dispatch mode that records how each weight is used in matmuls and convolutions.

    `followed` is a bit mask of the weights whose output reaches another layer with weights, and
    which are therefore not output layers.
    """

    def __init__(self, run: CpuRun, undo: Undo, weights: list[_Weight]) -> None:
        super().__init__()
        self._run, self._undo, self._weights, self.followed = run, undo, weights, 0
        self.origins = weakref.WeakKeyDictionary[torch.UntypedStorage, _Origin]()
        for weight in weights:
            made_of = ((weight, axes.spans_of(weight.tensor)),)
            self.origins[weight.tensor.untyped_storage()] = _Origin(made_of)
        # A frozen layer counts as following only those of its own part: not a VAE beside the model.
        depth = len(os.path.commonprefix([weight.path for weight in weights]))  # noqa: RUF071
        self._part_of = {weight: tuple(weight.path[: depth + 1]) for weight in weights}
        self._members = dict.fromkeys(self._part_of.values(), 0)
        for weight, part in self._part_of.items():
            self._members[part] |= weight.bit

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, schema_of(op).name.partition("::")[2]
        tensors = operands(*args, *kwargs.values())
        if types and any(map(is_wrapper_subclass, tensors)):
            return NotImplemented
        deliver_signals()
        written = written_by(op, args, kwargs)
        self._undo.before([tensor for tensor in written if self._run.has_values(tensor)])
        result = self._run.run(op, args, kwargs, written)
        self._undo.after(op, result)
        if name == "slice" and len(args) > 4 and args[1] in (-1, args[0].ndim - 1):
            for weight in self._among(self._origin(args[0]).latest):
                weight.interleaves = max(weight.interleaves, args[4])
        if not (op.is_view or name.startswith(("_unsafe_view", "unsafe_"))):
            results = operands(result) or written
            origin = self._origin_of_result(op, name, args, tensors, results)
            for tensor in results:
                if not any(w.tensor is tensor for w, _ in self._origin(tensor).made_of):
                    self.origins[tensor.untyped_storage()] = origin
        return result

    def _origin(self, tensor: Tensor) -> _Origin:
        origin = self.origins.get(tensor.untyped_storage(), _Origin())
        is_detached = torch.is_grad_enabled() and not tensor.requires_grad
        has_gradient = not (is_integral(tensor) or is_detached)
        return origin if has_gradient else origin._replace(upstream=0, latest=0)

    def _among(self, mask: int) -> Iterator[_Weight]:
        return (weight for weight in self._weights if weight.bit & mask) if mask else iter(())

    def _origin_of_result(
        self, op: Any, name: str, args: Any, tensors: list[Tensor], results: list[Tensor]
    ) -> _Origin:
        origins = list(map(self._origin, tensors))
        upstream = reduce(or_, (each.upstream for each in origins), 0)
        is_feature = any(each.is_feature for each in origins) or name.startswith(
            ("embed", "_embed")
        )
        is_input = any(each.is_input for each in origins)
        if used := list(self._uses(name, args)):
            bits = reduce(or_, (weight.bit for weight, _ in used))
            for weight, role in used:
                weight.uses.update([role] if role else [])
                follows_all = weight.tensor.requires_grad or weight.is_declared_output
                counts = -1 if follows_all else self._members[self._part_of[weight]]
                self.followed |= upstream & counts & ~bits
            return _Origin((), upstream | bits, bits, True, is_input)
        made_of = []
        if results and (name in _KEEPING or is_pointwise(op)):
            sources = tensors[:1] if name.startswith("index") else tensors
            for tensor in () if any(self._origin(t).is_input for t in sources) else sources:
                dims = _kept_dims(name, args, tensor, results[0])
                for weight, spans in self._origin(tensor).made_of:
                    made_of.append((weight, axes.after_copy(spans, tensor, results[0], dims)))
        is_same_width = results and tensors and tensors[0].shape[-1:] == results[0].shape[-1:]
        latest = [each.latest for each in origins if each.latest and is_same_width]
        return _Origin(
            tuple(made_of), upstream, latest[0] if len(latest) == 1 else 0, is_feature, is_input
        )

    def _uses(self, name: str, args: Any) -> Iterator[tuple[_Weight, Role | None]]:
        """Yields each weight that the aten operator `name` multiplies by, and its `Role` there.

        The role says whether this use suits Muon or AdamW. It is None if the weight is not used as
        a matrix or a filter.
        """
        if name in _CONVS:
            for weight, spans in self._origin(args[1]).made_of:
                is_depthwise = name == "convolution" and args[8] > 1 and args[1].shape[1] == 1
                is_image = args[0].shape[1] <= roles.MOST_COLOURS
                is_first = is_image and not self._origin(args[0]).is_feature
                role = roles.FIRST_CONV if is_first else roles.FILTER
                is_filter = {0} == {span.axis for span in axes.along(spans, args[1], 0)}
                if not roles.is_vector(weight.tensor):
                    yield weight, roles.DEPTHWISE if is_depthwise else role if is_filter else None
                elif weight.tensor.ndim > 1:
                    yield weight, None
        elif name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            is_right = bool(self._origin(right).made_of)  # learned queries stand on the left
            yield from self._matrices(right, -2, -1) if is_right else self._matrices(left, -1, -2)
        elif name in ("mv", "addmv"):
            yield from self._matrices(args[name == "addmv"], -1, -2)
        elif name == "mkldnn_rnn_layer":
            yield from (*self._matrices(args[1], -1, -2), *self._matrices(args[2], -1, -2))

    def _matrices(self, factor: Tensor, summed: int, kept: int) -> Iterator[tuple[_Weight, Any]]:
        for weight, spans in self._origin(factor).made_of:
            inputs, outputs = (
                {s.axis for s in axes.along(spans, factor, d)} for d in (summed, kept)
            )
            layout = axes.layout_of(weight.tensor, inputs, outputs)
            yield weight, None if layout is None else roles.hidden(layout)


def _kept_dims(name: str, args: Any, source: Tensor, result: Tensor) -> dict[int, int]:
    """Maps each dimension of `source` that the operator `name` keeps to its index in `result`."""
    dims = {dim: dim + result.ndim - source.ndim for dim in range(source.ndim)}
    if name == "index":
        return {old: new for old, new in dims.items() if old >= len(args[1])}
    if name == "index_select":
        return {old: new for old, new in dims.items() if old != args[1] % source.ndim}
    if name == "stack":
        added = (args[1] if len(args) > 1 else 0) % result.ndim
        return {dim: dim + (dim >= added) for dim in dims}
    return {old: new for old, new in dims.items() if new >= 0}


@protected_run()
def observed_roles(model: Any, example: Example) -> Mapping[Tensor, Role]:
    """Runs the model on `example`, on shapes if possible, to choose Muon or AdamW for each weight.

    Returns that choice, as a `Role`, for each parameter used in a matmul or a convolution.
    """
    given, model = owner_of(model, example), unsharded(model)
    owner = owner_of(model, example)
    names = {module: each[0] for module, each in named_modules(owner).items()}
    originals = dict(zip(owner.parameters(), given.parameters(), strict=True))
    outputs = {p for layer in declared_outputs(owner) for p in layer.parameters()}

    def observe(run: CpuRun, stand_ins: StandIns) -> dict[Tensor, Role]:
        paths: Any = {p: name.split(".") for m, name in names.items() for p in m.parameters(False)}
        weights = {
            original: _Weight(stand_ins[own], paths[stand_ins[own]], 1 << index, own in outputs)
            for index, (own, original) in enumerate(originals.items())
        }
        inputs = example.map(stand_ins.of_input)
        ModuleScopes().watch(owner, names)  # which bypasses DDP
        with Undo() as undo, torch.enable_grad():
            observer = _Observer(run, undo, list(weights.values()))
            for tensor in set(stand_ins.values()) - {*owner.parameters(), *owner.buffers()}:
                observer.origins[tensor.untyped_storage()] = _Origin(is_input=True)
            with observer, CpuFunctions(run):
                inputs.run(runnable(model))
        return {
            original: _role_of(weight, bool(weight.bit & observer.followed))
            for original, weight in weights.items()
            if weight.uses
        }

    def attempt(run: CpuRun) -> dict[Tensor, Role]:
        return run_with_stand_ins(owner, run, lambda stand_ins: observe(run, stand_ins))

    return best_run(attempt, owner, example, "auto")[0]


def _role_of(weight: _Weight, is_followed: bool) -> Role:
    """Chooses Muon or AdamW for a weight from all its observed uses, and returns that `Role`.

    It is AdamW if any use needs AdamW, if the uses differ in matrix shape, or if no other layer
    with weights follows (`is_followed` is false).
    """
    role = min(weight.uses, key=lambda use: use[:2])._replace(interleaves=weight.interleaves)
    if len({use.layout and use.layout[:2] for use in weight.uses}) > 1:
        return Role("adamw", "used as matrices of different shapes")
    return role if is_followed or role.rule == "adamw" else roles.as_output(role)
