"""The rule by which a dry run decides, for each operator, whether to compute it.

Small tensors whose values are known (masks, lengths, positions) stay real, because models branch on
them. All other results are tensors without data, which `on_meta.py` and `on_cpu.py` represent in
two ways.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchfast.common._internals import operands

_SMALL = 1 << 16  # elements
_LONGEST_INDEX = 1 << 24  # of a vector of integers, such as the positions of a long sequence


def is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


class DryRun:
    """The base class for running a model on shapes, computing only small tensors such as masks.

    It tracks which tensors have known values. A dispatch mode calls `run` for each operator.
    """

    most_known_integers = _SMALL

    def __init__(self) -> None:
        self.unknown = weakref.WeakSet[torch.UntypedStorage]()  # beside those on the meta device

    def has_values(self, tensor: Tensor) -> bool:
        return not tensor.is_meta and tensor.untyped_storage() not in self.unknown

    def forget_values(self, tensors: Iterable[Tensor]) -> None:
        self.unknown.update(tensor.untyped_storage() for tensor in tensors if not tensor.is_meta)

    def run(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        """Returns the operator's results. `written` are the tensors that it changes in place."""
        if op.is_view:
            return op(*args, **kwargs)
        tensors = operands(*args, *kwargs.values())
        if not all(map(self.has_values, tensors)):
            result = self._run_without_values(op, args, kwargs, written)
            self.forget_values(written)
            return result
        if written or not (tensors or "device" in kwargs):
            return op(*args, **kwargs)
        try:
            shapes = self._result_shapes(op, args, kwargs)
        except RuntimeError:  # the shapes depend on the values
            return op(*args, **kwargs)
        return self._run_with_values(op, args, kwargs, shapes)

    def _are_small(self, shapes: Any, args: Any) -> bool:
        """Whether an operator's results, given as the meta tensors `shapes`, are cheap to compute.

        A result may always have as many elements as the largest integer tensor in `args`.
        """
        given = (tensor.numel() for tensor in operands(*args) if is_integral(tensor))
        most = max([_SMALL, *given])
        for tensor in operands(shapes):
            is_index = tensor.numel() in tensor.shape
            integers = _LONGEST_INDEX if is_index else self.most_known_integers
            if tensor.numel() > max(most, integers * is_integral(tensor)):
                return False
        return True

    def _result_shapes(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Returns the results of `op` as meta tensors, without computing them.

        Raises `RuntimeError` if their shapes depend on the values of the inputs.
        """
        raise NotImplementedError

    def _run_with_values(self, op: Any, args: Any, kwargs: Any, shapes: Any) -> Any:
        raise NotImplementedError

    def _run_without_values(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        raise NotImplementedError
