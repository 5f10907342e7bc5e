"""Undoes what a run does to tensors that existed before it, whoever holds them."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchfast.common._internals import operands, schema_of
from torchfast.ops.memory import is_plain


class Undo:
    """A context manager that on exit reverts in-place writes to tensors that existed before it.

    The caller passes `before` the tensors that an operator will write, and `after` its results.
    """

    def __init__(self) -> None:
        self._fresh = weakref.WeakSet[torch.UntypedStorage]()
        self._saved: dict[torch.UntypedStorage, Any] = {}

    def before(self, written: list[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in written if is_plain(tensor)):
            if storage not in self._fresh and storage not in self._saved:
                self._saved[storage] = storage.clone()

    def after(self, op: Any, result: Any) -> None:
        """Notes the memory that the operator allocated, which needs no restoring."""
        if not (op.is_view or schema_of(op).is_mutable or "unsafe_" in schema_of(op).name):
            self._fresh.update(t.untyped_storage() for t in operands(result) if is_plain(t))

    def __enter__(self) -> "Undo":
        return self

    def __exit__(self, *error: object) -> None:
        for storage, before in self._saved.items():
            storage[: before.nbytes()].copy_(before)


def leaves_of(outputs: list[Tensor]) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from `outputs` would change."""
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs]
    seen = set(nodes)
    for node in nodes:  # grows on the way
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in seen if hasattr(node, "variable")]


@contextmanager
def gradients_kept(
    outputs: list[Tensor], but_of: Collection[Tensor] = frozenset()
) -> Iterator[None]:
    saved = [(leaf, leaf.grad) for leaf in leaves_of(outputs) if leaf not in but_of]
    for leaf, _ in saved:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, gradient in saved:
            leaf.grad = gradient
