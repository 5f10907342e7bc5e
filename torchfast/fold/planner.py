"""Decides from a recorded run which layers absorb each BatchNorm, or why it cannot be folded."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchfast.common._contents import all_tensors
from torchfast.fold import probe, short_axes
from torchfast.fold.affine import Affine
from torchfast.fold.channels import (
    UNLABELLED,
    FoldRefusedError,
    Region,
    averaged_axes,
    by_channel,
    is_move,
    is_sum,
    upstream,
)
from torchfast.fold.plain import has_user_hooks, plain, stored, transposed_groups
from torchfast.fold.record import Record, RecordedStep, Value
from torchfast.ops import memory

_SPLITS = {"split", "split_with_sizes", "slice", "select", "unbind"}
_ONLY_ALL = 'only reparameterize="all" may change'
_OTHER_AXIS = "its axis is not the channel axis of {}"


def is_norm(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return True
    state = dict(chain(vars(module).items(), module._parameters.items(), module._buffers.items()))
    return all(isinstance(state.get(name), Tensor) for name in ("running_mean", "running_var"))


def norms_to_read(record: Record) -> dict[nn.Module, probe.Norm]:
    """Returns the BatchNorms of a recorded run that may be merged with the layers around them.

    These are torch's own classes in eval mode, each mapped to its eps and channel axis. A merge
    does not change a BatchNorm's tensors, so they may be shared or read elsewhere.
    """
    found = {}
    for module, calls in record.calls.items():
        is_simple = all(len(call.inputs) == len(call.outputs) == 1 for call in calls)
        is_frozen = probe.is_exactly(module, probe.NORMS) and not module.training
        if is_simple and is_frozen and stored(module, "running_mean")[0] is not None:
            found[module] = probe.Norm(vars(module)["eps"])
    return found


class Plan:
    """Says which layers absorb each BatchNorm, and the scale and shift that each layer gets.

    `excluded` gives the reason for each module that must not change. With `reparameterize`, a
    BatchNorm also crosses averages and sums, and may cover only some of a layer's channels. Only
    "all" may change a BatchNorm's output, since code outside `forward` may read that value.
    """

    def __init__(
        self,
        record: Record,
        names: dict[nn.Module, str],
        excluded: dict[nn.Module, str],
        reparameterize: bool | Literal["all"] = False,
    ) -> None:
        self.norms: dict[nn.Module, probe.Norm] = {}
        self.into: dict[nn.Module, list[nn.Module]] = {}  # the layers that absorb each BatchNorm
        self.orders: dict[nn.Module, tuple[int, ...] | None] = {}  # each output's axis order
        self.reasons: dict[nn.Module, str] = {}
        self.after: dict[nn.Module, Affine] = {}  # the scale and shift of a module's output
        self.before: dict[nn.Module, Affine] = {}  # the scale and shift of its input
        self.altered: set[nn.Module] = set()  # modules whose own output is meant to change
        self._record, self._names, self._excluded = record, names, excluded
        self._is_extended, self._folds_all = bool(reparameterize), reparameterize == "all"
        self._removed: set[nn.Module] = set()  # BatchNorms that have become identities
        self._tied = _tied_modules(list(names))

        for module in filter(is_norm, names):
            self._attempt(self._recognise, module)
        in_order = [module for module in record.calls if module in self.norms]
        for module in in_order:
            self._attempt(self._fold_backwards, module)
        for module in reversed(in_order):
            if module in self.reasons and self.norms[module].rest is None:
                self._attempt(self._fold_forwards, module)

    def _attempt(self, attempt: Callable[[nn.Module], None], module: nn.Module) -> None:
        try:
            attempt(module)
            self.reasons.pop(module, None)
        except FoldRefusedError as reason:
            if str(reason):
                self.reasons[module] = "; ".join(
                    filter(None, [self.reasons.get(module), str(reason)])
                )

    def _refusal_reasons(self, module: nn.Module) -> Iterator[str]:
        """Yields each reason why a module's weights must not change, such as "was not called".

        Each is worded to follow the module's name in a message.
        """
        calls = self._record.calls.get(module, [])
        if module in self._excluded:
            yield self._excluded[module]
        if module in self._tied:
            yield "has a weight that is tied to another"
        if module in self._record.read_directly and not calls:
            yield "is not called: an operator uses its tensors, as in an exported program"
        if module in self._record.read_directly:
            yield "has a weight that is also read directly"
        if not calls:
            yield "was not called"
        is_single = all(len(call.inputs) == len(call.outputs) == 1 for call in calls)
        if not (is_single or probe.is_deformable(module)):
            yield "does not take exactly one tensor and return one tensor"
        if not all(memory.is_plain(tensor) for tensor in all_tensors(module)):
            yield "has a weight that is not a plain tensor"

    def _recognise(self, module: Any) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise FoldRefusedError("it is compiled by TorchScript")
        if any(x is None for x in stored(module, "running_mean", "running_var")):
            raise FoldRefusedError("it has no running statistics")
        for reason in self._refusal_reasons(module):
            raise FoldRefusedError(f"it {reason}")
        if has_user_hooks(module):
            raise FoldRefusedError("it has a hook, which would see changed values")
        if module.training:
            raise FoldRefusedError("the model keeps it in training mode")
        ranks = {len(call.inputs[0].shape) for call in self._record.calls[module]}
        norms = {probe.as_norm(plain(module), rank) for rank in ranks}
        if len(norms) != 1 or (norm := norms.pop()) is None:
            raise FoldRefusedError("it computes something other than a batch normalisation")
        self.orders[module] = self._order_to_restore(module)
        self.norms[module] = norm

    def _require_can_absorb(self, module: nn.Module) -> None:
        name = self._names[module]
        for reason in self._refusal_reasons(module):
            raise FoldRefusedError(f"{name} {reason}")
        if is_norm(module):
            if module not in self.norms or self.norms[module].rest:
                raise FoldRefusedError(f"it follows {name}, which is not a plain normalisation")
        elif not probe.is_linear(copied := plain(module)) or "weight" in vars(copied):
            raise FoldRefusedError(
                f"{name} is not linear in a stored weight; it may use a standardised one"
            )
        elif not copied.weight.is_floating_point():
            raise FoldRefusedError(f"{name} has a weight of {copied.weight.dtype}")

    def _axis(self, call: RecordedStep) -> int:
        """The channel axis of a call's input and output."""
        module: Any = call.module
        if module in self.norms:
            return self.norms[module].axis
        return len(call.outputs[0].shape) - 1 - len(getattr(module, "kernel_size", ()))

    def _affine(self, norm: nn.Module) -> Affine:
        """Returns a BatchNorm's scale and shift, composed with later BatchNorms folded into it."""
        return Affine.of_norm(norm, self.norms[norm].eps).then(self.after.get(norm))

    def _passes(self, step: RecordedStep) -> bool:
        if step.module:
            return step.module in self._removed
        return is_move(step) or (self._is_extended and averaged_axes(step) is not None)

    def _passes_upstream(self, step: RecordedStep) -> bool:
        return self._passes(step) or (self._is_extended and is_sum(step))

    def _fold_backwards(self, norm: nn.Module) -> None:
        calls, absorbers, between = self._record.calls[norm], {}, set()
        for call in calls:
            sources, steps = upstream(call.inputs[0], self._passes_upstream)
            between |= steps
            for source in sources:
                if source is None or source.module is None:
                    raise FoldRefusedError(self._reason_for_missing_layer(call, source))
                absorbers[source.module] = self._record.calls[source.module]
        if norm in absorbers:
            raise FoldRefusedError("it is applied to its own output")
        for module in absorbers:
            self._require_can_absorb(module)

        def passes(step: RecordedStep) -> bool:
            return step in between or self._passes(step)

        layer_calls = [call for its_calls in absorbers.values() for call in its_calls]
        region = Region.after((call.outputs[0] for call in layer_calls), passes)
        is_split = self._is_extended and any(step.name in _SPLITS for step in between)
        for call in layer_calls:
            self._require_sole_reader(norm, call, Region.after(call.outputs, passes), is_split)
        written = self.norms[norm].rest or any(call.outputs[0].memory.writes for call in calls)
        is_reused = len(calls) > 1 if is_split else any(len(v.readers) > 1 for v in region.values)
        if written and is_reused:
            raise FoldRefusedError(
                "its output is changed in place, and would alias an input that is reused"
            )

        shares = self._shares_of(norm, region, layer_calls, is_split)
        for earlier in (*absorbers, *(step.module for step in between)):
            if earlier in self.norms and not self._folds_all:
                raise FoldRefusedError(f"{_ONLY_ALL} the output of {self._names[earlier]}")
        for module, share in shares.items():
            self.after[module] = self.after[module].then(share) if module in self.after else share
        if is_split:  # a slice is contiguous in a batch of one, but not in a larger batch
            self.orders[norm] = _axes_in_memory(calls[0].outputs[0])
        self._record_fold(norm, list(absorbers), region)
        self.altered.update(absorbers)

    def _reason_for_missing_layer(self, call: RecordedStep, source: RecordedStep | None) -> str:
        if source is None:
            return "its input is not computed by a layer"
        siblings = [s for s in call.inputs[0].readers if isinstance(s.module, probe.LAYERS)]
        if siblings:
            return f"it is a branch without a layer, beside {self._describe(siblings[0])}"
        if source.name in ("add_", "sub_", "mul_", "div_", "copy_"):
            return f"its input is changed in place first, by {source.name}"
        return f"{source.name} lies between it and any layer before it"

    def _require_sole_reader(
        self, norm: nn.Module, call: RecordedStep, region: Region, is_split: bool
    ) -> None:
        """Raises unless only the BatchNorm `norm` reads the output of the recorded layer `call`.

        `region` holds that output and the tensors derived from it, such as views. If the output is
        split (`is_split`), other readers are allowed here, and `_shares_of` checks their channels.
        """
        name = self._describe(call)
        others = [step for step in region.readers if step.module is not norm]
        if not is_split and any(step.name == "a hook" for step in others):
            raise FoldRefusedError(f"a hook would see the changed output of {name}")
        if not is_split and any(step.in_place for step in others):
            raise FoldRefusedError(f"the output of {name} is changed in place")
        if len(others) == len(region.readers):
            raise FoldRefusedError(f"{name} is also called without it, or with another BatchNorm")
        if others and not is_split:
            raise FoldRefusedError(
                f"the output of {name} has another reader: {self._describe(others[0])}"
            )
        if any(value.memory.escaped for value in region.values):
            raise FoldRefusedError(f"the output of {name} is returned or kept")

    def _shares_of(
        self, norm: nn.Module, region: Region, layer_calls: list[RecordedStep], is_split: bool
    ) -> dict[nn.Module, Affine]:
        """Returns the scale and shift that each layer before the BatchNorm `norm` must absorb.

        `region` holds the operations between `layer_calls` and `norm`, and `is_split` allows `norm`
        to cover only some of a layer's channels. Raises if the channels do not line up, or if
        another operation reads a channel that would change.
        """
        calls, affine = self._record.calls[norm], self._affine(norm)
        axis = self._axis(calls[0])
        layers: dict[Any, list[RecordedStep]] = defaultdict(list)
        for call in layer_calls:
            layers[call.module].append(call)
        if not region.passed and all(self._axis(call) == axis for call in layer_calls):
            return dict.fromkeys(layers, affine)

        def rows_of(labels: Callable[[Value], Tensor]) -> Tensor:
            return torch.cat([by_channel(labels(call.inputs[0]), axis) for call in calls], dim=1)

        def seeds(numbers: dict[Any, Tensor]) -> dict[Value, tuple[int, Tensor]]:
            return {c.outputs[0]: (self._axis(c), numbers[m]) for m in numbers for c in layers[m]}

        shares, own_channels = {}, {}
        for layer, (call, *_) in layers.items():
            own = own_channels[layer] = torch.arange(
                call.outputs[0].shape[self._axis(call)], device="cpu"
            )
            labels = region.labels(seeds({layer: own}), _either_label)
            channel_of = _matching_channels(rows_of(labels), len(own))
            if channel_of is None or not (is_split or (channel_of != UNLABELLED).all()):
                raise FoldRefusedError(_OTHER_AXIS.format(self._names[layer]))
            for step in (step for step in region.readers if step.module is not norm):
                seen = torch.cat([labels(value).flatten() for value in step.inputs]).long()
                # An input that is empty on this example may hold any channel on another.
                is_empty = any(0 in value.shape for value in step.inputs)
                if is_empty or (channel_of[seen[seen != UNLABELLED]] != UNLABELLED).any():
                    name, reader = self._names[layer], self._describe(step)
                    raise FoldRefusedError(f"the output of {name} has another reader: {reader}")
            self._require_any_length(region, labels)
            shares[layer] = affine.pick(channel_of)
        if not any(map(is_sum, region.passed)):
            return shares

        # The shift goes to the first term of each sum, and must arrive exactly once.
        shifted = {}
        for layer, own in own_channels.items():
            arriving = rows_of(region.labels(seeds({layer: own}), _label_of_first_term))
            shifted[layer] = torch.isin(own, arriving)
        if (rows_of(region.labels(seeds(shifted), _count_shifts, unlabelled=0)) != 1).any():
            raise FoldRefusedError("a layer before it is added more than once")
        return {layer: share.shifting(shifted[layer]) for layer, share in shares.items()}

    def _fold_forwards(self, norm: nn.Module) -> None:
        calls = self._record.calls[norm]
        region = Region.after((call.outputs[0] for call in calls), self._passes)
        readers: dict[Any, list[RecordedStep]] = defaultdict(list)
        for step in region.readers:
            readers[step.module].append(step)
        layers: list[Any] = [module for module in readers if isinstance(module, probe.LAYERS)]
        if not layers:
            raise FoldRefusedError("")  # there is nothing to add to the first reason
        for step in region.readers:
            if step.module not in layers:
                raise FoldRefusedError(f"its output has another reader: {self._describe(step)}")
        if any(value.memory.escaped for value in region.values):
            raise FoldRefusedError("its output is returned or kept")
        for layer in layers:
            self._require_can_absorb(layer)
            if reason := _input_shift_refusal(layer):
                raise FoldRefusedError(f"{self._names[layer]} {reason}")
            if len(readers[layer]) != len(self._record.calls[layer]):
                raise FoldRefusedError(f"{self._names[layer]} is also called without it")
        for call in calls:
            own = Region.after(call.outputs, self._passes).readers
            last = max((step.time for step in own), default=0)
            if any(call.time < time < last for time in call.inputs[0].memory.writes):
                raise FoldRefusedError(
                    "its input is changed in place while its output is still needed"
                )

        affine = self._affine(norm)
        numbers = torch.arange(len(affine.mean), device="cpu")
        labels = region.labels({call.outputs[0]: (self._axis(call), numbers) for call in calls})
        targets = {}
        for layer, steps in readers.items():
            rows = torch.cat([by_channel(labels(s.inputs[0]), self._axis(s)) for s in steps], dim=1)
            if rows.numel() == 0 or (rows != rows[:, :1]).any():
                raise FoldRefusedError(_OTHER_AXIS.format(self._names[layer]))
            targets[layer] = rows[:, 0]
        self._require_any_length(region, labels)
        if not self._folds_all:
            raise FoldRefusedError(f"{_ONLY_ALL} its output, by folding it into the next layer")
        for layer, channels in targets.items():
            self.before[layer] = affine.pick(channels).then(self.before.get(layer))
        self.after.pop(norm, None)
        self._record_fold(norm, layers, region)
        self.altered.add(norm)

    def _require_any_length(self, region: Region, labels: Callable[[Value], Tensor]) -> None:
        if reason := short_axes.singleton_dim_ambiguity(region, labels):
            raise FoldRefusedError(reason)

    def _record_fold(self, norm: nn.Module, absorbers: list[nn.Module], region: Region) -> None:
        self.into[norm] = absorbers
        self.altered.update(step.module for step in region.passed if step.module)
        if self.norms[norm].rest is None:
            self._removed.add(norm)

    def _describe(self, step: RecordedStep) -> str:
        return self._names[step.module] if step.module else step.name

    def _order_to_restore(self, norm: nn.Module) -> tuple[int, ...] | None:
        """Returns the axis order in memory of a BatchNorm's output, or None if as in its input.

        A later `view` may depend on that order, so the BatchNorm's replacement must produce it.
        """
        calls = self._record.calls[norm]
        if all(_strides(call.inputs[0]) == _strides(call.outputs[0]) for call in calls):
            return None
        orders = {_axes_in_memory(call.outputs[0]) for call in calls}
        if len(orders) > 1:
            raise FoldRefusedError("its calls return outputs with different memory layouts")
        return orders.pop()


def _strides(value: Value) -> list[int]:
    return [stride for size, stride in zip(value.shape, value.strides, strict=True) if size > 1]


def _axes_in_memory(value: Value) -> tuple[int, ...]:
    return tuple(sorted(range(len(value.shape)), key=lambda axis: -value.strides[axis]))


def _matching_channels(rows: Tensor, channels: int) -> Tensor | None:
    """Returns, for each of a layer's `channels`, the BatchNorm channel that it reaches, or -1.

    Row i of `rows` lists the layer channels that reach BatchNorm channel i. Returns None if one
    layer channel reaches several.
    """
    numbers = torch.arange(len(rows), device="cpu")[:, None].expand_as(rows)[rows != UNLABELLED]
    labels = rows[rows != UNLABELLED]
    row_of = torch.full((channels,), UNLABELLED, device="cpu").index_put_((labels,), numbers)
    return row_of if torch.equal(row_of[labels], numbers) else None


def _either_label(step: RecordedStep, first: Tensor, second: Tensor) -> Tensor:
    if ((first != second) & (first != UNLABELLED) & (second != UNLABELLED)).any():
        raise FoldRefusedError("different channels of a layer before it are added")
    return first.maximum(second)


def _label_of_first_term(step: RecordedStep, first: Tensor, second: Tensor) -> Tensor:
    return first


def _count_shifts(step: RecordedStep, first: Tensor, second: Tensor) -> Tensor:
    return first + 2 * second  # a shifted second term may be scaled, so it must not count as 1


def _input_shift_refusal(layer: Any) -> str:
    """Returns why the layer's bias cannot absorb a shift of its input, or "" if it can."""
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
    """The modules whose tensors share memory. A parametrization's tensors count as its layer's."""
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
