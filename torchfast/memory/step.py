"""Runs one step of a training loop as a dry run:

optimizer.zero_grad()
with torch.autocast(...):
    loss = loss_of(model(batch))
loss.backward()
optimizer.step()
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchfast.common import _internals, _sharding
from torchfast.common._contents import all_tensors, require_initialised, sparse_tables
from torchfast.common._reach import owner_of, tensors_in
from torchfast.common._running import Example
from torchfast.common._wrappers import named_modules, unwrap
from torchfast.dry_run.functions import CpuFunctions
from torchfast.dry_run.on_cpu import CpuRun
from torchfast.dry_run.running import run_with_stand_ins, runnable, unsharded
from torchfast.dry_run.stand_ins import StandIns, packed_parameters, stored_tensors
from torchfast.dry_run.undo import Undo, gradients_kept
from torchfast.ema import ModelEMA
from torchfast.memory import internals, optimizers
from torchfast.memory.kernels import (
    CudaFunctions,
    allow_fast_attention,
    forbid_repacking_for_the_cpu,
)
from torchfast.memory.sharding import Precision, Sharding, param_dtypes, shard_of, units_of
from torchfast.memory.timeline import Timeline

_backward_past_modes = _internals.transparent(torch.autograd.backward)


class Options(NamedTuple):
    optimizers: list[Optimizer]
    ema: ModelEMA | bool
    autocast: torch.dtype | None
    device: str | None
    loss: Callable[[Any], Any] | None
    accumulates: bool
    shards: int | None
    mp_policy: Any
    has_buckets: bool


class Step:
    """The training or inference step whose memory `count_memory` counts; `run` simulates it.

    Attributes:
        device: "cpu" or "cuda", the kind of device whose kernels are assumed.
        units: The modules that FSDP2 shards, the model first, with their mixed-precision settings.
    """

    def __init__(self, model: Any, example: Example, options: Options) -> None:
        given = owner_of(model, example)
        require_initialised(given)
        if options.optimizers and sparse_tables(given):
            raise ValueError("count_memory cannot follow the gradients of a table with sparse=True")
        self.model, self.example, self.options = unsharded(model), example, options
        self.owner = owner_of(self.model, example)
        self.names = {module: each[0] for module, each in named_modules(self.owner).items()}
        self.parameters = dict(zip(given.parameters(), self.owner.parameters(), strict=True))
        optimized = (p for o in options.optimizers for g in o.param_groups for p in g["params"])
        if not all(parameter in self.parameters for parameter in optimized):
            raise ValueError(
                "the optimizer has parameters that are not the model's; "
                "count a function that calls all modules, or a module that holds them"
            )
        tensors = [*all_tensors(given), *tensors_in(example)]
        self.device = options.device or ("cpu" if not tensors or tensors[0].is_cpu else "cuda")
        sharded: Any = next(filter(_sharding.is_sharded, tensors), None)
        self.shards = options.shards or (None if sharded is None else sharded.device_mesh.shape[-1])
        self.units: dict[nn.Module, Precision] = {}
        if self.shards:
            given_names = {module: each[0] for module, each in named_modules(given).items()}
            chosen = units_of(unwrap(given), given_names, options.mp_policy)
            self.units = {m: chosen[name] for m, name in self.names.items() if name in chosen}
        elif options.mp_policy is not None:
            raise ValueError("mp_policy is FSDP2's mixed precision, so it needs shards=")
        self.averages = list(optimizers.averages_of(options.ema, unwrap(self.owner), self.device))
        self.not_followed = set[str]()
        if options.optimizers and any(map(internals.has_gradient_hooks, self.parameters)):
            self.not_followed.add("the parameters' gradient hooks, and any optimizer in those")
        if any(len(_sharding.shard_groups(tensor)) > 1 for tensor in tensors):
            self.not_followed.add("tensor parallelism; only the last axis of the mesh is counted")
        if any(internals.fsdp_policies(each)[1] for each in _sharding.fsdp_modules(given)):
            self.not_followed.add("FSDP2's offload; the shards and their state count as on the GPU")

    @property
    def has_fused_rnn(self) -> bool:
        return self.device == "cuda" and any(isinstance(m, nn.RNNBase) for m in self.names)

    def run(self, run: CpuRun) -> Timeline:
        replaced = {s.untyped_storage() for t in all_tensors(self.owner) for s in stored_tensors(t)}
        packed = [(name, t) for m, name in self.names.items() for t in packed_parameters(m)]

        def count(stand_ins: StandIns) -> Timeline:
            with torch.set_grad_enabled(bool(self.options.optimizers)), Undo() as undo:
                timeline = Timeline(run, undo, self.device, replaced)
                for name, tensor in packed:
                    timeline.reserve(tensor.nbytes, "weights", f"packed weights of {name}", name)
                _Pass(self, stand_ins, timeline).run()
            return timeline

        return run_with_stand_ins(self.owner, run, count, param_dtypes(self.units))


class _Pass:
    """Runs one training or inference step, and records its allocations in `timeline`.

    The model's tensors must already be replaced by their substitutes in `stand_ins`.
    """

    def __init__(self, step: Step, stand_ins: StandIns, timeline: Timeline) -> None:
        self._step, self._stand_ins, self._timeline = step, stand_ins, timeline
        # The dtypes of the shards, which under mixed precision are not those of the stand-ins.
        self._stored = {
            stand_in: tensor.dtype if stand_in.is_floating_point() else stand_in.dtype
            for tensor, stand_in in stand_ins.items()
        }
        self._example = step.example.map(stand_ins.of_input)
        self._functions = (CudaFunctions if step.device == "cuda" else CpuFunctions)(timeline.run)
        self._tensor_names: dict[Tensor, str] = {}  # of the stand-ins
        self._sharding = None
        if step.shards:
            self._sharding = Sharding(step.units, step.names, self._stored, step.shards, timeline)

    def run(self) -> None:
        step, timeline = self._step, self._timeline
        if step.device == "cpu":
            allow_fast_attention(step.owner)
        else:
            forbid_repacking_for_the_cpu(step.owner)
        timeline.scopes.watch(step.owner, step.names)
        self._add_what_is_always_there()
        with timeline:
            self._train() if step.options.optimizers else self._infer()
        timeline.advance("", "the end")

    def _add_what_is_always_there(self) -> None:
        step, timeline, shards = self._step, self._timeline, self._step.shards
        for module, path in step.names.items():
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is None or tensor in self._tensor_names:
                    continue
                name = self._tensor_names[tensor] = f"{path}.{key}".lstrip(".")
                for stored in stored_tensors(tensor):
                    if shards and key in module._parameters:
                        dtype = self._stored.get(stored, stored.dtype)
                        size = shard_of(stored, shards).numel() * dtype.itemsize
                        timeline.reserve(size, "weights", name, path)
                    else:
                        timeline.add(stored, "weights", name, path)
        for tensor in (stored for t in tensors_in(self._example) for stored in stored_tensors(t)):
            timeline.add(tensor, "activations", "an input", "")
        for name, tensor in step.averages:
            size = (shard_of(tensor, shards) if shards else tensor).nbytes
            timeline.reserve(size, "averages", f"average of {name}", name.rpartition(".")[0])
        if step.options.has_buckets and step.options.optimizers:
            size = sum(each.nbytes for each in step.parameters if each.requires_grad)
            timeline.reserve(size, "gradients", "DDP's buckets", "")

    def _forward(self, then: Callable[[Any], Any]) -> Any:
        self._timeline.phase, dtype = "forward", self._step.options.autocast
        model, example = self._step.model, self._example
        with self._functions, torch.autocast("cpu", dtype, enabled=dtype is not None):
            if self._sharding:
                example = Example(*self._sharding.begin_forward(*example))
            output = example.run(runnable(model))
            if self._sharding:
                self._sharding.end_forward()
            return then(output)

    def _infer(self) -> None:
        output, timeline = self._forward(lambda output: output), self._timeline
        for block in timeline.live_since(1):
            block.kind = "activations"
        for key in ("past_key_values", "cache_params"):
            for block in timeline.blocks_of(tensors_in(getattr(output, key, None))):
                block.kind = "kv_cache"

    def _forward_and_backward(self) -> None:
        timeline, first = self._timeline, len(self._timeline.moments)
        loss = self._forward(self._step.options.loss or _default_loss)
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            raise ValueError("the loss does not depend on any parameter that requires a gradient")
        for block in timeline.live_since(first):
            block.kind = "activations"
        timeline.phase = "backward"
        if self._sharding:
            self._sharding.begin_backward()
        try:
            with gradients_kept([loss], set(self._stand_ins.values())), self._functions:
                _backward_past_modes([loss], [torch.ones_like(loss)])
        finally:
            if self._sharding:
                self._sharding.end_backward()
        for weights, name in self._tensor_names.items():
            for block in timeline.blocks_of([] if weights.grad is None else [weights.grad]):
                block.kind, block.name = "gradients", f"gradient of {name}"

    def _train(self) -> None:
        step, timeline, names = self._step, self._timeline, self._tensor_names
        if step.options.accumulates:
            self._forward_and_backward()
            timeline.forget_since(1)
        self._forward_and_backward()
        timeline.phase, timeline.run.computes = "optimizer", False  # no size depends on its values
        stand_ins: dict[Tensor, Tensor] = {
            given: self._stand_ins[own] for given, own in step.parameters.items()
        }
        gradients = [each.grad for each in stand_ins.values() if each.grad is not None]
        for tensor in (*stand_ins.values(), *gradients):
            timeline.run.forget_values(stored_tensors(tensor))
        if self._sharding:
            with timeline.paused():
                shards = {whole: self._shard(whole) for whole in stand_ins.values()}
            names = {shard: names[whole] for whole, shard in shards.items()}
            stand_ins = {given: shards[whole] for given, whole in stand_ins.items()}
        guessed = timeline.run.guesses.guessed.copy()  # Adafactor reads norms, which set no size
        for optimizer in step.options.optimizers:
            optimizers.count_step(optimizer, stand_ins, names, timeline, step.device, step.shards)
        timeline.run.guesses.guessed = guessed

    def _shard(self, whole: Tensor) -> Tensor:
        """Returns a fake parameter shaped like one rank's FSDP2 shard of the parameter `whole`.

        The optimizer steps it. It has a fake gradient if `whole` got one. The memory of both has
        been recorded already.
        """
        assert self._sharding is not None
        shape, run = shard_of(whole, self._step.shards or 1), self._timeline.run
        shard = nn.Parameter(run.fake_like(shape, self._stored[whole]), whole.requires_grad)
        shard.grad = run.fake_like(shard) if whole in self._sharding.reduced else None
        return shard


def _default_loss(output: Any) -> Any:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return (
        sum(each.sum() for each in tensors_in(output) if each.requires_grad)
        if loss is None
        else loss
    )
