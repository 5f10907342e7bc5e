"""The private parts of torch that fusing for training needs."""

import sys
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

# `Module.__call__` prefers this attribute, which `Module.compile` sets. Copies and pickles omit it.
_CALL = "_compiled_call_impl"

base_of = attrgetter("_base")
without_data = Tensor._make_wrapper_subclass
subclasses_ignored = torch._C.DisableTorchFunctionSubclass
is_any_autocast_on = torch._C._is_any_autocast_enabled  # may ignore autocast on MPS
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_are_hooks_enabled = vars(torch._C._autograd)["_saved_tensors_hooks_is_enabled"]
_frame_callback = vars(torch._C._dynamo.eval_frame)["get_eval_frame_callback"]


def apply_function(function: Any, *args: Any) -> Any:
    """Calls an autograd Function's `apply`, without the Python check for torch.func tensors.

    Such tensors cannot occur, since nothing is fused under torch.func.
    """
    return super(torch.autograd.Function, function).apply(*args)


def plain_call(module: Any) -> Any:
    return module._call_impl


def call_of(module: nn.Module) -> Any:
    return vars(module).get(_CALL)


def set_call(module: nn.Module, call: Any) -> None:
    vars(module).pop(_CALL, None) if call is None else vars(module).update({_CALL: call})


def called_module(default: nn.Module | None) -> Any:
    """Returns the module whose `__call__` invoked this function's caller, or else `default`.

    The module is read from the call stack, since DataParallel's replicas share the original's
    replacement for `__call__`, which knows only the original.
    """
    return sys._getframe(2).f_locals.get("self", default)


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """True if any of the modules has a hook. Weak proxies of freed modules are skipped."""
    for module in modules:
        try:
            state = module.__dict__
        except ReferenceError:
            continue
        if state["_forward_hooks"] or state["_forward_pre_hooks"]:
            return True
        if state["_backward_hooks"] or state["_backward_pre_hooks"]:
            return True
    return False


def never_compiled(function: Any) -> Any:
    """Keeps torch.compile out of the function and its callees, without importing the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_transformed() -> bool:
    """Whether the code runs for torch.compile, torch.jit.trace, torch.func or forward-mode AD."""
    return bool(
        _frame_callback()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_in_custom_function() -> bool:
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def pack_hook() -> Any:
    """The saved-tensor hook that autograd would call now, or None."""
    return (_top_hooks(False) or (None,))[0]


def can_push_hooks() -> bool:
    return _are_hooks_enabled() and pack_hook() is None
