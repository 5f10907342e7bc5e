"""Decides from the record of a run where each BatchNorm goes, or why it stays."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from torchfast._modules import all_tensors
from torchfast.fold import probe
from torchfast.fold.affine import Affine
from torchfast.fold.channels import FOREIGN, Region, Stays, by_channel, upstream
from torchfast.fold.plain import has_user_hooks, plain, stored, transposed_groups
from torchfast.fold.record import Record, Step, Value
from torchfast.ops import memory

# For each module that absorbs a BatchNorm: the BatchNorm's channel for each of its own, or None
# if they are the same.
Targets = dict[nn.Module, Tensor | None]

_OTHER_AXIS = "its axis is not the channel axis of {}"


def is_norm(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return True
    state = dict(chain(vars(module).items(), module._parameters.items(), module._buffers.items()))
    return all(isinstance(state.get(name), Tensor) for name in ("running_mean", "running_var"))


class Plan:
    """`banned` gives the reason for each module that must not change."""

    def __init__(
        self, record: Record, names: dict[nn.Module, str], banned: dict[nn.Module, str]
    ) -> None:
        self.norms: dict[nn.Module, probe.Norm] = {}
        self.into: dict[nn.Module, list[nn.Module]] = {}  # of each folded BatchNorm
        self.orders: dict[nn.Module, tuple[int, ...] | None] = {}  # of the axes of an output
        self.stays: dict[nn.Module, str] = {}
        self.after: dict[nn.Module, Affine] = {}  # what a module's output must absorb
        self.before: dict[nn.Module, Affine] = {}  # and its input
        self.altered: set[nn.Module] = set()  # modules whose own output is meant to change
        self._record, self._names, self._banned = record, names, banned
        self._removed: set[nn.Module] = set()  # BatchNorms that have become identities
        self._tied = _tied_modules(list(names))

        for module in filter(is_norm, names):
            self._attempt(self._recognise, module)
        in_order = [module for module in record.calls if module in self.norms]
        for module in in_order:
            self._attempt(self._fold_backwards, module)
        for module in reversed(in_order):
            if module in self.stays and self.norms[module].rest is None:
                self._attempt(self._fold_forwards, module)

    def _attempt(self, way: Callable[[nn.Module], None], module: nn.Module) -> None:
        try:
            way(module)
            self.stays.pop(module, None)
        except Stays as reason:
            if str(reason):
                self.stays[module] = "; ".join(filter(None, [self.stays.get(module), str(reason)]))

    def _objections(self, module: nn.Module) -> Iterator[str]:
        """Why a module's weights must stay as they are. Each reads on from its name."""
        calls = self._record.calls.get(module, [])
        if module in self._banned:
            yield self._banned[module]
        if module in self._tied:
            yield "has a weight that is tied to another"
        if module in self._record.read_directly:
            yield "has a weight that is also read directly"
        if not calls:
            yield "was not called"
        if any(len(call.inputs) != 1 or len(call.outputs) != 1 for call in calls):
            yield "is not called with one tensor, for one tensor"
        if not all(memory.is_plain(tensor) for tensor in all_tensors(module)):
            yield "has a weight that is not a plain tensor"

    def _recognise(self, module: Any) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise Stays("it is compiled by TorchScript")
        if any(x is None for x in stored(module, "running_mean", "running_var")):
            raise Stays("it has no running statistics")
        for objection in self._objections(module):
            raise Stays(f"it {objection}")
        if has_user_hooks(module):
            raise Stays("it has a hook, which would see changed values")
        if module.training:
            raise Stays("the model keeps it in training mode")
        ranks = {len(call.inputs[0].shape) for call in self._record.calls[module]}
        norms = {probe.as_norm(plain(module), rank) for rank in ranks}
        if len(norms) != 1 or (norm := norms.pop()) is None:
            raise Stays("it computes something other than a batch normalisation")
        self.orders[module] = self._order_to_restore(module)
        self.norms[module] = norm

    def _require_absorber(self, module: nn.Module) -> None:
        name = self._names[module]
        for objection in self._objections(module):
            raise Stays(f"{name} {objection}")
        if is_norm(module):
            if module not in self.norms or self.norms[module].rest:
                raise Stays(f"it follows {name}, which is not a plain normalisation")
        elif not probe.is_linear(twin := plain(module)) or "weight" in vars(twin):
            raise Stays(f"{name} is not linear in a stored weight, as if it standardised that")
        elif not twin.weight.is_floating_point():
            raise Stays(f"{name} has a weight of {twin.weight.dtype}")

    def _axis(self, call: Step) -> int:
        """The channel axis of a call's input and output."""
        module: Any = call.module
        if module in self.norms:
            return self.norms[module].axis
        return len(call.outputs[0].shape) - 1 - len(getattr(module, "kernel_size", ()))

    def _affine(self, norm: nn.Module) -> Affine:
        """What `norm` does, with what it has itself absorbed."""
        return Affine.of_norm(norm, self.norms[norm].eps).then(self.after.get(norm))

    def _fold_backwards(self, norm: nn.Module) -> None:
        calls, absorbers = self._record.calls[norm], {}
        for call in calls:
            for source in upstream(call.inputs[0], self._removed):
                if source is None or source.module is None:
                    raise Stays(_not_after_a_layer(source))
                absorbers[source.module] = self._record.calls[source.module]
        if norm in absorbers:
            raise Stays("it is applied to its own output")
        for module in absorbers:
            self._require_absorber(module)
        for module, its_calls in absorbers.items():
            for call in its_calls:
                self._require_sole_reader(norm, call, self._names[module])

        sources = [call for its_calls in absorbers.values() for call in its_calls]
        region = Region.after((call.outputs[0] for call in sources), self._removed)
        written = self.norms[norm].rest or any(call.outputs[0].memory.writes for call in calls)
        if written and any(len(value.readers) > 1 for value in region.values):
            raise Stays("its output is changed in place, and would alias an input that is reused")

        affine = self._affine(norm)
        for module, channels in self._channels_before(region, sources, calls).items():
            share = affine.pick(channels)
            self.after[module] = self.after[module].then(share) if module in self.after else share
        self._settle(norm, list(absorbers), region)
        self.altered.update(absorbers)

    def _require_sole_reader(self, norm: nn.Module, call: Step, name: str) -> None:
        region = Region.after(call.outputs, self._removed)
        others = [step for step in region.readers if step.module is not norm]
        if any(step.name == "a hook" for step in others):
            raise Stays(f"a hook would see the changed output of {name}")
        if any(step.in_place for step in others):
            raise Stays(f"the output of {name} is changed in place")
        if len(others) == len(region.readers):
            raise Stays(f"{name} is also called without it, or with another BatchNorm")
        if others:
            raise Stays(f"the output of {name} has another reader: {self._describe(others[0])}")
        if any(value.memory.escaped for value in region.values):
            raise Stays(f"the output of {name} is returned or kept")

    def _channels_before(self, region: Region, sources: list[Step], calls: list[Step]) -> Targets:
        axis, sizes = self._axis(calls[0]), {}
        for call in sources:
            sizes[call.module] = call.outputs[0].shape[self._axis(call)]
        modules: list[Any] = list(sizes)
        if not region.moves and all(self._axis(call) == axis for call in sources):
            return dict.fromkeys(modules)

        starts = torch.tensor([0, *sizes.values()], device="cpu").cumsum(0).tolist()
        first = dict(zip(modules, starts, strict=False))
        labels = region.labels({c.outputs[0]: (self._axis(c), first[c.module]) for c in sources})
        rows = torch.cat([by_channel(labels(call.inputs[0]), axis) for call in calls], dim=1)
        own = torch.arange(len(rows), device="cpu")[:, None].expand_as(rows)
        channel_of = torch.full((starts[-1],), FOREIGN, device="cpu").index_put_((rows,), own)
        if not torch.equal(channel_of[rows], own) or (channel_of == FOREIGN).any():
            raise Stays(_OTHER_AXIS.format(self._names[modules[0]]))
        return dict(zip(modules, channel_of.split(list(sizes.values())), strict=True))

    def _fold_forwards(self, norm: nn.Module) -> None:
        calls = self._record.calls[norm]
        region = Region.after((call.outputs[0] for call in calls), self._removed)
        readers: dict[Any, list[Step]] = defaultdict(list)
        for step in region.readers:
            readers[step.module].append(step)
        layers: list[Any] = [module for module in readers if isinstance(module, probe.LAYERS)]
        if not layers:
            raise Stays("")  # there is nothing to add to the first reason
        for step in region.readers:
            if step.module not in layers:
                raise Stays(f"its output has another reader: {self._describe(step)}")
        if any(value.memory.escaped for value in region.values):
            raise Stays("its output is returned or kept")
        for layer in layers:
            self._require_absorber(layer)
            if objection := _refuses_a_shift(layer):
                raise Stays(f"{self._names[layer]} {objection}")
            if len(readers[layer]) != len(self._record.calls[layer]):
                raise Stays(f"{self._names[layer]} is also called without it")
        for call in calls:
            own = Region.after(call.outputs, self._removed).readers
            last = max((step.time for step in own), default=0)
            if any(call.time < time < last for time in call.inputs[0].memory.writes):
                raise Stays("its input is changed in place while its output is still needed")

        labels = region.labels({call.outputs[0]: (self._axis(call), 0) for call in calls})
        targets = {}
        for layer, steps in readers.items():
            rows = torch.cat([by_channel(labels(s.inputs[0]), self._axis(s)) for s in steps], dim=1)
            if rows.numel() == 0 or (rows != rows[:, :1]).any():
                raise Stays(_OTHER_AXIS.format(self._names[layer]))
            targets[layer] = rows[:, 0]
        affine = self._affine(norm)
        for layer, channels in targets.items():
            self.before[layer] = affine.pick(channels).then(self.before.get(layer))
        self.after.pop(norm, None)
        self._settle(norm, layers, region)
        self.altered.add(norm)

    def _settle(self, norm: nn.Module, absorbers: list[nn.Module], region: Region) -> None:
        self.into[norm] = absorbers
        self.altered.update(step.module for step in region.moves if step.module)
        if self.norms[norm].rest is None:
            self._removed.add(norm)

    def _describe(self, step: Step) -> str:
        return self._names[step.module] if step.module else step.name

    def _order_to_restore(self, norm: nn.Module) -> tuple[int, ...] | None:
        """A BatchNorm lays out its output anew, and a later `view` may count on that."""
        calls = self._record.calls[norm]
        if all(_strides(call.inputs[0]) == _strides(call.outputs[0]) for call in calls):
            return None
        orders = {_axes_in_memory(call.outputs[0]) for call in calls}
        if len(orders) > 1:
            raise Stays("its calls lay out their outputs in different ways")
        return orders.pop()


def _strides(value: Value) -> list[int]:
    return [stride for size, stride in zip(value.shape, value.strides, strict=True) if size > 1]


def _axes_in_memory(value: Value) -> tuple[int, ...]:
    return tuple(sorted(range(len(value.shape)), key=lambda axis: -value.strides[axis]))


def _not_after_a_layer(source: Step | None) -> str:
    if source is None:
        return "its input is not computed by a layer"
    if source.in_place:
        return f"its input is changed in place first, by {source.name}"
    return f"{source.name} lies between it and any layer before it"


def _refuses_a_shift(layer: Any) -> str:
    """Why a shift of the input would not move every output alike."""
    if not probe.has_torchs_forward(layer):
        return "has a forward of its own, which may pad with zeros"
    if transposed_groups(layer):
        return "is transposed, which pads with zeros"
    if isinstance(layer, probe.CONVS) and layer.padding_mode == "zeros":
        amounts = {"valid": [], "same": [k - 1 for k in layer.kernel_size]}
        padding: Any = amounts[layer.padding] if isinstance(layer.padding, str) else layer.padding
        return "pads with zeros" * bool(torch.tensor(padding, device="cpu").any())
    return ""


def _tied_modules(modules: list[nn.Module]) -> set[nn.Module]:
    """Those that share a weight's memory with another module. A parametrization is part of its."""
    hosts = {
        part: module
        for module in modules
        if "parametrizations" in module._modules
        for part in module.get_submodule("parametrizations").modules()
    }
    owned = [
        (hosts.get(module, module), tensor)
        for module in modules
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None
    ]
    groups = memory.overlapping([tensor for _, tensor in owned])
    return {owned[position][0] for group in groups for position in group}
