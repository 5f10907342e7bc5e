"""Carries out merges: adds each merged layer, and gives the module around it a new forward."""

import copy
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from torchfast.common._running import Example
from torchfast.fold import probe
from torchfast.fold.affine import Weights
from torchfast.fold.dropouts import is_dropout
from torchfast.fold.merge import export_branches, tracing
from torchfast.fold.merge.convolution import Convolution, Geometry
from torchfast.fold.merge.guards import Frozen
from torchfast.fold.merge.search import Merge, Search
from torchfast.fold.merge.tracing import UntraceableError
from torchfast.fold.plain import plain
from torchfast.fold.record import Record, RecordedStep, Value
from torchfast.fold.verify import same_results
from torchfast.ops.fold import round_folded


class Options(NamedTuple):
    finds_all: bool  # for `reparameterize="all"`
    follows_state: bool  # repeats the merges of a saved state, and skips the safety checks


def leaf_modules_for_search(
    model: nn.Module, norms: Collection[nn.Module], finds_all: bool
) -> set[nn.Module]:
    """Returns the convs, Linears and `norms` whose calls are each recorded as one operation.

    The recording serves to find layers to merge. With `finds_all` (`reparameterize="all"`), a layer
    that overrides `forward` is left out, so that its operators are recorded.
    """
    layers = (module for module in model.modules() if isinstance(module, probe.LAYERS))
    whole = {layer for layer in layers if not finds_all or probe.has_torchs_forward(layer)}
    return whole | {module for module in model.modules() if module in norms}


class MergedLayer(NamedTuple):
    layer: nn.Module
    weights: Weights  # in float64, before rounding
    modules: list[nn.Module]  # the layers and BatchNorms that it replaces
    tensors: list[tuple[nn.Module, str]]  # the other constants that it replaces, by owner and name
    macs_before: int
    macs_after: int


def rewrite_block_(
    block: nn.Module,
    inlined: Collection[nn.Module],
    calls: list[Example],
    norms: Mapping[nn.Module, probe.Norm],
    exact: Mapping[nn.Module, Weights],
    reason_to_skip: Callable[[Merge], str | None],
    options: Options,
) -> tuple[list[MergedLayer], Frozen]:
    """Traces the module `block`, merges its linear operations, and gives it a new `forward`.

    `calls` are example inputs, `inlined` the submodules to trace into, and `exact` the unrounded
    weights of earlier merges; the result is the new layers, and what the trace baked in. No
    existing tensor is written, so other users of the old layers are unaffected, and after an
    `UntraceableError` nothing has changed.
    """
    arguments = [tracing.arguments_of(block, call) for call in calls]
    paths = set(map(tracing.options_of, arguments))
    is_checked = not options.follows_state
    reads: dict[tuple[nn.Module, str], None] = {}
    if isinstance(block, fx.GraphModule):
        graph = copy.deepcopy(block.graph)
    elif len(paths) > 1:
        raise UntraceableError("is called with different options")
    else:
        proxy_class = tracing.AssignableProxy if options.finds_all else None
        with export_branches.record_export_checks() as checks_called:
            graph = tracing.trace(block, inlined, arguments[0], proxy_class, reads)
        modes = [module for module, name in reads if name == "training"]
        if modes and not tracing.depends_on_mode(graph, block, inlined, arguments[0], modes):
            reads = {read: None for read in reads if read[1] != "training"}
        if is_checked:
            if check := export_branches.find_export_dependent_branch(block, checks_called, calls):
                raise UntraceableError(f"calls {check}(), whose result a graph would freeze")
            if tracing.depends_on_types(graph, block, inlined, arguments[0]):
                raise UntraceableError("tests the type of a tensor")

    called = _called_by(graph, block)
    run = _GraphRun(
        block, graph, leaf_modules_for_search(block, norms, options.finds_all) - {block}
    )
    for call, its_arguments in reversed(list(zip(calls, arguments, strict=True))):
        run.record_call(call, Example(tuple(its_arguments.values()), {}))
        if is_checked and not run.has_the_same_operators:
            raise UntraceableError(
                "runs other operators when traced, as when it tests the type of an argument"
            )
    search = Search(
        run.record,
        norms,
        exact,
        lambda merge: reason_to_skip(merge) or run.refusal_reason(merge),
        options.finds_all,
    )
    if not search.merges:
        only_on_example = "they are linear only for the size, dtype or arguments of the example"
        reason = search.refused[0][1] if search.refused else only_on_example
        raise UntraceableError(f"has branches that a graph cannot merge: {reason}")

    merged: dict[str, MergedLayer] = {}
    for merge in search.merges:
        name = _free_path(block, merge, merged)
        merged[name] = _merged_layer(merge, run.constants_of(merge))
        run.replace(merge, name)
    forward = (
        None
        if isinstance(block, fx.GraphModule)
        else tracing.as_forward(block, graph, arguments[0])
    )
    for name, each in merged.items():
        holder, _, key = name.rpartition(".")
        block.get_submodule(holder).add_module(key, each.layer)
    if forward is None:
        block.graph = graph  # type: ignore[assignment]
    else:
        block.forward = forward
    bypassed = {*inlined, *called} - _called_by(graph, block)
    reads |= {(module, "training"): None for module in filter(is_dropout, bypassed)}
    return list(merged.values()), Frozen(reads, [m for m in block.modules() if m in bypassed])


def _called_by(graph: fx.Graph, block: nn.Module) -> set[nn.Module]:
    return {block.get_submodule(node.target) for node in graph.find_nodes(op="call_module")}


def _free_path(block: nn.Module, merge: Merge, taken: Collection[str]) -> str:
    """Returns an unused submodule path for the merged layer.

    In a container, the merged layer becomes a child of a replaced layer, since a new child of the
    container would change `len` and `[-1]`.
    """
    holder, prefix = block, ""
    if isinstance(block, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        layers = {step.module for step in merge.layers}
        parts = ((part, f"{path}.") for path, part in block.named_modules() if part in layers)
        holder, prefix = next(parts, (block, ""))
    name, number = "merged", 0
    while hasattr(holder, name) or prefix + name in taken:
        name = f"merged_{(number := number + 1)}"
    return prefix + name


def _merged_layer(merge: Merge, constants: list[tuple[nn.Module, str]]) -> MergedLayer:
    modules = list(dict.fromkeys(step.module for step in merge.steps if step.module))
    examples = [
        plain(step.module).weight if step.module else _stored_tensor(linear.weight)
        for step, linear in merge.layers.items()
    ]
    with torch.no_grad():
        convolution = merge.convolution()
    layer = _layer(convolution, examples)
    weights = convolution.weight, convolution.bias
    return MergedLayer(layer, weights, modules, constants, merge.macs_before, merge.macs_after)


def _stored_tensor(constant: Any) -> Any:
    """Returns the stored tensor, such as a parameter, that a recorded constant is computed from.

    If there are several, the first input of each operation is followed.
    """
    return _stored_tensor(constant.source.inputs[0]) if constant.source else constant.tensor


def _own_padding(geometry: Geometry) -> tuple[int, ...]:
    """Returns the `padding` argument of a merged conv, which is the same on both sides of an axis.

    If `geometry` pads one side more, an `F.pad` before the conv adds the rest.
    """
    is_even = not any(axis.overhang for axis in geometry.axes)
    can_be_split = is_even or geometry.padding_mode == "zeros"
    return tuple(min(axis.padding, axis.end_padding) * can_be_split for axis in geometry.axes)


def _padded(graph: fx.Graph, node: fx.Node, geometry: Geometry) -> fx.Node:
    pairs = list(zip(geometry.axes, _own_padding(geometry), strict=True))[::-1]
    amounts = tuple(side - own for a, own in pairs for side in (a.padding, a.end_padding))
    mode = "constant" if geometry.padding_mode == "zeros" else geometry.padding_mode
    return graph.call_function(nn.functional.pad, (node, amounts, mode)) if any(amounts) else node


def _layer(convolution: Convolution, old_weights: list[Tensor]) -> nn.Module:
    """Builds the `nn.ConvNd` or `nn.Linear` that holds the merged weights of `convolution`.

    The layer gets the dtype, device and memory format of `old_weights`, which it replaces.
    """
    geometry, like = convolution.geometry, old_weights[0]
    sizes, options = geometry[1:3], {"bias": geometry.has_bias, "device": "meta"}
    if geometry.axes:
        kind: Any = probe.CONVS[len(geometry.axes) - 1]
        size, stride, _, dilation, _ = zip(*geometry.axes, strict=True)
        padding = _own_padding(geometry)
        mode = geometry.padding_mode if any(padding) else "zeros"
        layer = kind(
            *sizes, size, stride, padding, dilation, geometry.groups, padding_mode=mode, **options
        )
    else:
        layer = nn.Linear(*sizes, **options)  # type: ignore[arg-type]
    is_trainable = any(weight.requires_grad for weight in old_weights)
    for name in ("weight", "bias")[: 1 + geometry.has_bias]:
        values = round_folded(getattr(convolution, name).clone(), like.dtype)
        if not values.isfinite().all():
            raise UntraceableError(f"has branches whose merged weights overflow {like.dtype}")
        setattr(layer, name, nn.Parameter(values.to(like.device), is_trainable))
    if geometry.axes[1:] and any(
        weight.stride(1) == 1 < weight.stride(-1) for weight in old_weights
    ):
        layer.to(memory_format=torch.channels_last if like.ndim == 4 else torch.channels_last_3d)
    layer.eval()
    return layer


def _dataflow_signature(steps: list[RecordedStep], barriers: Collection[RecordedStep]) -> list[Any]:
    """Returns a list that is equal for recorded runs with the same operators, wiring and shapes.

    `barriers` are `alias` operations that torchfast inserted into the run; they are ignored.
    """
    numbers: dict[Value, int] = {}

    def number_of(value: Value) -> int:
        while value.source and value.source in barriers:
            value = value.source.inputs[0]
        return numbers.setdefault(value, len(numbers))

    return [
        (step.module or step.name, [(number_of(v), v.shape) for v in (*step.inputs, *step.outputs)])
        for step in steps
        if step not in barriers
    ]


class _GraphRun(fx.Interpreter):
    """Runs an fx graph and records its operators, to map each operator and tensor to its fx node.

    `replace` then uses that map to put a merged layer in place of the nodes that it replaces.
    """

    def __init__(self, block: nn.Module, graph: fx.Graph, leaf_modules: set[nn.Module]) -> None:
        super().__init__(block, garbage_collect_values=False, graph=graph)
        self.extra_traceback = False
        self._leaf_modules = leaf_modules

    def record_call(self, call: Example, inputs: Example) -> None:
        """Records a run of the graph on `inputs`, and compares it with the eager `forward`.

        `call` holds the same arguments in the form that `forward` takes. Raises if the outputs, or
        the in-place changes to the arguments, differ.
        """
        self.record = Record(self.module, self._leaf_modules, original=None)
        self._steps: dict[fx.Node, list[RecordedStep]] = {}
        self._values: dict[fx.Node, Value] = {}
        self._node_of: dict[Value, fx.Node] = {}
        self._static: set[fx.Node] = set()  # nodes whose results do not depend on the input
        self._barriers: set[RecordedStep] = set()  # steps that the forward itself does not run
        eager = Record(self.module, self._leaf_modules, original=None)
        expected = eager.run(call, self._run_forward)
        try:
            found = self.record.run(inputs, self._run_and_release)
        except Exception as error:
            raise UntraceableError(f"fails after tracing, with {error!r}") from None
        if not same_results(self.module, expected, found):
            raise UntraceableError("gives another result after tracing")
        signature = _dataflow_signature(self.record.steps_leading_to(found), self._barriers)
        self.has_the_same_operators = signature == _dataflow_signature(
            eager.steps_leading_to(expected), ()
        )

    def _run_forward(self, *args: Any, **kwargs: Any) -> tuple[Any, list[Any]]:
        arguments = tracing.arguments_of(self.module, Example(args, kwargs))
        return self.module.forward(*args, **kwargs), list(arguments.values())

    def _run_and_release(self, *args: Any) -> tuple[Any, list[Any]]:
        try:
            return self.run(*args), list(args)
        finally:
            self.env.clear()  # or the record would conclude that the block keeps these tensors

    def run_node(self, n: fx.Node) -> Any:
        before = len(self.record.steps)
        result = super().run_node(n)
        if len(self.record.steps) == before and self._is_identity_only_on_example(n, result):
            result = torch.ops.aten.alias(result)  # this step stops any merge from crossing it
            self._barriers.add(self.record.steps[-1])
        steps = self._steps[n] = self.record.steps[before:]
        inputs = n.all_input_nodes
        is_dtype = n.target is getattr and n.args[1] in ("dtype", "device")
        is_computed = n.op in ("call_function", "call_method") and self._static.issuperset(inputs)
        if n.op == "get_attr" or is_dtype or is_computed:
            self._static.add(n)
        if self._may_depend_on_sizes(n):
            for step in steps:
                step.call = None
                for value in step.outputs:
                    value.is_constant = False
        if isinstance(result, Tensor):
            self._values[n] = self.record.value_of(result)
            self._node_of.setdefault(self._values[n], n)
            if any(step.in_place for step in steps):
                self._make_write_explicit(n, result)
        return result

    def _is_identity_only_on_example(self, node: fx.Node, result: Any) -> bool:
        """True if the node returns its input on this example but not always, like a resize."""
        if node.op == "placeholder" or node.op == "output" or not isinstance(result, Tensor):
            return False
        value = self.record.value_of(result)
        if value not in self._node_of or value.is_constant:
            return False
        return not tracing.is_identity(node, self.module, result)

    def _may_depend_on_sizes(self, node: fx.Node) -> bool:
        """Whether the fx node's operators may have an argument that depends on a tensor's size.

        In a recorded run, the divisor of `x / x.size(1)` would be mistaken for a constant.
        """
        if node.op == "call_module":
            module = self.fetch_attr(str(node.target))
            if not type(module).__module__.startswith("torch.nn.modules.pooling"):
                return True
        target = getattr(node.target, "__name__", node.target)
        takes_a_size = "adaptive" in str(target) or str(target).endswith("_as")
        known = (each in self._values or each in self._static for each in node.all_input_nodes)
        return takes_a_size or not all(known)

    def _make_write_explicit(self, node: fx.Node, result: Tensor) -> None:
        """Rewires the fx graph so that later users of a tensor changed in place read from `node`.

        `node` is the in-place operation, such as `y.add_(z)`, and `result` is the tensor `y`.
        """
        for alias in [each for each, value in self.env.items() if value is result]:
            for user in [each for each in alias.users if each > node]:
                user.replace_input_with(alias, node)
        if node.target in tracing.IN_PLACE_METHODS:  # unpickling would turn `+=` into `+`
            node.op, node.target = "call_method", tracing.IN_PLACE_METHODS[node.target]

    def _nodes_of(self, merge: Merge) -> list[fx.Node]:
        """Returns the fx nodes that are unused once one layer replaces `merge`, the last first."""
        kept = {self._node_of[value] for value in (merge.base, *(v for _, v in merge.other_terms))}
        nodes = {self._node_of[merge.output]: None}
        for node in reversed(self.graph.nodes):
            is_fill = any(s.in_place and s in merge.all_steps for s in self._steps.get(node, ()))
            is_unused = (bool(node.users) or is_fill) and nodes.keys() >= node.users.keys()
            if is_unused and node not in kept and self._is_part_of(merge, node):
                nodes[node] = None
        return list(nodes)

    def _is_part_of(self, merge: Merge, node: fx.Node) -> bool:
        if node.op == "placeholder" or node not in self._steps:  # or another merge has added it
            return False
        return all(
            step in merge.all_steps or all(value.is_constant for value in step.inputs)
            for step in self._steps[node]
        ) or any(step.module and step in merge.steps for step in self._steps[node])

    def refusal_reason(self, merge: Merge) -> str | None:
        ends = merge.base, merge.output, *(value for _, value in merge.other_terms)
        if not all(value in self._node_of for value in ends):
            return "they begin or end inside another function"
        for step, linear in merge.layers.items():
            if not any(linear.helpers | {step} <= set(steps) for steps in self._steps.values()):
                return "a product is reshaped by hand, in a way that may depend on its size"
        if any(self._has_unrecorded_slice(node) for node in self._nodes_of(merge)):
            return "a border is filled only up to a fixed index"
        removed = {step for node in self._nodes_of(merge) for step in self._steps[node]}
        return (
            None if removed.issuperset(merge.all_steps) else "the size of a branch's result is read"
        )

    def _has_unrecorded_slice(self, node: fx.Node) -> bool:
        """True if the fx node indexes with a bounded slice that covers a whole axis here.

        torch runs no operator for such a slice, so the recorded run does not show its bounds.
        """
        if node.target not in ("__setitem__", operator.getitem) or node in self._static:
            return False
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        written = sum(each not in (slice(None), ..., None) for each in index)
        return written > sum(step.name in ("slice", "select") for step in self._steps[node])

    def constants_of(self, merge: Merge) -> list[tuple[nn.Module, str]]:
        paths = [str(n.target).rpartition(".") for n in self._nodes_of(merge) if n.op == "get_attr"]
        return [(self.module.get_submodule(owner), name) for owner, _, name in paths]

    def replace(self, merge: Merge, name: str) -> None:
        nodes, graph = self._nodes_of(merge), self.graph
        # The new layer runs where the first branch did, since the input may be overwritten later.
        first = min(node for node in nodes if any(s in merge.all_steps for s in self._steps[node]))
        base = self._node_of[merge.base]
        with graph.inserting_before(first if first > base else base.next):
            result = graph.create_node("call_module", name, (_padded(graph, base, merge.geometry),))
        with graph.inserting_before(nodes[0]):
            for factor, value in merge.other_terms:
                term = self._node_of[value]
                if factor != 1:
                    term = graph.call_function(operator.mul, (term, factor))
                result = graph.call_function(operator.add, (result, term))
        nodes[0].replace_all_uses_with(result)
        self._node_of[merge.output] = result
        for node in nodes:
            graph.erase_node(node)
