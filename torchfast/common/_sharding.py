"""Support for DTensor and FSDP2, which are used only if the program has imported them."""

import sys
from collections import OrderedDict
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

# `to_local()` makes a new view in grad mode, and so cannot tell whether the shard was replaced.
shard_of = attrgetter("_local_tensor")

_FSDP1 = "FullyShardedDataParallel flattens the weights; use fully_shard instead"


def _class(home: str, name: str) -> Any:
    return getattr(sys.modules.get(f"torch.distributed.{home}"), name, ())


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, _class("tensor", "DTensor"))


def is_flattened_by_fsdp1(parameter: Tensor) -> bool:
    return any(getattr(parameter, mark, False) for mark in ("_is_flat_param", "_fsdp_flattened"))


def local(tensor: Tensor) -> Tensor:
    """The shard that this rank holds, or the tensor itself if it is not a DTensor."""
    return shard_of(tensor) if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """The full tensor. For a DTensor this is a collective, which every rank must call."""
    if not is_sharded(tensor):
        return tensor
    if tensor.device.type != tensor.device_mesh.device_type:  # NCCL cannot send an offloaded shard
        return tensor.to(tensor.device_mesh.device_type).full_tensor().to(tensor.device)
    return tensor.full_tensor()


def placement(tensor: Any) -> object:
    """A key that is equal for tensors of one shape if each rank holds the same shard of both."""
    return (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


def placed_like(target: Any, values: Any) -> Tensor:
    """Returns `values` sharded like the DTensor `target`, or unsharded if `target` is plain.

    If `values` is a DTensor with other placements, this is a collective.
    """
    if placement(values) == placement(target):
        return values
    if not is_sharded(target):
        return whole(values)
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = target.device_mesh, target.placements
    return distribute_tensor(whole(values), mesh, placements, src_data_rank=None)


def shard_groups(tensor: Any, with_replicas: bool = False) -> tuple[tuple[Any, str], ...]:
    """Returns (process group, device type) for each mesh axis along which a DTensor is split.

    `with_replicas` adds the axes along which it is replicated. A plain tensor has no groups.
    """
    if not is_sharded(tensor):
        return ()
    mesh = tensor.device_mesh
    axes = [
        axis for axis, p in enumerate(tensor.placements) if with_replicas or not p.is_replicate()
    ]
    return tuple((mesh.get_group(axis), mesh.device_type) for axis in axes)


def all_reduce_(value: Tensor, groups: Iterable[tuple[Any, str]], operation: str) -> None:
    """Reduces `value` in place over each of `groups`, which come from `shard_groups`.

    If `value` is on a GPU, this does not synchronize.
    """
    for group, device_type in groups:
        sent = value if value.device.type == device_type else value.to(device_type)
        torch.distributed.all_reduce(sent, getattr(torch.distributed.ReduceOp, operation), group)
        value.copy_(sent)


def local_gradient(parameter: Any, gradient: Any) -> Any:
    """The shard of the gradient that matches this rank's shard of the parameter.

    A gradient that is a partial sum is reduced first.
    """
    if not is_sharded(gradient):
        return gradient
    if gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return shard_of(gradient)


def fsdp_modules(model: nn.Module) -> list[Any]:
    if not (kind := _class("fsdp", "FSDPModule")):
        return []
    modules = list(model.modules())
    if any(isinstance(module, _class("fsdp", "FullyShardedDataParallel")) for module in modules):
        raise TypeError(_FSDP1)
    return [module for module in modules if isinstance(module, kind)]


def has_dtensors(model: nn.Module) -> bool:
    return bool(_class("tensor", "DTensor")) and any(map(is_sharded, model.parameters()))


def remove_parallel_hooks_(model: nn.Module) -> None:
    """Removes the hooks by which tensor parallelism redistributes inputs and outputs."""
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if str(getattr(hook, "__module__", "")).startswith("torch.distributed.tensor"):
                    del hooks[key]


def refuse_fsdp1(model: nn.Module) -> None:
    """Raises if FSDP1 has flattened the parameters, even through a wrapper around `model`."""
    if _class("fsdp", "FSDPModule") and any(map(is_flattened_by_fsdp1, model.parameters())):
        raise TypeError(_FSDP1)


def reshard(model: nn.Module) -> None:
    """Frees the gathered weights that FSDP2 keeps after a forward pass. Needs no collective."""
    for module in fsdp_modules(model):
        module.reshard()


def class_without_fsdp(module: Any) -> type[nn.Module]:
    """The class that the module had before fully_shard, which is the last base of its new class."""
    return type(module).__bases__[-1]


def state_without_fsdp(module: nn.Module) -> dict[str, Any]:
    has_no_part = next(module.parameters(), None) is None and not module._modules
    state = (type(module) if has_no_part and not fsdp_modules(module) else nn.Module).__getstate__(
        module
    )
    state = {name: value for name, value in state.items() if not name.startswith("__composable")}
    for name, hooks in state.items():
        if isinstance(hooks, OrderedDict) and any(map(_is_fsdp_hook, hooks.values())):
            state[name] = OrderedDict((k, v) for k, v in hooks.items() if not _is_fsdp_hook(v))
    return state


def _is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")
