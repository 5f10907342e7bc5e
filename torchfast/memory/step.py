"""Runs one step of a training loop on hollow tensors:

optimizer.zero_grad()
with torch.autocast(...):
    loss = loss_of(model(batch))
loss.backward()
optimizer.step()
"""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchfast.common import _internals, _sharding
from torchfast.common._caches import caches_restored
from torchfast.common._contents import all_tensors, require_initialised, sparse_tables
from torchfast.common._reach import owner_of, tensors_in
from torchfast.common._running import Example, collector_paused, state_restored
from torchfast.common._wrappers import named_modules, unwrap
from torchfast.ema import ModelEMA
from torchfast.flops.count import unsharded, watch_modules
from torchfast.flops.ledger import Ledger
from torchfast.flops.undo import Undo, gradients_kept
from torchfast.memory import optimizers
from torchfast.memory.hollow import CPU, Hollow, is_small
from torchfast.memory.internals import import_compiler
from torchfast.memory.kernels import DeviceFunctions, allow_fast_attention
from torchfast.memory.sharding import Sharding, shard_of, unit_names
from torchfast.memory.timeline import Timeline

_backward_past_modes = _internals.transparent(torch.autograd.backward)


class Options(NamedTuple):
    optimizer: Optimizer | None
    ema: ModelEMA | bool
    autocast: torch.dtype | None
    device: str | None
    loss: Callable[[Any], Any] | None
    accumulates: bool
    shards: int | None
    has_buckets: bool


class Step:
    """`device` is the kind of device whose kernels are assumed."""

    def __init__(self, model: Any, example: Example, options: Options) -> None:
        self._given = owner_of(model, example)
        require_initialised(self._given)
        if options.optimizer is not None and sparse_tables(self._given):
            raise ValueError("count_memory cannot follow the gradients of a table with sparse=True")
        self._given_parameters = list(self._given.parameters())
        self._model, self._example, self._options = unsharded(model), example, options
        self._owner = owner_of(self._model, example)
        self._names = {module: each[0] for module, each in named_modules(self._owner).items()}
        tensors = [*all_tensors(self._given), *tensors_in(example)]
        self.device = options.device or ("cpu" if not tensors or tensors[0].is_cpu else "cuda")
        sharded: Any = next(filter(_sharding.is_sharded, tensors), None)
        self._shards = (
            options.shards or (sharded is not None and sharded.device_mesh.shape[-1]) or None
        )
        self._hollow, self._ledger = Hollow(), Ledger()
        self._sharding: Sharding | None = None
        self._stand_ins: dict[Tensor, Tensor] = {}
        self._tensor_names: dict[Tensor, str] = {}  # of the stand-ins

    @property
    def has_fused_rnn(self) -> bool:
        """oneDNN fuses only the LSTM, and cuDNN every kind."""
        kind = nn.LSTM if self.device == "cpu" else nn.RNNBase
        return any(isinstance(module, kind) for module in self._names)

    def run(self) -> Timeline:
        import_compiler()
        with caches_restored(self._owner, self._hollow.owns, self._hollow.is_any_alive):
            try:
                self._run()
            finally:
                self._stand_ins.clear()
                self._tensor_names.clear()
                self._sharding = None
        if self._hollow.spoil_survivors():
            warnings.warn(
                "a hook or a cache outside the model has kept a tensor of the count, which has no "
                "values; clear it before the next real run",
                stacklevel=4,
            )
        return self._timeline

    def _run(self) -> None:
        options = self._options
        with ExitStack() as stack:
            for context in (
                collector_paused(),
                torch.inference_mode(False),
                torch.device(CPU) if torch.get_default_device() != CPU else ExitStack(),
            ):
                stack.enter_context(context)
            stack.enter_context(torch.set_grad_enabled(options.optimizer is not None))
            originals = list(self._owner.parameters())
            stack.enter_context(state_restored(self._owner, self._stand_in, self._stand_in))
            self._timeline = Timeline(
                self._hollow, stack.enter_context(Undo()), self._ledger, self.device
            )
            if self.device == "cpu":
                allow_fast_attention(self._owner)
            watch_modules(self._ledger, self._owner, self._names)
            example = self._example.map(self._argument)
            self._add_what_is_always_there(example, originals)
            stack.enter_context(self._timeline)
            if options.optimizer is None:
                self._infer(example)
            else:
                self._train(example, options.optimizer, originals)
            self._timeline.advance("", "the end")

    def _stand_in(self, tensor: Tensor) -> Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise ValueError(
                f"count_memory takes dense tensors, and not {tensor.layout} {tensor.dtype}"
            )
        if is_small(tensor) and not (tensor.is_meta or is_parameter):
            made = tensor.detach().to(CPU, copy=True)
        else:
            made = self._hollow.like(tensor)
        made = (
            nn.Parameter(made, tensor.requires_grad)
            if is_parameter
            else made.requires_grad_(tensor.requires_grad)
        )
        self._stand_ins[tensor] = made
        return made

    def _argument(self, tensor: Tensor) -> Tensor:
        return self._stand_ins[tensor] if tensor in self._stand_ins else self._stand_in(tensor)

    def _add_what_is_always_there(self, example: Example, originals: list[nn.Parameter]) -> None:
        timeline, shards = self._timeline, self._shards
        for module, path in self._names.items():
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and tensor not in self._tensor_names:
                    name = self._tensor_names[tensor] = f"{path}.{key}".lstrip(".")
                    if shards and key in module._parameters:
                        timeline.reserve(shard_of(tensor, shards).nbytes, "weights", name, path)
                    else:
                        timeline.add(tensor, "weights", name, path)
        for tensor in tensors_in(example):
            timeline.add(tensor, "activations", "an input", "")
        for name, tensor in optimizers.averages_of(
            self._options.ema, unwrap(self._owner), originals, self.device
        ):
            size = (shard_of(tensor, shards) if shards else tensor).nbytes
            timeline.reserve(size, "averages", f"average of {name}", name.rpartition(".")[0])
        if self._options.has_buckets and self._options.optimizer is not None:
            size = sum(each.nbytes for each in originals if each.requires_grad)
            timeline.reserve(size, "gradients", "DDP's buckets", "")
        if shards:
            given = {module: each[0] for module, each in named_modules(self._given).items()}
            chosen = unit_names(unwrap(self._given), given)
            units = {module: name for module, name in self._names.items() if name in chosen}
            self._sharding = Sharding(self._owner, units, shards, timeline)

    def _forward(self, example: Example, then: Callable[[Any], Any]) -> Any:
        self._timeline.phase, dtype = "forward", self._options.autocast
        model = unwrap(self._model) if isinstance(self._model, nn.Module) else self._model
        with (
            DeviceFunctions(self.device, self._hollow),
            torch.autocast("cpu", dtype, enabled=dtype is not None),
        ):
            if self._sharding:
                self._sharding.begin_forward()
            output = example.run(model)
            if self._sharding:
                self._sharding.end_forward()
            return then(output)

    def _infer(self, example: Example) -> None:
        output, timeline = self._forward(example, lambda output: output), self._timeline
        for block in timeline.live_since(1):
            block.kind = "activations"
        for key in ("past_key_values", "cache_params"):
            for block in timeline.blocks_of(tensors_in(getattr(output, key, None))):
                block.kind = "kv_cache"

    def _forward_and_backward(self, example: Example) -> None:
        timeline, first = self._timeline, len(self._timeline.moments)
        loss = self._forward(example, self._options.loss or _default_loss)
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            raise ValueError("the loss does not depend on any parameter that requires a gradient")
        for block in timeline.live_since(first):
            block.kind = "activations"
        timeline.phase = "backward"
        if self._sharding:
            self._sharding.begin_backward()
        own = set(self._stand_ins.values())
        with gradients_kept([loss], own), DeviceFunctions(self.device, self._hollow):
            _backward_past_modes([loss], [torch.ones_like(loss)])
        if self._sharding:
            self._sharding.end_backward()
        for weights, name in self._tensor_names.items():
            for block in timeline.blocks_of([] if weights.grad is None else [weights.grad]):
                block.kind, block.name = "gradients", f"gradient of {name}"

    def _train(self, example: Example, optimizer: Optimizer, originals: list[nn.Parameter]) -> None:
        timeline = self._timeline
        stand_ins: dict[Tensor, Tensor] = {
            given: self._stand_ins[own]
            for given, own in zip(self._given_parameters, originals, strict=True)
        }
        if not all(p in stand_ins for group in optimizer.param_groups for p in group["params"]):
            raise ValueError(
                "the optimizer has parameters that are not the model's; "
                "count a function that calls all modules, or a module that holds them"
            )
        if self._options.accumulates:
            self._forward_and_backward(example)
            timeline.forget_since(1)
        self._forward_and_backward(example)
        timeline.phase, names = "optimizer", self._tensor_names
        if self._sharding and self._shards:
            with timeline.paused():
                shards = {
                    whole: self._shard(whole, whole in self._sharding.reduced)
                    for whole in stand_ins.values()
                }
            names = {shard: names[whole] for whole, shard in shards.items()}
            stand_ins = {given: shards[whole] for given, whole in stand_ins.items()}
        optimizers.count_step(optimizer, stand_ins, names, timeline, self.device)

    def _shard(self, whole: Tensor, has_gradient: bool) -> Tensor:
        """The timeline has its memory already."""
        shape = shard_of(whole, self._shards or 1)
        shard = nn.Parameter(self._hollow.like(shape), whole.requires_grad)
        shard.grad = self._hollow.like(shape) if has_gradient else None
        return shard


def _default_loss(output: Any) -> Any:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return (
        sum(each.sum() for each in tensors_in(output) if each.requires_grad)
        if loss is None
        else loss
    )
