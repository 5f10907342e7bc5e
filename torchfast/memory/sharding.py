"""The buffers that FSDP2 allocates and frees around each of its units, on one rank."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.utils.hooks import RemovableHandle

from torchfast.common import _sharding
from torchfast.common._reach import tensors_in
from torchfast.memory.timeline import Block, Timeline


def shard_of(tensor: Tensor, shards: int) -> Tensor:
    """A meta tensor like one rank's rows, with their padding."""
    shape = (-(-len(tensor) // shards), *tensor.shape[1:]) if tensor.ndim else ()
    return torch.empty(shape, dtype=tensor.dtype, device="meta")


def unit_names(model: nn.Module, names: Mapping[nn.Module, str]) -> set[str]:
    """The modules that are under `fully_shard`, or else those that usually are: the blocks."""
    if sharded := _sharding.fsdp_modules(model):
        return {names[module] for module in sharded} - {""}
    return {names[module] for module in blocks_in(model)}


def blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists and Sequentials that have parameters."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if is_list and not isinstance(child, nn.ModuleList | nn.Sequential):
            yield from [child] * any(True for _ in child.parameters())
        else:
            yield from blocks_in(child)


class _Unit:
    def __init__(self, name: str, weights: list[Tensor], shards: int) -> None:
        self.name, self.weights = name, weights
        self.bytes = shards * sum(shard_of(each, shards).nbytes for each in weights)
        self.whole: Block | None = None  # its gathered weights
        self.arriving: Block | None = None  # the flat result of an all-gather


class Sharding:
    """Hooks the units of a model whose parameters are stand-ins of their full size.

    Attributes:
        reduced: The stand-ins whose gradients have been reduced to shards.
    """

    def __init__(
        self, model: nn.Module, units: Mapping[nn.Module, str], shards: int, timeline: Timeline
    ) -> None:
        self._shards, self._timeline = shards, timeline
        self.reduced: set[Tensor] = set()
        self._order: list[_Unit] = []
        self._hooks: list[RemovableHandle] = []  # each is in a cycle that Python cannot see
        self._last_gather: Block | None = None  # each is freed only once the next has begun
        self._last_scatter: Block | None = None
        self._in_backward: _Unit | None = None
        rest: dict[Tensor, None] = dict.fromkeys(model.parameters())
        for module, name in reversed([*units.items()]):
            unit = _Unit(name, [p for p in module.parameters() if p in rest], shards)
            for weights in unit.weights:
                del rest[weights]
            module.register_forward_pre_hook(partial(self._before_forward, unit))
            module.register_forward_hook(partial(self._after_forward, unit))
        self._root = _Unit("", list(rest), shards)

    def begin_forward(self) -> None:
        self._order = []
        self._before_forward(self._root)

    def end_forward(self) -> None:
        self._last_gather = self._freed(self._last_gather)

    def begin_backward(self) -> None:
        self._prefetch(len(self._order) - 1)

    def end_backward(self) -> None:
        self._reduce(self._in_backward)
        self._reduce(self._root)
        self._in_backward, self._last_scatter = None, self._freed(self._last_scatter)
        while self._hooks:
            self._hooks.pop().remove()
        for unit in self._order:
            unit.arriving = self._freed(unit.arriving)

    def _before_forward(self, unit: _Unit, module: Any = None, args: Any = ()) -> None:
        if self._timeline.phase == "forward":  # and no checkpoint recomputes
            self._order.append(unit)
            flat = self._allocated(unit, unit.bytes, "all-gather")
            unit.whole = unit.whole or self._allocated(
                unit, unit.bytes, "gathered weights", "weights"
            )
            self._freed(self._last_gather)
            self._last_gather = flat
            if inputs := [each for each in tensors_in(args) if each.grad_fn is not None]:
                hook = partial(self._after_backward, unit)
                self._hooks.append(register_multi_grad_hook(inputs, hook))

    def _after_forward(self, unit: _Unit, module: nn.Module, args: Any, output: Any) -> None:
        if self._timeline.phase == "forward":
            unit.whole = self._freed(unit.whole)
            if outputs := [each for each in tensors_in(output) if each.requires_grad]:
                hook = partial(self._before_backward, unit, len(self._order) - 1)
                self._hooks.append(register_multi_grad_hook(outputs, hook, mode="any"))

    def _before_backward(self, unit: _Unit, position: int, *_: Any) -> None:
        self._reduce(self._in_backward)
        self._in_backward = unit
        unit.whole = unit.whole or self._allocated(unit, unit.bytes, "gathered weights", "weights")
        unit.arriving = self._freed(unit.arriving)
        self._prefetch(position - 1)

    def _after_backward(self, unit: _Unit, *_: Any) -> None:
        if self._in_backward is unit:
            self._reduce(unit)
            self._in_backward = None

    def _prefetch(self, position: int) -> None:
        if position > 0 and (unit := self._order[position]).arriving is None:
            unit.arriving = self._allocated(unit, unit.bytes, "all-gather")

    def _reduce(self, unit: _Unit | None) -> None:
        if unit is None:
            return
        unit.whole, self._last_scatter = self._freed(unit.whole), self._freed(self._last_scatter)
        trained = [weights for weights in unit.weights if weights.grad is not None]
        size = sum(shard_of(weights, self._shards).nbytes for weights in trained)
        self._last_scatter = self._allocated(unit, self._shards * size, "reduce-scatter")
        for weights in trained:
            for block in self._timeline.blocks_of(
                [weights.grad] if weights.grad is not None else []
            ):
                block.kind = "gradients"
            weights.grad = None
        shards = self._allocated(unit, size, "shards of the gradients", "gradients")
        if self.reduced.issuperset(trained):  # they are added to those of an earlier batch
            self._freed(shards)
        self.reduced.update(trained)

    def _allocated(self, unit: _Unit, size: int, name: str, kind: str = "temporaries") -> Block:
        return self._timeline.reserve(
            size, kind, name, unit.name, self._timeline.advance(unit.name, name)
        )

    def _freed(self, block: Block | None) -> Any:
        """Returns None, for the variable that held the block."""
        if block is not None:
            self._timeline.free(block)
