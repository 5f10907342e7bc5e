"""The tensors that take the place of a model's weights and inputs during a dry run."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common._copying import has_own_class, of_same_class
from torchfast.common._internals import OperatorMode, written_by
from torchfast.common._reach import tensors_in
from torchfast.common._running import Example
from torchfast.dry_run.base import is_integral
from torchfast.dry_run.internals import is_wrapper_subclass, transform_subclass
from torchfast.dry_run.meta_kernels import CPU
from torchfast.dry_run.on_cpu import CpuRun, require_free_memory

MOST_KNOWN_FLOATS = 1 << 16


class StandIns(dict[Tensor, Tensor]):
    """Maps each weight or input to the CPU tensor that replaces it in a shapes-only run.

    Parameters and large tensors are replaced by fake tensors without data, unless `run` computes.
    """

    def __init__(self, run: CpuRun) -> None:
        super().__init__()
        self._run = run

    def of_input(self, tensor: Tensor) -> Tensor:
        """Returns the substitute for one of the model's input tensors in a shapes-only run.

        Integer and boolean inputs, such as token ids and masks, keep their values at any size.
        """
        return self.of(tensor, is_integral(tensor) or self._run.computes)

    def of(
        self, tensor: Tensor, is_copied: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Returns the tensor that replaces `tensor` in a shapes-only run, made on first use.

        With `is_copied` the substitute is a copy with the real values, whatever its size. `dtype`
        gives it another dtype than the tensor's.
        """
        if tensor in self:
            return self[tensor]
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_wrapper_subclass(tensor):  # such as torchao's quantized weights
            made = transform_subclass(tensor, lambda _, inner: self._data(inner, is_parameter))
        else:
            made = self._data(tensor, is_parameter, is_copied, dtype)
        self[tensor] = made = of_same_class(tensor, made).requires_grad_(tensor.requires_grad)
        if has_own_class(tensor):

            def held(each: Tensor) -> Tensor:  # an attribute may be another name for the data
                is_data = each.untyped_storage() is tensor.untyped_storage()
                return made.data if is_data and each.shape == tensor.shape else self.of(each)

            [attributes] = Example((vars(tensor),), {}).map(held).args
            vars(made).update(attributes)
            self._quantize_as_on_loading(made)
        elif is_parameter and not is_wrapper_subclass(tensor):
            vars(made).update(vars(tensor))
        if tensor.requires_grad and tensor.is_leaf and tensor.grad_dtype != tensor.dtype:
            made.grad_dtype = made.dtype if dtype else tensor.grad_dtype
        return made

    def _data(
        self,
        tensor: Tensor,
        is_parameter: bool,
        is_copied: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        if is_wrapper_subclass(tensor):
            return transform_subclass(tensor, lambda _, inner: self._data(inner, is_parameter))
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise ValueError(
                f"only dense tensors can be followed in a count, not {tensor.layout} "
                f"{tensor.dtype}; sparse, nested and quantized tensors are not supported"
            )
        is_small = tensor.numel() <= MOST_KNOWN_FLOATS * (16 if is_integral(tensor) else 1)
        is_copied = is_copied or (is_small and not is_parameter) or tensor.is_inference()
        if tensor.is_meta or not (is_copied or self._run.computes):
            return self._run.fake_like(tensor, dtype)
        if self._run.computes and (is_copied or dtype or not tensor.is_cpu):
            require_free_memory(tensor.nbytes)
        data = tensor.as_subclass(Tensor).detach() if tensor.is_inference() else tensor.data
        return data.as_subclass(Tensor).to(CPU, dtype, copy=is_copied)

    def _quantize_as_on_loading(self, weight: Any) -> None:
        """Quantizes `weight` if it is a bitsandbytes parameter that is not quantized yet.

        bitsandbytes itself does that only when the weight is moved to its device.
        """
        is_waiting = weight.is_floating_point() and not getattr(weight, "bnb_quantized", False)
        if is_waiting and type(weight).__module__.startswith("bitsandbytes."):
            with _Unrecorded(self._run):
                weight.to(CPU) if getattr(weight, "has_fp16_weights", 0) else weight._quantize(CPU)


class _Unrecorded(OperatorMode):
    def __init__(self, run: CpuRun) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run.run(op, args, kwargs or {}, written_by(op, args, kwargs or {}))


def stored_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """The ordinary tensors in which a tensor keeps its data, such as integers and their scales."""
    if is_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            yield from stored_tensors(getattr(tensor, name))
    else:
        yield tensor
        yield from tensors_in(vars(tensor)) if has_own_class(tensor) else ()


def packed_parameters(module: nn.Module) -> list[Tensor]:
    """Returns the unpacked weights and biases of a `torch.ao` quantized layer, or else [].

    Such layers have no `Parameter`, but methods that unpack their weights.
    """
    getters = _getters_of_packed_parameters(type(module))  # type: ignore[arg-type]
    return [tensor for getter in getters for tensor in tensors_in(getter(module))]


@cache
def _getters_of_packed_parameters(kind: type) -> list[Callable[[nn.Module], Any]]:
    if not any(base.__module__.startswith("torch.ao.nn.quantized") for base in kind.__mro__):
        return []
    found = (getattr(kind, name, None) for name in ("weight", "bias", "get_weight", "get_bias"))
    return [getter for getter in found if inspect.isfunction(getter)]
