"""Turns a layer whose weight is computed into one that stores it.

This is also where folding reads a module's tables of hooks, which torch keeps private.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from torchfast.common._copying import copy_model, like
from torchfast.ops.fold import Fold

# The hooks that compute a weight before each call, and how each is made permanent.
_REMOVERS: dict[type, Callable[[nn.Module, Any], object]] = {
    WeightNorm: lambda module, hook: nn.utils.remove_weight_norm(module, hook.name),
    SpectralNorm: lambda module, hook: nn.utils.remove_spectral_norm(module, hook.name),
    prune.BasePruningMethod: lambda module, hook: prune.remove(module, hook._tensor_name),
}
WEIGHT_HOOKS = tuple(_REMOVERS)


def is_computed(module: nn.Module) -> bool:
    """Whether a parametrization, weight norm, spectral norm or pruning computes a weight."""
    hooks = module._forward_pre_hooks
    return "parametrizations" in module._modules or (
        bool(hooks) and any(isinstance(hook, WEIGHT_HOOKS) for hook in hooks.values())
    )


def shallow_copy(module: nn.Module) -> Any:
    """A shallow copy with its own dicts and sets. It shares tensors, children and hooks."""
    copied = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(copied)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    return copied


def copy_with_tensors(
    module: nn.Module, copy_tensor: Callable[[Tensor], Tensor] = Tensor.clone
) -> Any:
    """A shallow copy of the module whose parameters and buffers are copies too."""
    copied = shallow_copy(module)
    tables: list[dict[str, Any]] = [copied._parameters, copied._buffers]
    for table in tables:
        for name, tensor in table.items():
            if tensor is not None:
                values = copy_tensor(tensor.detach())
                table[name] = like(tensor, values, tensor.requires_grad)
    return copied


def plain(module: nn.Module) -> Any:
    """Returns `module`, or a copy with ordinary parameters if its weight is computed on each call.

    A parametrization, weight norm, spectral norm or pruning computes a weight. The copy stores the
    value that the weight has in eval mode.
    """
    if not is_computed(module):
        return module
    trainable = any(parameter.requires_grad for parameter in module.parameters())
    copied = copy_with_tensors(module)
    with torch.no_grad():
        if parametrize.is_parametrized(copied):
            # torch's remove_parametrizations edits the class, which all copies of a layer share.
            copied.__class__ = parametrize.type_before_parametrizations(module)
            parametrizations = copy_model(copied._modules.pop("parametrizations"))
            parametrizations.eval()
            for name, compute in parametrizations.items():
                copied._parameters[name] = nn.Parameter(compute(), trainable)
        for hook in reversed(list(copied._forward_pre_hooks.values())):
            for kind, remove in _REMOVERS.items():
                if isinstance(hook, kind):
                    remove(copied, hook)
    # torch's removers leave load hooks behind, which would look for the removed tensors.
    for key, loader in list(copied._load_state_dict_pre_hooks.items()):
        if getattr(loader, "hook", loader).__module__.startswith("torch.nn.utils."):
            del copied._load_state_dict_pre_hooks[key]
    return copied.requires_grad_(False) if not trainable else copied


def overwrite_module_(module: nn.Module, copied: nn.Module) -> None:
    """Gives `module` the class and the attributes of `copied`. Handles of its hooks stay valid."""
    if copied is module:
        return
    module.__class__ = type(copied)
    state = vars(module)
    for name in state.keys() - vars(copied).keys():
        del state[name]
    for name, value in vars(copied).items():
        if isinstance(value, dict) and isinstance(state.get(name), dict):
            state[name].clear()
            state[name].update(value)
        else:
            state[name] = value


def make_zero_parameters_(tensors: list[Tensor]) -> None:
    """Fills new tensors with zeros, on a GPU in one launch, and turns them into parameters.

    Tensor subclasses are only filled, since they must keep their class; they are wrapped in a
    Parameter later, when they are attached to their layer.
    """
    ordinary = []
    for tensor in tensors:
        if type(tensor) is Tensor:
            # torch materialises lazy parameters this way. nn.Parameter() would make a second
            # tensor, and cost more than the allocation did.
            tensor.__class__ = nn.Parameter
            ordinary.append(tensor)
        else:
            tensor.zero_()
    if ordinary:
        torch._foreach_zero_(ordinary)


def commit(layer: nn.Module, copied: nn.Module, fold: Fold) -> None:
    """Makes `layer` take over the folded weights that were written into `copied`.

    `copied` is `layer` itself, or a copy of it without parametrizations. If the layer had no bias,
    `fold.bias` becomes its bias parameter.
    """
    if copied is not layer:
        overwrite_module_(layer, copied)
    parameters, bias = layer._parameters, fold.bias
    if parameters.get("bias") is None and layer._buffers.get("bias") is None:
        parameter = bias if type(bias) is nn.Parameter else nn.Parameter(bias, False)
        parameter.requires_grad = fold.weight.requires_grad
        parameters["bias"] = parameter


def stored(module: nn.Module, *names: str) -> list[Any]:
    """`getattr(module, name, None)` for each name, without the slow `Module.__getattr__`."""
    parameters, buffers = module._parameters, module._buffers
    found = []
    for name in names:
        table = buffers if name in buffers else parameters
        found.append(table[name] if name in table else getattr(module, name, None))
    return found


def stored_by_layer(layer: nn.Module) -> Sequence[Any]:
    """A layer's weight and bias, with a fast path for torch's own layers."""
    parameters = layer._parameters
    try:
        return parameters["weight"], parameters["bias"]
    except KeyError:
        return stored(layer, "weight", "bias")


def stored_by_norm(norm: nn.Module) -> Sequence[Any]:
    """A BatchNorm's mean, variance, gamma and beta, with a fast path for torch's own classes."""
    buffers, affine = norm._buffers, norm._parameters
    try:
        return buffers["running_mean"], buffers["running_var"], affine["weight"], affine["bias"]
    except KeyError:
        return stored(norm, "running_mean", "running_var", "weight", "bias")


def transposed_groups(layer: Any) -> int:
    """The number of groups of a transposed convolution, or 0 for any other layer."""
    return layer.groups if vars(layer).get("transposed") else 0


def user_hooks(module: nn.Module) -> tuple[bool, bool]:
    """Whether the module has forward pre-hooks, and whether it has forward hooks.

    Pre-hooks that only compute a weight do not count.
    """
    before = module._forward_pre_hooks.values()
    return any(not isinstance(hook, WEIGHT_HOOKS) for hook in before), bool(module._forward_hooks)


def intercept_calls(module: nn.Module, replacement: Callable[..., Any]) -> None:
    """Makes `module(...)` call `replacement` and skip all hooks. `forward` is unchanged."""
    vars(module).update(_call_impl=replacement, _compiled_call_impl=None)


def drop_forward_hooks(module: nn.Module) -> None:
    module._forward_hooks.clear()


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_unmodified(module: object, classes: tuple[type, ...]) -> bool:
    """True if the type is one of `classes`, with no hooks and no replaced forward or weight."""
    if type(module) not in classes:
        return False
    state = vars(module)  # a module's attributes are slow to read, since it has a __getattr__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or "weight" in state
    )


def has_user_hooks(module: nn.Module, on_input: bool = True) -> bool:
    """Whether a forward hook, the module's own or a global one, sees the module's output.

    With `on_input`, forward pre-hooks and backward hooks count too.
    """
    if module._forward_hooks or torch_module._global_forward_hooks:
        return True
    if not on_input:
        return False
    if (
        module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_pre_hooks
    ):
        return True
    return bool(module._forward_pre_hooks) and user_hooks(module)[0]
