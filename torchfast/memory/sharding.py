"""The buffers that FSDP2 allocates and frees around each of its units, on one rank."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.utils.hooks import RemovableHandle

from torchfast.common import _sharding
from torchfast.common._internals import tree_map_only
from torchfast.common._reach import tensors_in
from torchfast.dry_run.allocations import Block
from torchfast.memory.internals import fsdp_policies
from torchfast.memory.timeline import Timeline


def shard_of(tensor: Tensor, shards: int) -> Tensor:
    """Returns a meta tensor shaped like one of `shards` equal, padded parts of dimension 0."""
    shape = (-(-len(tensor) // shards), *tensor.shape[1:]) if tensor.ndim else ()
    return torch.empty(shape, dtype=tensor.dtype, device="meta")


class Precision(NamedTuple):
    """The settings of a module's FSDP2 `MixedPrecisionPolicy`. A dtype of None means no cast."""

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True

    @classmethod
    def of(cls, policy: Any) -> "Precision":
        return cls() if policy is None else cls(*(getattr(policy, name) for name in cls._fields))


def units_of(model: nn.Module, names: Mapping[nn.Module, str], policy: Any) -> dict[str, Precision]:
    """Returns the mixed-precision settings of each module that FSDP2 shards, by module name.

    If `fully_shard` has not been applied, the model and its blocks (the members of its ModuleLists
    and Sequentials) are assumed. A given `policy` overrides the modules' own.
    """
    if sharded := _sharding.fsdp_modules(model):
        found = {names[each]: Precision.of(policy or fsdp_policies(each)[0]) for each in sharded}
        return {"": Precision()} | found
    return dict.fromkeys(["", *(names[block] for block in blocks_in(model))], Precision.of(policy))


def param_dtypes(units: Mapping[nn.Module, Precision]) -> dict[Tensor, torch.dtype | None]:
    """Returns the dtype in which FSDP2 all-gathers each parameter, or None for its own dtype.

    `units` maps the sharded modules, the outer ones first, to their mixed-precision settings.
    """
    return {
        parameter: precision.param_dtype if parameter.is_floating_point() else None
        for module, precision in units.items()
        for parameter in module.parameters()
    }


def blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the blocks in `module`: the members of its ModuleLists and Sequentials, at any depth.

    A member without parameters is left out. A member that is itself a ModuleList or Sequential is
    replaced by its own members; no other member is searched for further blocks.
    """
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if is_list and not isinstance(child, nn.ModuleList | nn.Sequential):
            yield from [child] * any(True for _ in child.parameters())
        else:
            yield from blocks_in(child)


class _Unit:
    def __init__(self, name: str, weights: list[Tensor], shards: int, precision: Precision) -> None:
        self.name, self.weights, self.precision = name, weights, precision
        self.bytes = shards * sum(shard_of(each, shards).nbytes for each in weights)
        self.whole: Block | None = None  # its gathered weights
        self.arriving: Block | None = None  # the flat result of an all-gather


class Sharding:
    """Simulates FSDP2's all-gather and reduce-scatter buffers, and records them in `timeline`.

    It hooks `units`, the modules that FSDP2 would shard, whose parameters are full-size substitutes
    in a shapes-only run. `stored` has the dtype of each parameter's shard.

    Attributes:
        reduced: The parameters whose gradients have been reduced to shards.
    """

    def __init__(
        self,
        units: Mapping[nn.Module, Precision],
        names: Mapping[nn.Module, str],
        stored: Mapping[Tensor, torch.dtype],
        shards: int,
        timeline: Timeline,
    ) -> None:
        self._shards, self._timeline, self._stored = shards, timeline, stored
        self.reduced: set[Tensor] = set()
        self._order: list[_Unit] = []
        self._hooks: list[RemovableHandle] = []  # each is in a cycle that Python cannot see
        self._last_gather: Block | None = None  # each is freed only once the next has begun
        self._last_scatter: Block | None = None
        self._in_backward: _Unit | None = None
        (model, own), *inner = units.items()
        rest: dict[Tensor, None] = dict.fromkeys(model.parameters())
        for module, precision in reversed(inner):
            members: list[Tensor] = [p for p in module.parameters() if p in rest]
            unit = _Unit(names[module], members, shards, precision)
            for weights in unit.weights:
                del rest[weights]
            module.register_forward_pre_hook(partial(self._before_forward, unit), with_kwargs=True)
            module.register_forward_hook(partial(self._after_forward, unit))
        self._root = _Unit("", list(rest), shards, own)

    def begin_forward(self, args: Any, kwargs: Any) -> Any:
        """Records FSDP2's all-gather for the root module at the start of a forward pass.

        Returns `(args, kwargs)`, cast as the root's mixed-precision policy asks.
        """
        self._order = []
        return self._before_forward(self._root, None, args, kwargs)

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

    def _before_forward(self, unit: _Unit, module: Any, args: Any, kwargs: Any) -> Any:
        if unit.precision.cast_forward_inputs:
            args, kwargs = _cast((args, kwargs), unit.precision.param_dtype)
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
        return args, kwargs

    def _after_forward(self, unit: _Unit, module: nn.Module, args: Any, output: Any) -> Any:
        if self._timeline.phase == "forward":
            unit.whole = self._freed(unit.whole)
            if outputs := [each for each in tensors_in(output) if each.requires_grad]:
                hook = partial(self._before_backward, unit, len(self._order) - 1)
                self._hooks.append(register_multi_grad_hook(outputs, hook, mode="any"))
        return _cast(output, unit.precision.output_dtype)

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
        elements = {weights: shard_of(weights, self._shards).numel() for weights in trained}
        size = sum(n * self._stored[weights].itemsize for weights, n in elements.items())
        reduce_dtype = unit.precision.reduce_dtype
        sent = sum(n * (reduce_dtype or weights.dtype).itemsize for weights, n in elements.items())
        self._last_scatter = self._allocated(unit, self._shards * sent, "reduce-scatter")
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
        """Marks the allocation `block`, if any, as freed.

        Returns None, so that `block = self._freed(block)` also clears the variable.
        """
        if block is not None:
            self._timeline.free(block)


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, value)
