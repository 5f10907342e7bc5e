"""Converts a module's forward to a torch.fx graph, and an edited graph back to a forward.

A record shows what one run did, with the sizes of that run. Symbolic tracing keeps sizes symbolic,
and fails where a forward depends on them, so the new forward is valid for all inputs.
"""

import dis
import functools
import gc
import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchfast.common import _text
from torchfast.common._running import Example, state_restored
from torchfast.fold.merge.attributes import record_accesses
from torchfast.fold.merge.calls import observe_python_calls

_MAX_PATHS = 32
_FIXED_TYPES = (type(None), bool, str)  # arguments that choose a path, and so cannot stay symbolic
_SIZE_METHODS = {"size", "dim", "numel"}
# Each augmented assignment, and the method of a tensor that does the same.
IN_PLACE_METHODS: dict[Any, str] = {
    operator.iadd: "add_",
    operator.isub: "sub_",
    operator.imul: "mul_",
    operator.itruediv: "div_",
    operator.ifloordiv: "floor_divide_",
    operator.imod: "remainder_",
    operator.ipow: "pow_",
    operator.iand: "bitwise_and_",
    operator.ior: "bitwise_or_",
    operator.ixor: "bitwise_xor_",
}
_PROXY_ATTRIBUTES = {"root", "attr", "node", "tracer", "keys"}


class UntraceableError(Exception):
    """Raised when a forward cannot be rewritten. The message follows the words "its forward"."""


def arguments_of(module: nn.Module, example: Example) -> dict[str, Any]:
    """The arguments of a call by name, with the defaults, in the order of the graph's inputs."""
    bound = inspect.signature(module.forward).bind(*example.args, **example.kwargs)
    bound.apply_defaults()
    arguments = {}
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            arguments.update(value)
        elif kind is not inspect.Parameter.VAR_POSITIONAL:
            arguments[name] = value
        elif value:
            raise UntraceableError(f"takes its inputs as *{name}")
    return arguments


def fixed_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if isinstance(value, _FIXED_TYPES)}


def options_of(arguments: dict[str, Any]) -> str:
    """Returns a string of a call's argument names, and of its values that are None, bool or str.

    Tracing treats such values as constants, so calls with equal strings can share one fx graph.
    """
    return repr((list(arguments), fixed_arguments(arguments)))


def trace(
    module: nn.Module,
    inlined: Collection[nn.Module],
    arguments: dict[str, Any],
    proxy_class: type[fx.Proxy] | None = None,
    reads: dict[tuple[nn.Module, str], None] | None = None,
) -> fx.Graph:
    """The graph of `module.forward`. Submodules stay calls, unless they are `inlined`.

    A condition on a tensor or a size is tried both ways. It is harmless if both give the same
    graph, or if one of them only raises an error, as an `assert` does. With the default
    `proxy_class`, a statement such as `y[0] = 1` makes the forward untraceable. `reads` gets the
    attributes that the traced code reads, with their modules.
    """
    graphs, pending = {}, [list[bool]()]
    for _ in range(_MAX_PATHS):
        tracer = _Tracer(inlined, arguments, outcomes := pending.pop())
        tracer.proxy_class, tracer.reads = proxy_class or _Proxy, reads
        if graph := tracer.trace_path(module):
            graphs[_graph_signature(graph)] = graph
        taken = tracer.outcomes
        pending += [[*taken[:index], False] for index in range(len(outcomes), len(taken))]
        if not pending or len(graphs) > 1:
            break
    if pending or len(graphs) != 1:
        raise UntraceableError("takes a path that depends on the values or sizes of its input")
    return graphs.popitem()[1]


def depends_on_types(
    graph: fx.Graph, module: nn.Module, inlined: Collection[nn.Module], arguments: dict[str, Any]
) -> bool:
    """True if tracing gives another graph when `isinstance` treats the proxies as tensors."""
    # Identifies the calling frame. Holding the frame itself would keep its proxies alive.
    pending_isinstance: list[tuple[int, CodeType, int]] = []

    def note(name: str, frame: FrameType) -> None:
        is_torchs = str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "torchfast")
        if name == "isinstance" and (not is_torchs or frame.f_code is torch.is_tensor.__code__):
            pending_isinstance[:] = [(id(frame), frame.f_code, frame.f_lasti)]

    def class_of(proxy: fx.Proxy) -> type:
        """The proxy's `__class__`: Tensor for the traced code's `isinstance`, else its real type.

        torch's C++ code would crash on a proxy that claimed to be a Tensor.
        """
        caller = sys._getframe(1)
        is_pending = pending_isinstance == [(id(caller), caller.f_code, caller.f_lasti)]
        return Tensor if is_pending else type(proxy)

    tensor_like_proxy = type("TensorProxy", (AssignableProxy,), {"__class__": property(class_of)})
    try:
        with observe_python_calls(lambda frame: None, note):
            return _graph_signature(
                trace(module, inlined, arguments, tensor_like_proxy)
            ) != _graph_signature(graph)
    except UntraceableError:
        return True


def depends_on_mode(
    graph: fx.Graph,
    module: nn.Module,
    inlined: Collection[nn.Module],
    arguments: dict[str, Any],
    parts: Collection[nn.Module],
) -> bool:
    """True if tracing gives another graph when the submodules `parts` are in training mode."""
    with state_restored(module, buffer=lambda tensor: tensor):
        for part in parts:
            part.training = True
        try:
            return _graph_signature(
                trace(module, inlined, arguments, AssignableProxy)
            ) != _graph_signature(graph)
        except UntraceableError:
            return True


def is_identity(node: fx.Node, owner: nn.Module, example: Tensor) -> bool:
    """Whether a node that has returned its input on `example` does so for every input."""
    if node.op != "call_module":
        name = str(getattr(node.target, "__name__", node.target))
        return "dropout" in name or name in ("contiguous", "stochastic_depth", "drop_path")
    module = owner.get_submodule(str(node.target))
    if type(module) is nn.Identity:
        return True
    if len(node.args) != 1 or node.kwargs:
        return False
    try:
        graph = trace(module, set(module.modules()), arguments_of(module, Example((example,), {})))
    except UntraceableError:
        return False
    calls = (each for each in graph.nodes if each.op not in ("placeholder", "output"))
    return all(is_identity(each, module, example) for each in calls)


def _graph_signature(graph: fx.Graph) -> str:
    """Returns a signature that is equal for graphs that differ only in their node names."""
    numbers = {node: f"%{number}" for number, node in enumerate(graph.nodes)}
    return repr([(n.op, n.target, fx.map_arg((n.args, n.kwargs), numbers.get)) for n in numbers])


class _Proxy(fx.Proxy):
    """An fx proxy that records `a += b` and other augmented assignments as in-place operations.

    torch's proxy records `a = a + b`, which leaves aliases of `a` stale.
    """

    def _apply_in_place(self, other: Any, function: Callable[..., Any]) -> Any:
        return self.tracer.create_proxy("call_function", function, (self, other), {})


for _function in IN_PLACE_METHODS:
    _method = functools.partialmethod(_Proxy._apply_in_place, function=_function)
    setattr(_Proxy, f"__{_function.__name__}__", _method)


class AssignableProxy(_Proxy):
    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_method", "__setitem__", (self, index, value), {})


class _Tracer(fx.Tracer):
    """An fx tracer that follows one path through a `forward` that branches on traced values.

    The first such conditions evaluate to the booleans in `outcomes`, and all later ones to True.
    """

    proxy_buffer_attributes = True
    proxy_class: type[fx.Proxy] = _Proxy
    reads: dict[tuple[nn.Module, str], None] | None = None

    def __init__(
        self, inlined: Collection[nn.Module], arguments: dict[str, Any], outcomes: list[bool]
    ) -> None:
        super().__init__()
        self._inlined, self._arguments, self._given = inlined, arguments, outcomes
        self.outcomes: list[bool] = []
        self._last_conditions: dict[CodeType, int] = {}  # the offset in each function's bytecode
        self._proxies: list[weakref.ref[fx.Proxy]] = []

    def trace_path(self, module: nn.Module) -> fx.Graph | None:
        """Traces `module` along this tracer's choice of `if` branches, and returns the fx graph.

        Returns None if that path ends in the module's own `assert` or `raise`.
        """
        try:
            with state_restored(module, buffer=lambda tensor: tensor), torch.enable_grad():
                self._modes = _modes()
                graph = self.trace(module)
                if self._is_a_result_kept():
                    raise UntraceableError("keeps a tensor for later")
        except UntraceableError:
            raise
        except Exception as error:
            if self._is_a_failed_check(error):
                return None
            raise UntraceableError(f"cannot be traced ({_text.brief(error)})") from None
        _remove_checks(graph)
        return graph

    def _is_a_failed_check(self, error: Exception) -> bool:
        """True if `error` comes from the model's own `assert` or `raise` after a traced condition.

        Any other error may come from the tracer's proxies, on a path that real tensors can take.
        """
        place: Any = error.__traceback__
        while place.tb_next:
            place = place.tb_next
        code = place.tb_frame.f_code
        if (start := self._last_conditions.get(code)) is None:
            return False
        between = [i for i in dis.get_instructions(code) if start <= i.offset <= place.tb_lasti]
        tests_a_type = any(each.argval in ("isinstance", "is_tensor", "type") for each in between)
        return bool(between) and between[-1].opname == "RAISE_VARARGS" and not tests_a_type

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _modes() != self._modes:
            raise UntraceableError("sets autocast or the gradient mode, which a graph would lose")
        return super().create_node(*args, **kwargs)

    def _is_a_result_kept(self) -> bool:
        if any(proxy() is not None for proxy in self._proxies):
            gc.collect(0)  # an unreachable reference cycle may be all that keeps a proxy alive
        return any(proxy() is not None for proxy in self._proxies)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        fixed, forward = fixed_arguments(self._arguments), self.root.forward
        inputs = {name: self.create_proxy("placeholder", name, (), {}) for name in self._arguments}

        def call(root: nn.Module) -> Any:
            with record_accesses(() if self.reads is None else root.modules()) as accesses:
                output = forward(**inputs | fixed)
            if self.reads is not None:
                self.reads.update(accesses.reads)
            inputs.clear()
            return output

        return call, [self.root]

    def proxy(self, node: fx.Node) -> fx.Proxy:
        proxy = self.proxy_class(node, self)
        if node.op != "get_attr":  # torch's tracer itself keeps `get_attr` proxies alive
            self._proxies.append(weakref.ref(proxy))
        return proxy

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m not in self._inlined

    def to_bool(self, obj: fx.Proxy) -> bool:
        caller = sys._getframe(2)  # the caller of Proxy.__bool__
        self._last_conditions[caller.f_code] = caller.f_lasti
        position = len(self.outcomes)
        self.outcomes.append(self._given[position] if position < len(self._given) else True)
        return self.outcomes[-1]

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor) and a not in self.tensor_attrs and not self._is_stored(a):
            raise UntraceableError("makes a tensor of its own, which a graph would freeze")
        if isinstance(a, dict) and type(a) is not dict:
            raise UntraceableError(f"makes a {type(a).__name__}, which a graph turns into a dict")
        return super().create_arg(a)

    def _is_stored(self, tensor: Tensor) -> bool:
        return any(tensor is each for each in (*self.root.parameters(), *self.root.buffers()))


def _modes() -> tuple[bool, int]:
    """Whether gradients are on, and the number of open autocast blocks."""
    torch.autocast_increment_nesting()
    return torch.is_grad_enabled(), torch.autocast_decrement_nesting()


def _remove_checks(graph: fx.Graph) -> None:
    """Removes assertions and unused comparisons or size queries from an fx graph.

    As users of intermediate tensors, they would keep alive the layers that a merge replaces.
    """
    for node in reversed(graph.nodes):
        name = getattr(node.target, "__name__", node.target)
        is_operator = getattr(operator, name, None) is node.target
        writes = name in ("setitem", "delitem") or node.target in IN_PLACE_METHODS
        is_pure = (is_operator and not writes) or node.target in (getattr, torch._assert)
        if not node.users and (is_pure or (node.op == "call_method" and name in _SIZE_METHODS)):
            graph.erase_node(node)


def as_forward(module: nn.Module, graph: fx.Graph, arguments: dict[str, Any]) -> Callable[..., Any]:
    """Returns a forward that runs `graph`, and reads the attributes of `module` at each call.

    Assigning it to `module.forward` leaves the class, the other methods and the `state_dict` keys
    unchanged.
    """
    code = fx.Graph()
    owner = code.placeholder("module_")
    inputs = _declare_inputs(code, module, arguments)

    def attribute(path: list[str]) -> fx.Node:
        return functools.reduce(
            lambda node, key: code.call_function(getattr, (node, key)), path, owner
        )

    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op in ("get_attr", "call_module"):  # torch traces a graph again to unpickle it
            for name in _PROXY_ATTRIBUTES.intersection(node.target.split(".")):
                raise UntraceableError(f"uses a part named {name}, which torch.fx reserves")
        if node.op == "placeholder":
            copies[node] = inputs[node.target]
        elif node.op == "get_attr":
            copies[node] = attribute(node.target.split("."))
        elif node.op == "call_module":
            *path, name = node.target.split(".")
            copies[node] = code.call_method(name, (attribute(path), *args), kwargs)
        else:
            copies[node] = code.create_node(node.op, node.target, args, kwargs)
    return bind(code, module)


def bind(code: fx.Graph, *first_arguments: Any) -> Any:
    """Turns the fx graph `code` into a function, with `first_arguments` bound as by `partial`.

    The result unpickles without torchfast.
    """
    return functools.partial(fx.GraphModule({}, code).forward, *first_arguments)


def raising_function(message: str) -> Callable[[], None]:
    """Returns a function that raises RuntimeError(message), and unpickles without torchfast."""
    return functools.partial(torch._check, False, functools.partial(str, message))


def _ignores_keywords(forward: Callable[..., Any]) -> bool:
    """True if `forward` takes `**kwargs` and never reads them, so no keyword changes its path."""
    while isinstance(forward, functools.partial):
        forward = forward.func
    code = getattr(forward, "__code__", None)
    if code is None or not (name := inspect.getargs(code).varkw) or "locals" in code.co_names:
        return False
    used = (each.argval for each in dis.get_instructions(code))
    return not any(name in (each if isinstance(each, tuple) else (each,)) for each in used)


def _declare_inputs(
    code: fx.Graph, module: nn.Module, arguments: dict[str, Any]
) -> dict[str, fx.Node]:
    """Adds a placeholder to the fx graph `code` for each of `arguments`, and returns them by name.

    Also adds assertions that later calls take the traced code path, for example that they pass the
    same None, bool and str values.
    """
    parameters = inspect.signature(module.forward).parameters
    inputs: dict[str, fx.Node] = {}
    defaults: dict[str, Any] = {}
    for name in arguments:
        default = parameters[name].default if name in parameters else inspect.Parameter.empty
        if default is not inspect.Parameter.empty:
            if not isinstance(default, (*_FIXED_TYPES, int, float, tuple)):
                raise UntraceableError(f"has a default for {name} that a graph cannot hold")
            defaults[name] = default
        elif defaults:
            defaults[name] = None
        inputs[name] = code.placeholder(
            name, default_value=defaults.get(name, inspect.Parameter.empty)
        )
    if _ignores_keywords(module.forward):
        code.placeholder("**ignored_")
    fixed = fixed_arguments(arguments)
    for name, node in inputs.items():
        if name in fixed:
            holds, shown = code.call_function(operator.eq, (node, fixed[name])), repr(fixed[name])
        elif name in defaults and isinstance(defaults[name], _FIXED_TYPES):
            holds, shown = code.call_function(operator.is_not, (node, defaults[name])), "given"
        elif len(inputs) > 1:
            holds, shown = code.call_function(operator.is_not, (node, None)), "given"
        else:
            continue
        message = (
            f"this {type(module).__name__} was reparameterized for calls where {name} is {shown}; "
            "for other calls, pass the module in fuse_model's exclude="
        )
        code.call_function(torch._assert, (holds, message))
    return inputs
