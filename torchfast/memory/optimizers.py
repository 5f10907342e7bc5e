"""The state and the scratch memory of an optimizer, and the averages of an EMA."""

import copy
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchfast.common._contents import all_tensors
from torchfast.common._reach import plain_items, reachable
from torchfast.dry_run.meta_kernels import CPU
from torchfast.dry_run.stand_ins import stored_tensors
from torchfast.ema import ModelEMA
from torchfast.memory.timeline import Timeline
from torchfast.ops.optim.muon import rounds
from torchfast.ops.optim.muon.normuon import state_shape
from torchfast.ops.optim.muon.spread import first_of_row_shards
from torchfast.ops.optim.rules import Muon
from torchfast.optim import formats, unwrap
from torchfast.optim.base import FusedOptimizer
from torchfast.optim.state import normalizes_rows

_MUTABLE = list, dict, set, random.Random, torch.Generator


def innermost(optimizer: Any, seen: tuple[Any, ...] = ()) -> list[Optimizer]:
    """The optimizers inside any wrappers. A copy of a wrapper would step the real ones."""
    if isinstance(optimizer := unwrap(optimizer), FusedOptimizer):
        return [optimizer]
    seen, attributes = (*seen, optimizer), vars(optimizer).values()
    held = (each for _, _, each in reachable(enumerate(attributes), plain_items, 1))
    inner = [each for each in held if isinstance(each, Optimizer) and each not in seen]
    return [found for each in inner for found in innermost(each, seen)] or [optimizer]


def count_step(
    optimizer: Optimizer,
    stand_ins: Mapping[Tensor, Tensor],
    names: Mapping[Tensor, str],
    timeline: Timeline,
    device: str,
    shards: int | None,
) -> None:
    """Records in `timeline` the optimizer's state, and the memory of a step once that state exists.

    `stand_ins` maps each parameter to its substitute in the shapes-only run, which has a gradient,
    and `names` names the substitutes. `shards` is the number of FSDP2 shards, if any.
    """
    if isinstance(optimizer, FusedOptimizer):
        timeline.advance("", "step")
        with timeline.paused():
            _count_ours(optimizer, stand_ins, names, timeline, device, shards)
        return
    stateless, first = _without_state(optimizer, stand_ins, device), len(timeline.moments)
    stateless.step()
    for block in timeline.live_since(first):
        block.kind = "optimizer_state"
    for weights, state in stateless.state.items():
        for key, value in state.items() if weights in names else ():
            for block in timeline.blocks_of(
                stored_tensors(value) if isinstance(value, Tensor) else []
            ):
                block.name, block.module = f"{key} of {names[weights]}", _module_of(names[weights])
                block.bytes *= value.ndim > 0 or device == "cpu"  # a count stays on the host
    timeline.forget_since(first)
    stateless.step()
    timeline.advance("", "step")


def _without_state(optimizer: Any, stand_ins: Mapping[Tensor, Tensor], device: str) -> Optimizer:
    """Returns a copy of the optimizer, without state or hooks, that steps substitute parameters.

    `stand_ins` maps each parameter to its substitute, and `device` decides the default of
    `foreach`. The `step` attribute that an LR scheduler puts on the optimizer is not copied.
    """
    stateless = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name != "step":
            own = copy.copy(value) if isinstance(value, _MUTABLE) else value
            vars(stateless)[name] = type(value)() if name.endswith("_hooks") else own
    stateless.state, stateless.param_groups = defaultdict(dict), []
    for group in optimizer.param_groups:
        options = group | {"params": [stand_ins[parameter] for parameter in group["params"]]}
        is_unset = group.get("foreach", False) is None and not group.get("fused")
        if is_unset and device == "cuda" and not isinstance(optimizer, torch.optim.Adafactor):
            options["foreach"] = True  # torch's choice there, whose temporaries span all parameters
        stateless.param_groups.append(
            options | ({"capturable": False} if "capturable" in options else {})
        )
    return stateless


def _count_ours(
    optimizer: FusedOptimizer,
    stand_ins: Mapping[Tensor, Tensor],
    names: Mapping[Tensor, str],
    timeline: Timeline,
    device: str,
    shards: int | None,
) -> None:
    """Records in `timeline` the bytes of a torchfast optimizer's state, without running a step.

    Its kernels allocate nothing, so the sizes follow from each group's algorithm and the format of
    its moments. `stand_ins` maps each parameter to its substitute, which `names` names.
    """
    items: list[rounds.Item] = []
    for group, chosen in zip(optimizer.param_groups, formats.chosen_names(optimizer), strict=True):
        rule = optimizer._rule(group)
        format_of_group = formats.format_of(chosen, rule)
        for parameter in group["params"]:
            if (weights := stand_ins[parameter]).grad is None:
                continue
            name, format = names[weights], formats.format_for(weights, format_of_group)
            dtype, module = format.dtype(weights), _module_of(name)
            for key in format.keys(rule.moments):
                size = weights.numel() * dtype.itemsize
                block = timeline.reserve(size, "optimizer_state", f"{key} of {name}", module)
                block.shape, block.dtype = tuple(weights.shape), dtype
            if isinstance(rule, Muon) and weights.numel():
                if normalizes_rows(rule):
                    rows = state_shape(parameter.shape, rule.matrices).numel()
                    timeline.reserve(4 * rows, "optimizer_state", f"rows of {name}", module)
                placed = weights if device == "cpu" else torch.empty_like(weights, device="meta")
                spread = first_of_row_shards(parameter.shape, rule.matrices, shards or 1)
                items.append(rounds.item_of(0, placed, rule.matrices, spread, name))
    for (_, dtype, purpose), size in rounds.scratch_sizes(list(rounds.divide(items))).items():
        timeline.reserve(size * dtype.itemsize, "optimizer_state", f"Muon's {purpose}", "")


def averages_of(
    ema: ModelEMA | bool, model: nn.Module, device: str
) -> Iterator[tuple[str, Tensor]]:
    """The names and the shapes of the tensors that an EMA keeps on the device."""
    if ema is True:
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            promoted = torch.promote_types(tensor.dtype, torch.float32)
            dtype = promoted if tensor.is_floating_point() else tensor.dtype
            yield name, torch.empty(tensor.shape, dtype=dtype, device="meta")
    elif isinstance(ema, ModelEMA):
        shared = set(all_tensors(model))  # or a teacher that the model holds
        for average in () if device == "cuda" and ema._engine.device == CPU else ema.emas:
            tensors = *average.named_parameters(), *average.named_buffers()
            yield from ((name, tensor) for name, tensor in tensors if tensor not in shared)


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]
