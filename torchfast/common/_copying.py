"""Deep-copies a model, even if it is wrapped or sharded or holds objects that cannot be copied."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchfast.common import _deepspeed, _rebinding, _sharding, _uncopyable
from torchfast.common._contents import all_tensors, require_initialised
from torchfast.common._wrappers import require_module, unwrap, wrapped_child


def like(original: Tensor, values: Tensor, requires_grad: bool = False) -> Tensor:
    """Returns `values`, wrapped in a Parameter if `original` is one."""
    return nn.Parameter(values, requires_grad) if isinstance(original, nn.Parameter) else values


def has_own_class(tensor: Tensor) -> bool:
    """True for a library's Parameter subclass with ordinary storage, such as bitsandbytes'."""
    kind = type(tensor)
    is_subclass = kind is not nn.Parameter and issubclass(kind, nn.Parameter)
    return is_subclass and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def of_same_class(original: Tensor, values: Tensor) -> Tensor:
    """Wraps `values` in the Parameter class of `original`, if any. Attributes are not copied."""
    if has_own_class(original):
        return Tensor._make_subclass(type(original), values, False)
    return like(original, values)


def storage_copies(tensor: Tensor, copied: Tensor) -> dict[int, Any]:
    """Returns an entry for deepcopy's memo that turns views of `tensor` into views of `copied`."""
    old, new = (t.detach() for t in (tensor, copied))
    views = [(t.dtype, t.device, t.stride(), t.untyped_storage().nbytes()) for t in (old, new)]
    return {id(old.untyped_storage()): new.untyped_storage()} if views[0] == views[1] else {}


class _DetachComputedTensors(TorchFunctionMode):
    """Lets deepcopy copy non-leaf tensors, such as those that weight_norm and pruning store."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _clone(tensor: Tensor) -> Tensor:
    return like(tensor, tensor.detach().clone(), tensor.requires_grad)


def copy_model(model: nn.Module, copy_tensor: Callable[[Tensor], Tensor] = _clone) -> Any:
    """A deep copy without wrappers or FSDP2 at any depth. Tied tensors stay tied.

    `copy_tensor` makes the copy of each parameter and buffer. What cannot be copied, such as a
    process group, a lock or a file, is shared with the model; `_uncopyable` has the rules.
    """
    require_module(model)
    require_initialised(model)
    sharded = _sharding.fsdp_modules(model)
    with torch.inference_mode(False):
        tensors = all_tensors(model)
        copies = {id(tensor): copy_tensor(tensor) for tensor in tensors}
        for tensor in filter(has_own_class, tensors):
            copies |= storage_copies(tensor, copies[id(tensor)])
        memo: dict[Any, Any] = dict(copies)
        with _DetachComputedTensors():
            try:
                return _copy_with_memo(model, tensors, sharded, memo)
            except Exception as error:
                if not _uncopyable.is_refusal(error):
                    raise
                copies |= _finished_tensors(memo)
                states = {module: _state(module, bool(sharded)) for module in model.modules()}
                attributes = [value for state in states.values() for value in state.values()]
                own = tensors + [value for value in attributes if isinstance(value, Tensor)]
                shared, rebuilt = _uncopyable.find_exceptions(states, own, copies)
                if not shared and not rebuilt:
                    raise
            # The first memo holds half-built objects. It stays alive so that no id is reused.
            second = copies | {id(value): value for value in shared}
            return _copy_with_memo(model, tensors, sharded, second, rebuilt)


def _copy_with_memo(
    model: nn.Module,
    tensors: list[Tensor],
    sharded: list[Any],
    memo: dict[int, Any],
    rebuilt: Collection[Any] = (),
) -> Any:
    """Deep-copies `model` without its wrappers and FSDP2, reusing the copies in deepcopy's `memo`.

    Args:
        model: The model to copy.
        tensors: Its parameters and buffers, whose copies `memo` already has.
        sharded: Its modules that are under `fully_shard`.
        memo: The existing copies, by the id of the original.
        rebuilt: Objects that deepcopy rejects, which are copied attribute by attribute.
    """
    modules = list(model.modules())
    for module in modules:  # most of deepcopy's time would go to empty hook dicts
        for value in vars(module).values():
            if type(value) in (OrderedDict, dict, set) and not value:
                memo[id(value)] = type(value)()
    for value in rebuilt:
        memo[id(value)] = object.__new__(type(value))
    if sharded:  # FSDP2 forbids deepcopy, and has hooks on the modules below it too
        for module in modules:
            kind = _sharding.class_without_fsdp(module) if module in sharded else type(module)
            memo[id(module)] = object.__new__(kind)
    wrappers = [module for module in modules if wrapped_child(module)]
    for wrapper in reversed(wrappers):  # inner ones first
        memo[id(wrapper)] = copy.deepcopy(unwrap(wrapper), memo)
    for module in modules if sharded else ():
        if not wrapped_child(module):
            state = _sharding.state_without_fsdp(module)
            memo[id(module)].__setstate__(copy.deepcopy(state, memo))
    copied = copy.deepcopy(model, memo)
    # Libraries set attributes on tensors, such as `_no_weight_decay` or a quantiser's scales.
    marked = [t for t in tensors if type(t) in (Tensor, nn.Parameter) and t.__dict__]
    marked += [t for t in tensors if has_own_class(t) and type(memo[id(t)]) is type(t)]
    for value in (*marked, *rebuilt):
        if memo[id(value)] is not value:
            vars(memo[id(value)]).update(copy.deepcopy(_deepspeed.attributes_to_copy(value), memo))
    _deepspeed.remove_hooks(copied)
    _rebinding.rebind_({memo[id(module)] for module in modules if id(module) in memo}, memo)
    return copied


def _finished_tensors(memo: dict[Any, Any]) -> dict[Any, Any]:
    """Returns the entries of a failed deepcopy's `memo` that a second attempt can reuse.

    These are the copies of plain tensors and Parameters without Python attributes, and also the
    entry "torch", in which torch keeps the copied storages so that views still share memory.
    """
    return {
        key: value
        for key, value in memo.items()
        if key == "torch" or (type(value) in (Tensor, nn.Parameter) and not value.__dict__)
    }


def _state(module: nn.Module, is_sharded: bool) -> dict[str, Any]:
    """Returns the attributes of `module` that a deep copy must copy, by name.

    Wrappers such as DDP, and TorchScript modules, have none. If the model `is_sharded`, FSDP2's own
    attributes and hooks are left out.
    """
    if wrapped_child(module) or isinstance(module, torch.jit.ScriptModule):
        return {}
    if is_sharded:
        return _sharding.state_without_fsdp(module)
    state = vars(module) if hasattr(module, "__deepcopy__") else module.__getstate__()
    return state if isinstance(state, dict) else {"state": state}


def flatten_rnn_weights(
    model: nn.Module, keep: Callable[[Tensor], bool] = lambda tensor: False
) -> None:
    """Flattens the weights of each CUDA RNN into one buffer, so that cuDNN does not warn.

    Flattening moves the weights, so an RNN is skipped if `keep` is true for any of its weights.
    """
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            weights = list(module.parameters())
            movable = all(type(w) is nn.Parameter and w.is_cuda and not keep(w) for w in weights)
            if movable and len({w.untyped_storage().data_ptr() for w in weights}) > 1:
                with torch.inference_mode(False):
                    module.flatten_parameters()


def without_sharding(model: nn.Module) -> nn.Module:
    """Returns the model itself or, under FSDP2 or tensor parallelism, an unsharded meta copy."""

    def outline(tensor: Tensor) -> Tensor:
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return like(tensor, empty, tensor.requires_grad)

    if not (_sharding.fsdp_modules(model) or _sharding.has_dtensors(model)):
        return model
    _sharding.remove_parallel_hooks_(copied := copy_model(model, outline))
    return copied
