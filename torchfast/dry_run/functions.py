"""The function mode of a dry run on the CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from torchfast.common import _attention, _internals
from torchfast.dry_run import control_flow
from torchfast.dry_run.internals import device_for_flex_attention
from torchfast.dry_run.on_cpu import CpuRun

_IF_FINITE = {"isfinite": True, "isnan": False, "isinf": False}


class CpuFunctions(TorchFunctionMode):
    """A `TorchFunctionMode` for running a model on fake CPU tensors, which have no data.

    It handles calls that read such a tensor (`tolist`, `isnan`) or that a dispatch mode cannot
    follow (`torch.cond`, flex attention). It stays active inside attention, and in the backward
    pass, where checkpoints recompute.
    """

    def __init__(self, run: CpuRun) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_composite = func is F.multi_head_attention_forward
        if inner := _internals.transparent(func) if is_composite else control_flow.in_python(func):
            with self:
                return inner(*args, **kwargs)
        if (device := device_for_flex_attention(func)) is not None:
            return device
        if name in ("tolist", "numpy", "__array__") and not self._run.has_values(args[0]):
            self._run.guesses.guessed[name] += 1  # these read zeros
        if name == "flex_attention":
            output = _attention.fused(*args[:3], enable_gqa=True, always_groups=True)
            return output, *(
                output.new_empty(output.shape[:-1], dtype=torch.float32) for _ in range(2)
            )
        result = self._call(func, name, args, kwargs)
        if name in _IF_FINITE and type(result) is Tensor and self._run.is_fake(result):
            self._run.guesses.assume(result, _IF_FINITE[name], "all values are finite")
        return result

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)
