"""The private parts of torch that capturing needs. It has no public tracer of the backward pass."""

import re
import traceback
from typing import Any

import torch
from torch import Tensor, nn

from torchfast._modules import unwrap


def fake_mode() -> Any:
    """Tensors without values. It has no symbolic sizes, so a size that needs values raises."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def is_operator(op: Any) -> bool:
    """One of the dispatcher's: no built-in of TorchScript, and no higher-order operator."""
    return isinstance(op, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(op.name())


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def compiled_name() -> str:
    """The class of the module that is running, or else the function that is being compiled."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is nn.Module._call_impl.__code__:
            return type(unwrap(frame.f_locals["self"])).__name__
    name = InstructionTranslator.current_tx().f_code.co_name
    return re.sub(r"^torch_dynamo_resume_in_|_at_\d+$", "", name)
