"""Records the dataflow of eager runs. The record holds no activations, so they are freed."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common._contents import all_tensors
from torchfast.common._internals import OperatorMode, operands, written_by
from torchfast.common._reach import tensors_in
from torchfast.common._running import Example, state_restored
from torchfast.fold.dropouts import is_marked
from torchfast.fold.plain import has_user_hooks, intercept_calls, is_computed, user_hooks
from torchfast.fold.probe import LAYERS, NORMS, is_deformable, is_exactly
from torchfast.ops.memory import is_plain

# "Moves": operators that only rearrange elements. flatten, reshape and eval dropout run as these.
_MOVES = {
    *("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach", "clone"),
    *("permute", "transpose", "t", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *("cat", "stack", "slice", "select", "split", "split_with_sizes", "unbind"),
}
# Operators that take only the shape and dtype of their tensor.
_SHAPE_ONLY = {f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn")} | {
    f"new_{name}" for name in ("empty", "zeros", "ones", "full")
}


def _has_storage(tensor: Tensor) -> bool:
    return is_plain(tensor) or (tensor.is_meta and type(tensor) in (Tensor, nn.Parameter))


@dataclass(eq=False)
class Memory:
    """What a recorded run knows about one tensor storage, which all views of the tensor share.

    It notes the in-place writes, the owning module, and whether the storage outlived the run.
    """

    writes: list[int] = field(default_factory=list)  # the times of in-place changes
    escaped: bool = False  # the storage outlived the run: the model returned or kept it
    owner: nn.Module | None = None  # the module whose weight is stored here
    first: "Value | None" = None
    values: "list[Value]" = field(default_factory=list)


@dataclass(eq=False)
class Value:
    """A tensor in a recorded run: its metadata, the operation that made it and those that read it.

    Each in-place write makes a new Value.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    memory: Memory
    source: "RecordedStep | None" = None
    readers: "list[RecordedStep]" = field(default_factory=list)
    is_constant: bool = False  # true for a weight, or a value computed from weights alone
    tensor: Tensor | None = None  # kept only for a weight


@dataclass(eq=False)
class ModuleCall:
    """One call of a module. Two calls of the same module compare unequal."""

    module: nn.Module


@dataclass(eq=False)
class RecordedStep:
    """One event of a recorded run: an operator, a hook, or a call of a layer or BatchNorm."""

    name: str
    time: int
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    module: nn.Module | None = None  # set if the step is a module's call
    call: Any = None  # for an aten operator, (operator, args, kwargs) with Values for tensors
    is_move: bool = False
    in_place: bool = False
    scope: tuple[ModuleCall, ...] = ()  # the enclosing module calls, the outermost first


class Record(OperatorMode):
    """A dispatch mode that records which operations a model runs, and the tensors between them.

    Each call of a module in `leaf_modules` counts as one operation, and if `model` is a copy, a run
    that uses the weights of its `original` raises. With `follow_modules`, it also notes the module
    calls around each operation, and which parameters and buffers were read.
    """

    def __init__(
        self,
        model: nn.Module,
        leaf_modules: Collection[nn.Module],
        original: nn.Module | None,
        follow_modules: bool = False,
    ) -> None:
        super().__init__()
        self.steps: list[RecordedStep] = []
        self.tensors_read: set[tuple[nn.Module, str]] = set()
        self._follows_modules = follow_modules
        self._scope: tuple[ModuleCall, ...] = ()
        # The calls of each leaf module. The keys are in the order of first use.
        self.calls: dict[nn.Module, list[RecordedStep]] = defaultdict(list)
        self.read_directly: set[nn.Module] = set()
        self._model, self._leaf_modules = model, leaf_modules
        # The operators inside torch's own layers and BatchNorms need not be recorded.
        self._torch_layers = {
            m for m in leaf_modules if is_exactly(m, (*LAYERS, *NORMS)) and not is_computed(m)
        }
        self._time = 0
        self._open_calls: list[RecordedStep] = []
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._memories = weakref.WeakKeyDictionary[torch.UntypedStorage, Memory]()
        self._original = original
        if original is not None:
            self._set_weight_owner(original, all_tensors(original))

    def run(
        self,
        example: Example,
        function: Callable[..., Any] | None = None,
        has_gradients: bool = False,
    ) -> Any:
        """Records one run of the model, or of a `function` that uses its modules."""
        with (
            state_restored(self._model),
            torch.inference_mode(False),
            torch.set_grad_enabled(has_gradients),
            ExitStack() as s,
        ):
            example = example.map(Tensor.clone)
            for tensor in tensors_in(example):
                self._define(tensor, None)
            for handle in self._register_hooks():
                s.callback(handle.remove)
            with self:
                output = example.run(function or self._model)
            self._find_escapes(output)
            if self._follows_modules:
                self._find_tensors_read()
        return output

    def _register_hooks(self) -> Iterator[Any]:
        for module in self._model.modules():
            if isinstance(module, torch.jit.ScriptModule):  # it does not support hooks
                continue
            before, after = user_hooks(module)
            if before or after:
                yield module.register_forward_hook(
                    partial(self._record_hook_reads, after), with_kwargs=True
                )
            if before:
                yield module.register_forward_pre_hook(
                    partial(self._record_hook_reads, False), prepend=True, with_kwargs=True
                )
            if module in self._leaf_modules:
                self._set_weight_owner(module, all_tensors(module))
            if module in self._torch_layers and not has_user_hooks(module):
                # `state_restored` undoes this.
                intercept_calls(module, partial(self._call_torch_layer, module))
            elif module in self._leaf_modules:
                # The call includes the hooks that compute its weight, but not the user's.
                yield module.register_forward_pre_hook(
                    self._enter, prepend=not before, with_kwargs=True
                )
                yield module.register_forward_hook(self._leave, prepend=True)
            if self._follows_modules and module not in self._torch_layers:
                yield module.register_forward_pre_hook(self._enter_scope)
                yield module.register_forward_hook(
                    self._leave_scope, prepend=True, always_call=True
                )

    def _call_torch_layer(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Records a torch layer's call as one step, in half the time that hooks would take."""
        self._enter(module, args, kwargs)
        with self.paused():
            output = module.forward(*args, **kwargs)
        self._leave(module, args, output)
        return output

    def _enter_scope(self, module: nn.Module, args: Any) -> None:
        self._scope = (*self._scope, ModuleCall(module))

    def _leave_scope(self, module: nn.Module, args: Any, output: Any) -> None:
        self._scope = self._scope[:-1]

    def _find_tensors_read(self) -> None:
        seen = {id(value.tensor) for _, value in self._values.values()}
        for module in self._model.modules():
            tensors = (*module._parameters.items(), *module._buffers.items())
            self.tensors_read |= {(module, name) for name, tensor in tensors if id(tensor) in seen}

    def _set_weight_owner(self, module: nn.Module, tensors: Iterable[object]) -> None:
        for tensor in tensors:
            if isinstance(tensor, Tensor):
                self._memory(tensor).owner = module

    def _find_escapes(self, output: Any) -> None:
        returned = {self._memory(tensor) for tensor in tensors_in(output)}
        kept = (memory.first for memory in self._memories.values() if memory not in returned)
        if any(value and value.source and value.source.module for value in kept):
            gc.collect(0)  # an unreachable reference cycle may be all that keeps the tensor alive
        for memory in self._memories.values():
            memory.escaped = True

    def _memory(self, tensor: Tensor) -> Memory:
        if not _has_storage(tensor):
            return Memory(escaped=True)
        storage = tensor.untyped_storage()
        return self._memories.get(storage) or self._memories.setdefault(storage, Memory())

    def _define(self, tensor: Tensor, source: RecordedStep | None) -> Value:
        plain = _has_storage(tensor)
        layout = (tuple(tensor.shape), tensor.stride()) if plain else ((), ())
        value = Value(*layout, tensor.dtype, self._memory(tensor), source)
        value.memory.values.append(value)
        value.memory.first = value.memory.first or value
        self._values[id(tensor)] = weakref.ref(tensor), value
        return value

    def _known_value(self, tensor: Tensor) -> Value | None:
        known = self._values.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def value_of(self, tensor: Tensor) -> Value:
        if known := self._known_value(tensor):
            return known
        value = self._define(tensor, None)
        first = value.memory.first
        if first and first is not value:  # a view that no operator made
            first.readers.append(RecordedStep("an alias", self._time, [first]))
        if _has_storage(tensor) and (first is None or first is value or first.tensor is not None):
            value.is_constant, value.tensor = True, tensor
        return value

    def _step(self, name: str, tensors: list[Tensor], **details: Any) -> RecordedStep:
        self._time += 1
        step = RecordedStep(
            name, self._time, list(map(self.value_of, tensors)), scope=self._scope, **details
        )
        self.steps.append(step)
        for value in step.inputs:
            owner = value.memory.owner
            if owner is self._original is not None:
                raise ValueError(
                    "a copy of the model still uses the weights of the original, for example "
                    "through a global variable or a closure; access them through self instead"
                )
            if owner is not None and all(call.module is not owner for call in self._open_calls):
                self.read_directly.add(owner)
            # An operator inside a leaf module's call is not an extra reader of that call's input.
            if step.module is not None or not (
                self._open_calls and value in self._open_calls[-1].inputs
            ):
                value.readers.append(step)
        return step

    def _record_hook_reads(self, with_output: bool, module: Any, *seen: Any) -> None:
        outside, self._open_calls = self._open_calls, []
        name = "a dropout that is switched on" if is_marked(module) else "a hook"
        self._step(name, list(tensors_in(seen if with_output else seen[:2])))
        self._open_calls = outside

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = (
            operands(*args, *kwargs.values())
            if module in self._torch_layers
            else list(tensors_in((args, kwargs)))
        )
        call = self._step(type(module).__name__, inputs, module=module)
        self._open_calls.append(call)
        is_torchs = type(module).__module__.startswith("torch.nn") or is_deformable(module)
        if len(args) + len(kwargs) == 1 or is_torchs:
            self.calls[module].append(call)
        else:  # a probe cannot tell what further arguments do
            self.calls[module].append(RecordedStep(call.name, call.time, []))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self._open_calls.pop()
        self._set_weight_owner(module, map(vars(module).get, ("weight", "bias")))
        if isinstance(output, Tensor):
            inner = self._known_value(output)
            readers = [step for step in inner.readers if step.time > call.time] if inner else []
            call.outputs.append(self._define(output, call))
            call.outputs[0].readers += readers  # a subclass's forward may read its own result
            call.outputs[0].memory.first = call.outputs[0]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        if self._open_calls and self._open_calls[-1].module in self._torch_layers:
            return op(*args, **kwargs)
        if name in _SHAPE_ONLY:
            self._define(result := op(*args, **kwargs), None)
            return result
        written = written_by(op, args, kwargs)
        step = self._step(name, operands(*args, *kwargs.values()), in_place=bool(written))
        if op.namespace == "aten" and "out" not in kwargs:
            named = {key: self._with_values(value) for key, value in kwargs.items()}
            step.call = op, tuple(map(self._with_values, args)), named
            step.is_move = name in _MOVES and not written and not op.name().endswith(".dtype")
        result = op(*args, **kwargs)
        redefined = [self._define(tensor, step) for tensor in written]
        for value in redefined:
            value.memory.writes.append(step.time)
        step.outputs = [self._define(tensor, step) for tensor in operands(result)]
        if step.call and step.inputs and all(value.is_constant for value in step.inputs):
            is_random = torch.Tag.nondeterministic_seeded in op.tags
            for value in step.outputs:
                value.is_constant = not (written or is_random)
        return result

    def steps_leading_to(self, result: Any) -> list[RecordedStep]:
        """The steps that wrote to a tensor or led to `result`, in the order in which they ran."""
        needed = set(map(self.value_of, tensors_in(result)))
        steps = []
        for step in reversed(self.steps):
            if step.in_place or not needed.isdisjoint(step.outputs):
                steps.append(step)
                needed.update(step.inputs)
        return steps[::-1]

    def _with_values(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._with_values(each) for each in argument]
        return self.value_of(argument) if isinstance(argument, Tensor) else argument
