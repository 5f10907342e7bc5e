"""The fastest dry run: tensors without values are on the meta device. Reading one raises."""

import gc
import weakref
from typing import Any

from torch import Tensor

from torchfast.common._internals import map_operands, operands, schema_of, undispatched
from torchfast.common._running import clear_caches
from torchfast.dry_run.base import DryRun
from torchfast.dry_run.formula import evaluated
from torchfast.dry_run.meta_kernels import CPU, META, from_outline, on_meta, to_meta
from torchfast.dry_run.values import Values


class MetaRun(DryRun):
    def __init__(self) -> None:
        super().__init__()
        self._made: list[weakref.ref[Tensor]] = []
        self.values: Values | None = None

    def track_values(self) -> None:
        """Starts recording how meta tensors are computed from tensors with known values.

        The elements of such a tensor, for example a large attention mask, can then be evaluated.
        """
        self.values = Values(self.unknown)

    def has_leaked(self) -> bool:
        """Whether something still holds a meta tensor of the run."""
        if kept := {id(made()) for made in self._made} - {id(None)}:
            clear_caches(lambda each: id(each) in kept)
            gc.collect()
        return any(made() is not None for made in self._made)

    def make(self, outline: Any) -> Tensor:
        with undispatched():
            tensor = from_outline(outline)
        self._made.append(weakref.ref(tensor))
        return tensor

    def run(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        name = schema_of(op).name
        if name == "aten::_nested_tensor_from_mask_left_aligned":
            return False  # TransformerEncoder asks this for its fast path, which is off in a count
        is_factory = name.startswith("aten::empty") and not operands(*args)
        if is_factory or name == "aten::_pack_padded_sequence":  # which reads its real lengths
            result = op(*args, **kwargs)
        else:
            result = super().run(op, args, kwargs, written)
        if self.values:
            self.values.record(op, args, kwargs, result, written)
        if not written and isinstance(result, Tensor) and result.is_meta:
            self._made.append(weakref.ref(result))
        return result

    def _result_shapes(self, op: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_operands(_on_meta_device, (args, kwargs))
        return on_meta(op, args, kwargs | {"device": META} if "device" in kwargs else kwargs)

    def _run_with_values(self, op: Any, args: Any, kwargs: Any, shapes: Any) -> Any:
        is_for_meta = kwargs.get("device") == META
        if is_for_meta and any(tensor.is_floating_point() for tensor in operands(shapes)):
            return shapes
        if not self._are_small(shapes, args):
            return shapes
        return op(*args, **(kwargs | {"device": CPU} if is_for_meta else kwargs))

    def _run_without_values(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        reads_number = schema_of(op).name == "aten::_local_scalar_dense"
        if reads_number and self.values and (formula := self.values.formula_of(args[0])):
            return evaluated(formula, args[0].shape).item()
        result = self._result_shapes(op, args, kwargs)
        return written[0] if written and isinstance(result, Tensor) else result


def _on_meta_device(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else to_meta(tensor)
