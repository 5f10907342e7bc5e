"""Remembers how meta tensors were made from known values, so that a mask can be read later.

A mask over 32,768 tokens has a billion elements, so a count must not hold it. Each meta tensor
that is computed only from known values gets a formula instead: a function from coordinates to the
elements there. Nothing is evaluated until attention asks for its mask, and then block by block.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchfast.common._internals import (
    is_pointwise,
    named_arguments,
    operands,
    schema_of,
    tree_map_only,
)
from torchfast.dry_run.formula import (
    Broadcast,
    Coordinates,
    Formula,
    Layout,
    after_patch,
    evaluated,
    from_tensor,
    on_first_use,
    through_view,
    without_repeats,
)

_CPU = torch.device("cpu")
_MOST_OPERATIONS = 300  # in one formula; it bounds the time and the depth of recursion
_MOST_ELEMENTS = 1 << 26  # of an operator that has to be evaluated whole, such as `cat`

_CONSTANTS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
}
_FILL_ARGUMENTS = {
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    **{"fill": "value", "scalar_tensor": "s", "copy": "src"},
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy"), "self"),
}


class _UnknownError(Exception):
    """An operand has no known values, or is too costly to evaluate."""


class Values:
    """Records how a run's meta tensors derive from known values, so that a mask can be read later.

    Each such tensor gets a `Formula`: a function from coordinates to the elements there.

    Args:
        overwritten: The storages of real tensors into which meta values were written.
    """

    def __init__(self, overwritten: "weakref.WeakSet[torch.UntypedStorage]") -> None:
        self._overwritten = overwritten
        self._storages = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Layout, Formula]]()

    def alias(self, meta: Tensor, real: Tensor) -> None:
        """Notes that `meta` stands for `real`, which does not change during the run."""
        self._storages[meta.untyped_storage()] = Layout.of(meta), from_tensor(real.detach())

    def is_real(self, tensor: Tensor) -> bool:
        return not tensor.is_meta and tensor.untyped_storage() not in self._overwritten

    def source_of(self, tensor: Tensor) -> Formula | None:
        """Returns the `Formula` that computes the elements of the tensor's whole storage, or None.

        Each write to the storage replaces this object.
        """
        return self._storages.get(tensor.untyped_storage(), (None, None))[1]

    def formula_of(self, tensor: Tensor) -> Formula | None:
        if self.is_real(tensor):
            return from_tensor(without_repeats(tensor.detach()).clone())
        base, formula = self._storages.get(tensor.untyped_storage(), (None, None))
        if base is None or formula is None or base.dtype != tensor.dtype:
            return None
        return through_view(formula, base, Layout.of(tensor))

    def record(self, op: Any, args: Any, kwargs: Any, result: Any, written: list[Tensor]) -> None:
        """Stores how to compute the meta tensors that `op` returned, or changed (`written`).

        A tensor that depends on unknown values, or is too costly to evaluate, is marked as unknown.
        """
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return
        for position, tensor in enumerate(written or operands(result)):
            if not tensor.is_meta:
                continue
            try:
                if written:
                    base, formula = self._after_write(op, args, kwargs, tensor)
                else:
                    base = Layout.of(tensor)
                    formula = self._by_element(op, args, kwargs, tensor) or self._whole(
                        op, args, kwargs, tensor, position
                    )
                if formula.operations > _MOST_OPERATIONS:
                    raise _UnknownError
                self._storages[tensor.untyped_storage()] = base, formula
            except _UnknownError:
                self._storages.pop(tensor.untyped_storage(), None)

    def _known(self, *values: Any) -> dict[int, Formula]:
        """Returns, by `id`, the `Formula` that computes the elements of each tensor in `values`.

        Raises `_UnknownError` if a tensor's values are not known.
        """
        tensors = operands(*values)
        if not all(self.is_real(each) or self.source_of(each) for each in tensors):
            raise _UnknownError  # before any real operand is copied
        formulas = {id(each): formula for each in tensors if (formula := self.formula_of(each))}
        if any(id(each) not in formulas for each in tensors):
            raise _UnknownError
        return formulas

    def _by_element(self, op: Any, args: Any, kwargs: Any, result: Tensor) -> Formula | None:
        """Returns a `Formula`, a function from coordinates to elements, for the `result` of `op`.

        This covers operators that make each element from at most one element of each operand, such
        as pointwise ones, fills and `tril`. Any other gives None.
        """
        name, dtype = op.overloadpacket.__name__.removesuffix("_"), result.dtype
        if name in _CONSTANTS or name in _FILL_ARGUMENTS:
            value = _CONSTANTS.get(name)
            if value is None:
                value = named_arguments(op, args, kwargs)[_FILL_ARGUMENTS[name]]
            if isinstance(value, Tensor):
                return self._pointwise(lambda x: x, (value,), {}, dtype)
            shape = [1] * bool(result.ndim)  # a tensor without axes would promote differently
            return Formula(lambda _: torch.full(shape, value, dtype=dtype, device=_CPU))
        if name in ("where", "masked_fill") or is_pointwise(op):
            if "out" in kwargs or len(schema_of(op).returns) > 1:
                raise _UnknownError
            return self._pointwise(getattr(torch.ops.aten, name), args, kwargs, dtype)
        if name not in ("tril", "triu", "repeat", "_unsafe_view"):
            return None

        source, shape = self._known(args[0])[id(args[0])], args[0].shape
        if name == "_unsafe_view":
            return through_view(source, Layout.of(args[0])._replace(offset=0), Layout.of(result))
        diagonal = named_arguments(op, args, kwargs).get("diagonal", 0)

        def repeated(at: Coordinates) -> Tensor:
            own = at[len(at) - len(shape) :]
            return source.at([each % size for each, size in zip(own, shape, strict=True)])

        def triangle(at: Coordinates) -> Tensor:
            is_removed = torch.gt if name == "tril" else torch.lt
            return source.at(at).masked_fill(is_removed(at[-1], at[-2] + diagonal), 0)

        return Formula(repeated if name == "repeat" else triangle, source.operations + 1)

    def _pointwise(self, function: Any, args: Any, kwargs: Any, dtype: torch.dtype) -> Formula:
        formulas = self._known(*args, *kwargs.values())
        # The closure holds no meta tensor, which would keep its own formula alive.
        operands_, options = tree_map_only(
            Tensor, lambda x: Broadcast(formulas[id(x)], x.shape), (args, kwargs)
        )

        def at(coordinates: Coordinates) -> Tensor:
            values = [x(coordinates) if type(x) is Broadcast else x for x in operands_]
            named = {k: x(coordinates) if type(x) is Broadcast else x for k, x in options.items()}
            return function(*values, **named).to(dtype)

        uses = operands(*args, *kwargs.values())
        return Formula(at, 1 + sum(formulas[id(tensor)].operations for tensor in uses))

    def _deferred(self, op: Any, args: Any, kwargs: Any) -> tuple[Callable[[], Any], int]:
        """Returns a function that gives the `(args, kwargs)` of `op` as real tensors, and a cost.

        The cost is the number of operations involved. Raises `_UnknownError` if `op` is random or
        leaves memory uninitialized, or if an argument is unknown or too large.
        """
        formulas = self._known(*args, *kwargs.values())
        is_arbitrary = torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.__name__
        tensors = operands(*args, *kwargs.values())
        if is_arbitrary or any(tensor.numel() > _MOST_ELEMENTS for tensor in tensors):
            raise _UnknownError
        arguments = tree_map_only(
            Tensor,
            lambda x: functools.partial(evaluated, formulas[id(x)], x.shape),
            (args, kwargs | {"device": _CPU} if "device" in kwargs else kwargs),
        )
        cost = 1 + sum(formula.operations for formula in formulas.values())
        return lambda: tree_map_only(functools.partial, lambda make: make(), arguments), cost

    def _whole(self, op: Any, args: Any, kwargs: Any, result: Tensor, position: int) -> Formula:
        arguments, cost = self._deferred(op, args, kwargs)
        if result.numel() > _MOST_ELEMENTS:
            raise _UnknownError

        def compute() -> Tensor:
            real_args, real_kwargs = arguments()
            return operands(op(*real_args, **real_kwargs))[position]

        return on_first_use(compute, cost)

    def _after_write(
        self, op: Any, args: Any, kwargs: Any, target: Tensor
    ) -> tuple[Layout, Formula]:
        if target is not args[0]:
            raise _UnknownError
        view, written = Layout.of(target), self._by_element(op, args, kwargs, target)
        if written and target.nbytes == target.untyped_storage().nbytes():
            return view, written
        base, before = self._storages.get(target.untyped_storage(), (None, None))
        if base is None or before is None or base.dtype != view.dtype:
            raise _UnknownError
        if written and (patched := after_patch(before, base, written, view)):
            return base, patched
        arguments, cost = self._deferred(op, args, kwargs)
        if target.untyped_storage().nbytes() > _MOST_ELEMENTS * target.itemsize:
            raise _UnknownError

        def compute() -> Tensor:
            whole = torch.empty_strided(base.shape, base.strides, dtype=base.dtype, device=_CPU)
            whole.copy_(evaluated(before, base.shape))
            real_args, real_kwargs = arguments()
            op(whole.as_strided(*view[:3]), *real_args[1:], **real_kwargs)
            return whole

        return base, on_first_use(compute, cost + 1)
