"""Traces one run of a model, with its backward pass, on fake tensors."""

import operator
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from torchfast.common import _attention, _text
from torchfast.common._caches import caches_restored
from torchfast.common._contents import all_tensors
from torchfast.common._internals import transparent
from torchfast.common._reach import tensors_in
from torchfast.common._running import Example, state_restored
from torchfast.common._wrappers import unwrap
from torchfast.graph.constants import constant_name
from torchfast.graph.internals import fake_mode, is_operator, storage_id
from torchfast.graph.program import (
    arguments_by_name,
    tensors_by_name,
)

_LARGEST_LITERAL = 64
_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parent))
aten = torch.ops.aten
_RNNS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
_SET_DATA = vars(Tensor.__base__)["data"].__set__
_ALIASES = aten.detach.default, aten.alias.default


class Trace(NamedTuple):
    sources: dict[fx.Node, str]  # the inputs
    state: list[fx.Node]  # the inputs that are parameters and buffers
    steps: list[fx.Node]
    outputs: list[fx.Node]
    seeds: dict[fx.Node, int]  # the gradient of each output that has one, and that output's index
    gradients: dict[fx.Node, fx.Node]  # the gradient of each input that gets one


def trace_run(model: nn.Module, example: Example, training: bool) -> Trace:
    from torch.fx.experimental.proxy_tensor import make_fx

    model = unwrap(model)
    names = {id(tensor): name for name, tensor in reversed(tensors_by_name(model).items())}
    arguments = arguments_by_name(example)
    state, given = all_tensors(model), list(arguments.values())
    sources = [names[id(t)] for t in state] + list(arguments)
    indices: list[int] = []

    def run(*_: Tensor) -> Any:
        supply = iter(fakes[len(state) :])
        with _TraceCorrections(), _without_fast_path():
            outputs = list(tensors_in(example.map(lambda _: next(supply)).run(model)))
        indices.extend(i for i, output in enumerate(outputs) if training and output.requires_grad)
        roots, wanted = [outputs[i] for i in indices], [t for t in leaves if t.requires_grad]
        seeds = [torch.empty(root.shape, dtype=root.dtype, device=root.device) for root in roots]
        found: Iterator[Any] = iter([None] * len(wanted))
        if roots and wanted:
            device = roots[0].device.type.replace("meta", "cpu")
            with torch.autocast(device, enabled=False), _TraceCorrections():  # for checkpoints
                found = iter(
                    transparent(torch.autograd.grad)(roots, wanted, seeds, allow_unused=True)
                )
        return [*outputs, *seeds, *(next(found) if x.requires_grad else None for x in leaves)]

    with torch.inference_mode(False), torch.set_grad_enabled(training):
        with (mode := fake_mode()):
            leaves = [_fake(tensor, training) for tensor in (*state, *given)]
            fakes = [
                x if t.is_leaf else x.clone() for x, t in zip(leaves, (*state, *given), strict=True)
            ]
        fake_of = dict(zip(map(id, state), fakes, strict=False))
        with (
            state_restored(model, lambda t: fake_of[id(t)], lambda t: fake_of[id(t)]),
            _errors_with_source_line(),
            caches_restored(model, lambda tensor: getattr(tensor, "fake_mode", None) is mode),
            mode,
        ):
            for module in () if training else model.modules():
                module.training = False
            for module in model.modules():
                if module._parameters:  # `state_restored` takes the attribute away again.
                    vars(module)["_apply"] = partial(_convert, module)
            traced = make_fx(run)(*fakes)

    inputs = dict(zip(traced.graph.find_nodes(op="placeholder"), sources, strict=True))
    placeholders = list(inputs)
    inputs |= _lift_constants(traced, names)
    _remove_redundant_nodes(traced.graph)
    flat: Any = traced.graph.output_node().args[0]
    count = len(flat) - len(indices) - len(leaves)
    if count == 0:
        raise ValueError("cannot capture the model: it returns no tensor")
    gradients = {
        of: node for of, node in zip(placeholders, flat[-len(leaves) :], strict=False) if node
    }
    steps = [node for node in traced.graph.nodes if node.op == "call_function"]
    seeds = dict(zip(flat[count:], indices, strict=False))
    return Trace(inputs, placeholders[: len(state)], steps, list(flat[:count]), seeds, gradients)


def _fake(tensor: Tensor, training: bool) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError("cannot capture the model: it takes a sparse or nested tensor")
    dense = (
        torch.empty_like(tensor, device="meta").stride()
        if 0 in tensor.stride()
        else tensor.stride()
    )
    made = torch.empty_strided(tensor.shape, dense, dtype=tensor.dtype, device=tensor.device)
    return made.requires_grad_(training and tensor.requires_grad)


def _convert(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """Replaces `Module._apply` during a trace, so that a `module.to` without effect is allowed.

    torch's own version swaps each fake parameter even if the conversion leaves it unchanged.
    """
    for child in module.children() if recurse else ():
        child._apply(fn)
    for name, parameter in module._parameters.items():
        if parameter is not None and not _is_same_data(parameter, fn(parameter)):
            raise ValueError(
                f"it converts {type(module).__name__}.{name}; convert the model before the export"
            )
    for name, buffer in module._buffers.items():
        if buffer is not None:
            module._buffers[name] = fn(buffer)
    return module


def _is_same_data(a: Tensor, b: Tensor) -> bool:
    first, second = (
        (storage_id(t), t.storage_offset(), t.shape, t.stride(), t.dtype) for t in (a, b)
    )
    return first == second


class _TraceCorrections(TorchFunctionMode):
    """A function mode that adjusts torch calls while a model is traced on fake tensors.

    It refuses an assignment that changes `.data`, and runs RNNs without cuDNN and oneDNN. On the
    meta device it uses a fused attention kernel, as torch's fallback saves all the scores.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return transparent(func)(*args, **kwargs)
        if func is F.scaled_dot_product_attention and (*args, kwargs.get("query"))[0].is_meta:
            return _attention.fused(*args, **kwargs, always_groups=True)
        if func == _SET_DATA:
            if _is_same_data(*args):
                return None
            raise ValueError("a graph cannot hold an assignment to .data; use copy_ under no_grad")
        with ExitStack() as stack:
            backend: Any  # Their RNN kernels use workspaces whose size is known only in a real run.
            for backend in (torch.backends.mkldnn, torch.backends.cudnn) if func in _RNNS else ():
                stack.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False
            return func(*args, **kwargs)


@contextmanager
def _without_fast_path() -> Iterator[None]:
    """Turns off the fast path of torch's transformer layers, which reads the values of a mask."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


@contextmanager
def _errors_with_source_line() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            f
            for f in frames
            if not f.filename.startswith((*_LIBRARIES, "<"))
            and not f.filename.endswith("contextlib.py")
        ]
        place = (own or [f for f in frames if f.name == "forward"] or frames)[-1]
        needs_values = type(error).__name__.startswith(("DataDependent", "DynamicOutputShape"))
        why = "it depends on a tensor's values" if needs_values else _text.brief(error)
        raise ValueError(
            f"cannot capture the model at {place.filename}:{place.lineno}, `{place.line}`: {why}. "
            'torch.compile(model, backend="torchfast_export") exports the parts around such a place'
        ) from error


def _lift_constants(traced: fx.GraphModule, names: dict[int, str]) -> dict[fx.Node, str]:
    """Turns the small tensor literals of a traced graph into `torch.tensor(...)` calls.

    Returns the node and a name for each other constant tensor, which becomes a graph input. `names`
    maps the `id` of each of the model's tensors to its name.
    """
    lifted: dict[int, fx.Node] = {}
    for node in traced.graph.find_nodes(op="get_attr"):
        tensor = operator.attrgetter(node.target)(traced)
        if not isinstance(tensor, Tensor):
            user, kind = next(iter(node.users)).target, type(tensor).__name__
            raise ValueError(f"cannot capture the model: {user} takes a {kind}")
        is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        if is_literal and tensor.numel() <= _LARGEST_LITERAL and 0 not in tensor.shape[:-1]:
            node.op, node.target, node.args = "call_function", torch.tensor, (tensor.tolist(),)
            node.kwargs = {"dtype": tensor.dtype, "device": tensor.device}
        elif (first := lifted.setdefault(id(tensor), node)) is not node:
            node.replace_all_uses_with(first)
        node.meta["val"] = tensor
    return {node: names.get(key) or constant_name(node.meta["val"]) for key, node in lifted.items()}


def _remove_redundant_nodes(graph: fx.Graph) -> None:
    """Removes autograd's aliases and profiler markers. Raises on any node but an operator."""
    steps: list[Any] = [node for node in graph.nodes if node.op == "call_function"]
    reshaped = {n.args[0] for n in steps if torch.Tag.inplace_view in getattr(n.target, "tags", ())}
    for node in reversed(steps):
        if node.target in _ALIASES and reshaped.isdisjoint((node, node.args[0])):
            node.replace_all_uses_with(node.args[0])
        is_removable = (
            node.target in (*_ALIASES, operator.getitem)
            or getattr(node.target, "namespace", "") == "profiler"
        )
        if is_removable and not node.users:
            graph.erase_node(node)
        elif not (is_operator(node.target) or node.target in (operator.getitem, torch.tensor)):
            raise ValueError(
                f"cannot capture the model: {node.target} is not a dispatcher operator"
            )
