"""The private parts of torch that a count of memory needs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def without_function_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return call


def allocations_in(function: Callable[[], Any]) -> tuple[Any, list[int]]:
    """The function's result, and the bytes of each allocation, negative where one is freed.

    Unlike `torch.profiler`, this profiler belongs to one thread and prints nothing.
    """
    profiler: Any = torch._C._profiler
    flags = False, True, False, False, False  # only the memory
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU, *flags, profiler._ExperimentalConfig()
    )
    torch.autograd._enable_profiler_legacy(config)
    try:
        result = function()
    finally:
        threads: Any = torch.autograd._disable_profiler_legacy()
    events = [event for each in threads for event in each if event.kind() == "memory_alloc"]
    events.sort(key=lambda event: threads[0][0].cpu_elapsed_us(event))
    return result, [event.cpu_memory_usage() for event in events]


@functools.cache
def has_autocast_rule(name: str, device: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    registered = _with_autocast_rule(device)
    return any(f"aten::{name}.{each}".removesuffix(".default") in registered for each in overloads)


@functools.cache
def _with_autocast_rule(device: str) -> set[str]:
    return set(torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device.upper()}"))


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def fsdp_policies(module: Any) -> tuple[Any, bool]:
    """The `MixedPrecisionPolicy` of a module under `fully_shard`, and whether it is offloaded."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    kinds = {type(group.offload_policy).__name__ for group in groups if group}
    return state._mp_policy, "CPUOffloadPolicy" in kinds
