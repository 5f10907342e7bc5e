"""export_graphs, and the torch.compile backend that does the same."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from torchfast.common import _files, _text
from torchfast.common._contents import require_initialised
from torchfast.common._running import Example, protected_run
from torchfast.common._wrappers import unwrap
from torchfast.flops import count_flops
from torchfast.graph import internals, limits
from torchfast.graph.capture import inference_graph, training_graphs
from torchfast.graph.program import Graph, Role
from torchfast.graph.text import load, to_text


@dataclass(frozen=True)
class ExportedGraph:
    """One graph file: its role ("infer", "forward" or "backward"), its path and its FLOPs.

    For the forward graph, `saved_bytes` is the size of the tensors saved for backward, without
    parameters and buffers. For the other two it is None.
    """

    role: Role
    path: Path
    flops: int
    saved_bytes: int | None

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as plain values that can be written as JSON."""
        return asdict(self) | {"path": str(self.path)}


class ExportedGraphs(tuple[ExportedGraph, ...]):
    """The `ExportedGraph`s of inference, forward and backward, in that order.

    If no output has a gradient, it holds only the inference graph.
    """

    def to_dict(self) -> dict[str, Any]:
        """Returns each graph's `to_dict()` under its role."""
        return {graph.role: graph.to_dict() for graph in self}

    def __str__(self) -> str:
        rows = [(graph.role, graph.flops, graph.saved_bytes) for graph in self]
        table = _text.table(("Graph", "FLOPs", "Saved bytes"), rows)
        return "\n".join([table, "", *(str(graph.path) for graph in self)])


def export_graphs(
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    directory: _files.PathLike,
) -> ExportedGraphs:
    """Writes the aten operators of `model(*args, **kwargs)` to text files, for debugging.

    The model is traced on fake tensors, so nothing is computed and no weight is written. The
    inference graph is traced in eval mode, and the other two in the model's current mode.

        infer, forward, backward = export_graphs(model, images, directory="graphs")
        print(forward.path, forward.saved_bytes)

    Args:
        model: The model to trace. Its control flow must not depend on the values of tensors.
        args: A tensor, or a tuple of the positional arguments.
        kwargs: The keyword arguments.
        directory: The files go into a subfolder of this, named after the model's class.

    Returns:
        The role, path and FLOPs of each file. `torchfast.graph.load` reads such a file.
    """
    require_initialised(model := unwrap(model))
    captured = _capture(model, Example.of(args, kwargs))
    paths = _write([graph for graph, _ in captured], directory, type(model).__name__)
    return ExportedGraphs(
        ExportedGraph(graph.role, path, _flops(graph, path), saved)
        for (graph, saved), path in zip(captured, paths, strict=True)
    )


@protected_run()
def _capture(
    model: nn.Module, example: Example, training: bool = True
) -> list[tuple[Graph, int | None]]:
    captured: list[tuple[Graph, int | None]] = [(inference_graph(model, example), None)]
    if training and (both := training_graphs(model, example)):
        captured += [(both[0], both[2]), (both[1], None)]
    return captured


def _operators(graph: Graph) -> list[Any]:
    return [step.op for step in graph._steps if internals.is_operator(step.op)]


def _write(graphs: list[Graph], directory: _files.PathLike, module: str) -> list[Path]:
    folder = Path(directory).expanduser() / (re.sub(r"[^\w-]", "_", module)[:60] or "model")
    paths = []
    texts = [(graph, to_text(graph).encode()) for graph in graphs]
    for graph, text in texts:
        limits.checked_lines(text, f"the {graph.role} graph")
    for graph, text in texts:
        ops = "_".join(op.overloadpacket.__name__.strip("_") for op in _operators(graph))
        digest = hashlib.sha256(text).hexdigest()[:16]
        paths.append(folder / f"{graph.role}_{ops[:50].rstrip('_') or 'identity'}_{digest}.txt")
        with _files.replacing(paths[-1]) as file:
            file.write(text)
    return paths


def _flops(graph: Graph, path: Path) -> int:
    """Counts the FLOPs of the written file, which also checks that the file loads."""
    shapes = load(path, device="meta", libraries={op.namespace for op in _operators(graph)})
    inputs = tuple(torch.empty(v.shape, dtype=v.dtype, device="meta") for v in shapes.inputs)
    return count_flops(shapes, inputs, method="shapes").flops


def backend(subgraph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """The backend of `torch.compile(backend="torchfast_export")`. It runs the subgraph eagerly.

    The subgraph is written to TORCHFAST_SUBGRAPH_DIR at its first call, when its sizes are known.
    """
    name, written = internals.compiled_name(), set()

    def run(*args: Any) -> Any:
        directory = os.environ.get("TORCHFAST_SUBGRAPH_DIR")
        if directory and directory not in written:
            written.add(directory)
            try:
                captured = _capture(subgraph, Example(args, {}), torch.is_grad_enabled())
                _write([graph for graph, _ in captured], directory, name)
            except (ValueError, OSError) as error:
                warnings.warn(f"a subgraph of {name} was not exported: {error}", stacklevel=2)
        return subgraph(*args)

    return run
