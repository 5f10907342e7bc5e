"""What a dry run on the CPU answers where a model asks for values that are not known."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _text
from torchfast.common._internals import (
    is_pointwise,
    map_operands,
    named_arguments,
    operands,
    schema_of,
    undispatched,
)
from torchfast.dry_run.meta_kernels import CPU, META, to_meta

READING = "aten::_local_scalar_dense", "aten::equal", "aten::allclose"
_KEEPING_A_CONSTANT = "aten::any", "aten::all", "aten::_to_copy", "aten::clone", "aten::max"
_CHOOSING = {"aten::topk": 1, "aten::argmax": 0, "aten::argmin": 0}  # the result with the indices
_MOST_CHOSEN = 1 << 24


class NeedsValues(ValueError):
    """An operator cannot run without values, and there is no guess for it."""


class Guesses:
    """Supplies values and shapes where a model reads a tensor without data, and records each case.

    An *assumption*, such as "all values are finite", holds in a usual run. A *guess* may be far
    off.

    Attributes:
        guessed: How often each operator needed a guess.
        assumed: A sentence for each assumption that was used.
    """

    def __init__(self, has_values: Callable[[Tensor], bool]) -> None:
        self.guessed, self.assumed, self._has_values = Counter[str](), set[str](), has_values
        # The one value that all elements of a tensor are assumed to have, and the assumption.
        self._constants = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Any, str]]()

    def assume(self, tensor: Tensor, value: bool | float, assumption: str) -> None:
        self._constants[tensor.untyped_storage()] = value, assumption

    def propagate(self, op: Any, args: Any, kwargs: Any, result: Any, written: Any) -> None:
        """Assumes that `result` is a constant if `op` is elementwise and all inputs are assumed so.

        Copies, `any`, `all` and `max` keep a constant too. The tensors in `written`, which `op`
        changed in place, lose their assumed value.
        """
        if not self._constants:
            return
        tensors = operands(*args, *kwargs.values())
        found: list[Any] = [self._constants.get(tensor.untyped_storage()) for tensor in tensors]
        for tensor in written:
            self._constants.pop(tensor.untyped_storage(), None)
        keeps_constant = is_pointwise(op) or schema_of(op).name in _KEEPING_A_CONSTANT
        if keeps_constant and all(found) and isinstance(result, Tensor) and not written:
            values = iter(found)

            def element(tensor: Tensor) -> Tensor:
                return torch.full(
                    [1] * tensor.ndim, next(values)[0], dtype=tensor.dtype, device=CPU
                )

            with undispatched():
                value = op(*map_operands(element, args), **map_operands(element, kwargs)).item()
            self.assume(result, value, found[0][1])

    def read(self, name: str, tensor: Tensor) -> Any:
        """Returns a value for `item`, `bool`, `equal` or `allclose` on a tensor without data.

        `name` is the aten operator. The value is the tensor's assumed constant if `item` or `bool`
        finds one, and otherwise a guess: False for a test, and 1 for a number.
        """
        is_item = name == READING[0]
        if is_item and (constant := self._constants.get(tensor.untyped_storage())):
            self.assumed.add(constant[1])
            return constant[0]
        self.guessed[name] += 1
        is_test = not is_item or tensor.dtype == torch.bool
        return False if is_test else 1.0 if tensor.is_floating_point() else 1

    def with_even_choices(self, op: Any, args: Any, kwargs: Any, shapes: Any) -> Any:
        """Returns the meta results `shapes` of `op`, with real indices if `op` chooses elements.

        For `topk`, `argmax` and `argmin`, the indices cycle through all candidates, as a balanced
        router's would. Other results, and very large ones, are returned unchanged.
        """
        position = _CHOOSING.get(schema_of(op).name)
        if position is None or (indices := operands(shapes)[position]).numel() > _MOST_CHOSEN:
            return shapes
        self.assumed.add("topk and argmax choose evenly, as a balanced router does")
        source, axis = map(named_arguments(op, args, kwargs).get, ("self", "dim"))
        assert source is not None
        candidates = source.numel() if axis is None or not source.ndim else source.shape[axis]
        chosen = (
            torch.arange(indices.numel(), device=CPU).remainder_(candidates).view(indices.shape)
        )
        return (shapes[0], chosen) if position else chosen

    def shapes(self, name: str, args: Any, error: Exception) -> Any:
        """Guesses the results, as meta tensors, of an operator whose output shapes depend on data.

        If there is no guess for the operator `name`, raises `NeedsValues` from its `error`.
        """
        if name in ("aten::nonzero", "aten::masked_select", "aten::index"):
            return self._selection(name, *args[:2])
        self.guessed[name] += 1
        if name == "torchvision::nms":
            return torch.empty(len(args[0]), dtype=torch.long, device=META)
        if name == "aten::_unique2":  # one distinct value, so that a loop over them has one turn
            source, count = to_meta(args[0]), min(args[0].numel(), 1)
            indices = source.new_empty(source.shape, dtype=torch.long)
            return source.new_empty(count), indices, indices.new_empty(count)
        raise NeedsValues(f"{name} cannot run without values: {_text.brief(error)}") from error

    def _selection(self, name: str, source: Tensor, masks: Any = None) -> Tensor:
        """Returns the result of `nonzero`, `masked_select` or `index` (`name`) as a meta tensor.

        A mask without known values is taken to be all true.
        """

        def positions(mask: Tensor) -> Tensor:
            if not (is_known := self._has_values(mask)):
                self.guessed[name] += 1
            count = int(mask.count_nonzero()) if is_known else mask.numel()
            return torch.empty(count, mask.ndim, dtype=torch.long, device=META)

        if name == "aten::nonzero":
            return positions(source)
        if name == "aten::masked_select":
            return to_meta(source).new_empty(len(positions(masks.expand_as(source))))
        indices: list[Any] = []
        for index in masks:
            is_mask = index is not None and index.dtype == torch.bool
            indices += positions(index).unbind(1) if is_mask else [map_operands(to_meta, index)]
        return torch.ops.aten.index.Tensor(to_meta(source), indices)
