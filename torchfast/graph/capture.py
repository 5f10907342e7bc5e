"""Builds graphs from a trace, split into forward and backward where the backward pass begins.

Nothing is decomposed, reordered or recomputed, so the graphs hold the operators that eager mode
runs, and the forward graph saves the tensors that autograd saves.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchfast.common._internals import schema_of, tree_map_only
from torchfast.common._running import Example
from torchfast.graph.internals import storage_id
from torchfast.graph.program import (
    Graph,
    Instruction,
    Name,
    Role,
    Value,
)
from torchfast.graph.tracing import Trace, trace_run


def inference_graph(model: nn.Module, example: Example) -> Graph:
    trace = trace_run(model, example, training=False)
    return _graph("infer", _inputs(trace), trace.steps, _outputs(trace))


def training_graphs(model: nn.Module, example: Example) -> tuple[Graph, Graph, int] | None:
    """The forward graph, the backward graph, and the bytes that forward saves for backward.

    Returns None if no output has a gradient.
    """
    trace = trace_run(model, example, training=True)
    if not trace.gradients:
        return None
    cut = trace.steps.index(next(iter(trace.seeds)))
    forward, backward = trace.steps[:cut], [n for n in trace.steps[cut:] if n not in trace.seeds]
    for node in filter(_draws_random_numbers, backward):
        raise ValueError(
            f"cannot capture the backward pass: a checkpoint recomputes {node.target}, whose "
            "random numbers a graph cannot repeat; turn off checkpointing or dropout"
        )
    needed = {node for step in backward for node in step.all_input_nodes}
    kept = [node for node in (*trace.sources, *forward) if node in needed]
    passed = [
        (node, f"pt_intermediate_{i}", trace.sources.get(node, "")) for i, node in enumerate(kept)
    ]
    seeds = [
        (node, f"pt_input_{i}", f"gradient of pt_output_{index}")
        for i, (node, index) in enumerate(trace.seeds.items())
    ]
    gradients = [
        (node, f"pt_output_{i}", f"gradient of {trace.sources[of]}")
        for i, (of, node) in enumerate(trace.gradients.items())
    ]
    sizes = {storage_id(t): t.untyped_storage().nbytes() for t in (n.meta["val"] for n in kept)}
    for node in trace.state:
        sizes.pop(storage_id(node.meta["val"]), None)
    return (
        _graph("forward", _inputs(trace), forward, _outputs(trace) + passed),
        _graph("backward", passed + seeds, backward, gradients),
        sum(sizes.values()),
    )


def _draws_random_numbers(node: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = dict(zip((a.name for a in schema_of(node.target).arguments), node.args, strict=False))
    if "attention" in str(node.target):  # attention's backward takes the seed as an argument
        return "backward" not in str(node.target) and bool((given | node.kwargs).get("dropout_p"))
    return True


Port = tuple[fx.Node, str, str]  # a node, with its name and source


def _inputs(trace: Trace) -> list[Port]:
    return [
        (node, f"pt_input_{i}", source) for i, (node, source) in enumerate(trace.sources.items())
    ]


def _outputs(trace: Trace) -> list[Port]:
    return [(node, f"pt_output_{i}", "") for i, node in enumerate(trace.outputs)]


def _graph(role: Role, inputs: list[Port], nodes: Sequence[fx.Node], outputs: list[Port]) -> Graph:
    names = {node: name for node, name, _ in inputs} | {n: f"t{i}" for i, n in enumerate(nodes)}

    def step(node: Any) -> Instruction:
        value = node.meta.get("val")
        kind = (value.dtype, tuple(value.shape)) if isinstance(value, Tensor) else None
        arguments = tree_map_only(fx.Node, lambda n: Name(names[n]), (node.args, node.kwargs))
        is_strided = isinstance(value, Tensor) and value.layout == torch.strided
        strides = value.stride() if is_strided and not value.is_contiguous() else None
        return Instruction(
            names[node], kind, node.target, arguments[0], dict(arguments[1]), strides
        )

    def value(node: fx.Node, name: str, source: str) -> Value:
        tensor = node.meta["val"]
        strides = None if tensor.is_contiguous() else tensor.stride()
        return Value(name, tuple(tensor.shape), tensor.dtype, source, tensor.device, strides)

    ins, outs = (tuple(value(*port) for port in ports) for ports in (inputs, outputs))
    return Graph(
        role, ins, outs, tuple(map(step, nodes)), tuple(names[port[0]] for port in outputs)
    )
