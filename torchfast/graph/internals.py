"""The private torch APIs that capturing needs. torch has no public tracer of the backward pass."""

import re
import traceback
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common._wrappers import unwrap
from torchfast.dry_run.meta_kernels import call_on_meta

aten = torch.ops.aten


def fake_mode() -> Any:
    """A FakeTensorMode without symbolic sizes, so that a data-dependent size raises."""
    from torch._subclasses import FakeTensorMode

    class EagerLikeMode(FakeTensorMode):
        """Corrects the operators whose fake kernels differ from the real ones."""

        def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is aten._grouped_mm.default:
                with self:
                    return call_on_meta(func, args, kwargs or {})
            result: Any = super().dispatch(func, types, args, kwargs or {})
            if func is aten.native_batch_norm.default and args[0].device.type == "cpu":
                with self:
                    layout = _batch_norm_format(args[0])
                    return torch.empty_like(result[0], memory_format=layout), *result[1:]
            return result

    return EagerLikeMode(allow_non_fake_inputs=True)


def _batch_norm_format(input: Tensor) -> torch.memory_format:
    """Returns the memory format that the CPU kernel of `native_batch_norm` gives its output.

    torch's fake kernel differs: it copies the layout of the input.
    """
    from torch._prims_common import suggest_memory_format

    return torch.contiguous_format if input.is_contiguous() else suggest_memory_format(input)


def is_operator(op: Any) -> bool:
    """Whether `op` is a dispatcher operator, and not a TorchScript or higher-order one."""
    return isinstance(op, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(op.name())


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def compiled_name() -> str:
    """Returns a name for the code that torch.compile is compiling now.

    That is the class name of the running module, or else the name of the compiled function.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is nn.Module._call_impl.__code__:
            return type(unwrap(frame.f_locals["self"])).__name__
    name = InstructionTranslator.current_tx().f_code.co_name
    return re.sub(r"^torch_dynamo_resume_in_|_at_\d+$", "", name)
