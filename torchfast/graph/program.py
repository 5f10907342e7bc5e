"""A graph in memory, and its interpreter."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from torchfast.common._internals import schema_of, tree_map_only
from torchfast.common._running import Example
from torchfast.common._wrappers import named_modules, unwrap
from torchfast.graph import constants
from torchfast.ops.memory import overlaps_itself

Role = Literal["infer", "forward", "backward"]


@dataclass(frozen=True)
class Value:
    """An input or an output of a graph: its name, shape and dtype, and what it stands for."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    source: str = ""  # such as "conv.weight", "argument 0" or "gradient of conv.weight"
    device: torch.device | None = None  # files store the device and the strides only for inputs
    strides: tuple[int, ...] | None = None  # None if contiguous


@dataclass(frozen=True)
class Name:
    """An operator's argument in a graph that refers by name to an input or an earlier result."""

    text: str


class Instruction(NamedTuple):
    name: str
    kind: tuple[torch.dtype, tuple[int, ...]] | None  # None unless the result is one tensor
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    strides: tuple[int, ...] | None = None  # None if contiguous


@dataclass(frozen=True)
class Graph:
    """A graph of aten operators that runs without its model. `torchfast.graph.load` makes one.

    `inputs` and `outputs` describe its tensors as `Value`s. It has the model's side effects: in
    training mode, a BatchNorm updates its running statistics in place.

        graph = load(export_graphs(model, images, directory="graphs")[0].path)
        (output,) = graph(*graph.inputs_from(model, images))
    """

    role: Role
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    _steps: tuple[Instruction, ...] = field(repr=False)
    _results: tuple[str, ...] = field(repr=False)  # the name of the value behind each output
    _has_strides: bool = field(default=True, repr=False)  # False for format 1: no step strides

    @torch.no_grad()
    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Runs the graph, without autograd or autocast.

        Args:
            *tensors: One tensor for each of `inputs`, with its shape and dtype.

        Returns:
            A tuple with one tensor for each of `outputs`.
        """
        if len(tensors) != len(self.inputs):
            raise TypeError(f"the graph takes {len(self.inputs)} tensors, not {len(tensors)}")
        values = {v.name: _checked_input(t, v) for v, t in zip(self.inputs, tensors, strict=True)}
        last_use: dict[str, Instruction | None] = {}
        for step in self._steps:
            last_use |= dict.fromkeys(_names_in(step), step)
        last_use |= dict.fromkeys(self._results)
        allocated = _allocated(self._steps) if self._has_strides else set()
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            for step in self._steps:
                args, kwargs = tree_map_only(
                    Name, lambda n: values[n.text], (step.args, step.kwargs)
                )
                values[step.name] = step.op(*args, **kwargs)
                if step.name in allocated:
                    values[step.name] = _as_recorded(values[step.name], step)
                for name in _names_in(step):
                    if last_use[name] is step:
                        del values[name]
        return tuple(values[name] for name in self._results)

    def example_inputs(self, seed: int = 0) -> tuple[Tensor, ...]:
        """Makes up inputs with which the graph runs when the model is not at hand.

        Args:
            seed: The seed of the random values.

        Returns:
            One tensor for each of `inputs`. Floats are random, and vectors are positive because
            they may be variances. Integers are 0, which is a valid index, and booleans are True.
        """
        generator = torch.Generator().manual_seed(seed)

        def example(value: Value) -> Tensor:
            if not (value.dtype.is_floating_point or value.dtype.is_complex):
                return torch.full(value.shape, value.dtype == torch.bool)
            if len(value.shape) <= 1:
                return torch.rand(value.shape, generator=generator) + 0.5
            fan_in = 1 if " " in value.source or not value.source else math.prod(value.shape[1:])
            return torch.randn(value.shape, generator=generator) / math.sqrt(fan_in or 1)

        return tuple(example(value).to(value.device, value.dtype) for value in self.inputs)

    def inputs_from(
        self, model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None = None
    ) -> tuple[Tensor, ...]:
        """Collects the real inputs of an inference or forward graph.

        If the graph takes tensors from caches or globals, the model runs once to find them.

        Args:
            model: The model whose parameters and buffers are taken.
            args: A tensor, or a tuple of the model's positional arguments.
            kwargs: The model's keyword arguments.

        Returns:
            One tensor for each of `inputs`.
        """
        example = Example.of(args, kwargs)
        given = arguments_by_name(example) | tensors_by_name(model)
        unnamed = {
            value.source: (value.dtype, value.shape)
            for value in self.inputs
            if value.source.startswith(constants.PREFIX) and value.source not in given
        }
        if unnamed:
            given |= constants.find_constants(unwrap(model), example, unnamed, self.role != "infer")
        for value in self.inputs:
            if value.source not in given:
                raise ValueError(
                    f"{value.name} ({value.source}) is not in the model or its arguments"
                )
        return tuple(given[value.source] for value in self.inputs)


def arguments_by_name(example: Example) -> dict[str, Tensor]:
    """Returns the tensors among a call's arguments, by names such as "argument 0".

    They are in the order in which `example.map` visits them.
    """

    def named(name: str, value: Any) -> dict[str, Tensor]:
        if type(value) is dict:
            return {k: t for key in value for k, t in named(f"{name}.{key}", value[key]).items()}
        found: list[Any] = []
        Example((value,), {}).map(lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
        return {name + f".{i}" * (len(found) > 1): tensor for i, tensor in enumerate(found)}

    given = (*enumerate(example.args), *example.kwargs.items())
    return {k: t for key, value in given for k, t in named(f"argument {key}", value).items()}


def tensors_by_name(model: nn.Module) -> dict[str, Tensor]:
    """Returns the model's parameters, buffers and plain tensor attributes, by their dotted names.

    Tensors in an attribute that is a list or a tuple are included.
    """
    found = {}
    value: Any
    for module, (path, *_) in named_modules(model).items():
        for key, value in (module._parameters | module._buffers | vars(module)).items():
            name = f"{path}.{key}".lstrip(".")
            items = enumerate(value) if type(value) in (list, tuple) else ()
            for each, tensor in ((name, value), *((f"{name}.{i}", item) for i, item in items)):
                if isinstance(tensor, Tensor):
                    found[each] = tensor
    return found


def _names_in(step: Instruction) -> set[str]:
    names: set[str] = set()
    tree_map_only(Name, lambda name: names.add(name.text), (step.args, step.kwargs))
    return names


def _checked_input(tensor: Any, value: Value) -> Tensor:
    """Returns `tensor` with the strides of the graph input `value`, on which later views depend.

    Raises unless it is a tensor with that input's dtype and shape.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{value.name} must be a tensor, not {type(tensor).__name__}")
    if (tensor.dtype, tensor.shape) != (value.dtype, value.shape):
        raise ValueError(
            f"{value.name} must be {value.dtype} of {value.shape}, "
            f"not {tensor.dtype} of {tuple(tensor.shape)}"
        )
    return _with_strides(tensor, value.strides)


def _allocated(steps: tuple[Instruction, ...]) -> set[str]:
    """Returns the names of the graph's operations whose results are new tensors, not aliases.

    Only these need the traced strides restored, since a view inherits its layout.
    """
    names: set[str] = set()
    for step in steps:
        if step.op is operator.getitem:
            is_new = step.args[0].text in names
        else:
            returns = () if step.op is torch.tensor else schema_of(step.op).returns
            is_new = all(each.alias_info is None for each in returns)
        if is_new:
            names.add(step.name)
    return names


def _as_recorded(result: Any, step: Instruction) -> Any:
    """Gives a step's result the traced strides, since a kernel's layout varies with the device.

    Later steps depend on the traced strides: a `reshape` was recorded as a view, and a
    `contiguous()` that had no effect was not recorded at all.
    """
    is_dense = isinstance(result, Tensor) and result.layout == torch.strided
    if is_dense and step.kind and result.shape == step.kind[1]:  # A workspace's size may differ.
        return _with_strides(result, step.strides)
    return result


def _with_strides(tensor: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    if strides is None:
        return tensor.contiguous()
    if tensor.stride() == strides or overlaps_itself(
        torch.empty_strided(tensor.shape, strides, device="meta")
    ):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
