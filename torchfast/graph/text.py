"""The text format of a graph: one assignment per line, in Python syntax. It is never executed.

graph(format=2, role='infer')
pt_input_0: float32[2, 3] = input('argument 0', device('cpu'))
t0: float32[2, 3] = aten.relu.default(pt_input_0)
t1: float32[3, 2] @ [1, 3] = aten.t.default(t0)
pt_output_0: float32[3, 2] = output(t1)
"""

import ast
import math
import operator
from collections.abc import Collection
from pathlib import Path
from typing import Any, get_args

import torch

from torchfast.common import _files
from torchfast.graph import limits
from torchfast.graph.internals import is_operator
from torchfast.graph.program import Graph, Instruction, Name, Role, Value

_FORMAT = 2
_LONGEST_REASON = 200  # in characters, since an error message may quote the file
_ENUMS = torch.dtype, torch.layout, torch.memory_format
_NUMBERS = {"inf": math.inf, "nan": math.nan}
_FILE_OPERATORS = {"from_file", "save"}
_PARSE_ERRORS = SyntaxError, ValueError, TypeError, OverflowError, RuntimeError, MemoryError


def to_text(graph: Graph) -> str:
    lines = [f"graph(format={_FORMAT if graph._has_strides else 1}, role={graph.role!r})", ""]
    for value in graph.inputs:
        layout = {} if value.strides is None else {"strides": value.strides}
        lines.append(
            _line(
                value.name,
                (value.dtype, value.shape),
                _call("input", (value.source, value.device), layout),
            )
        )
    lines.append("")
    for name, kind, op, args, kwargs, strides in graph._steps:
        if op is operator.getitem:
            right = f"{args[0].text}[{args[1]}]"
        else:
            right = _call("constant" if op is torch.tensor else str(op), args, kwargs)
        lines.append(_line(name, kind, right, strides))
    lines.append("")
    for value, result in zip(graph.outputs, graph._results, strict=True):
        args = (Name(result), value.source)[: 1 + bool(value.source)]
        lines.append(_line(value.name, (value.dtype, value.shape), _call("output", args, {})))
    return "\n".join([*lines, "end()", ""])


def _line(name: str, kind: Any, right: str, strides: tuple[int, ...] | None = None) -> str:
    if kind is None:
        return f"{name} = {right}"
    dtype, shape = kind
    layout = "" if strides is None else f" @ {list(strides)}"
    return f"{name}: {str(dtype).removeprefix('torch.')}{list(shape) or '[()]'}{layout} = {right}"


def _call(function: str, args: Any, kwargs: dict[str, Any]) -> str:
    named = [f"{key}={_literal(value)}" for key, value in kwargs.items()]
    return f"{function}({', '.join([*map(_literal, args), *named])})"


def _literal(value: Any) -> str:
    if isinstance(value, Name):
        return value.text
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, torch.device):
        return f"device('{value}')"
    if isinstance(value, complex):
        return f"complex({value.real}, {value.imag})"
    if isinstance(value, (float, *_ENUMS)):
        return str(value)
    if isinstance(value, int | str | None):
        return repr(value)
    raise ValueError(f"an operator takes a {type(value).__name__}, which a graph cannot hold")


def load(
    path: _files.PathLike,
    *,
    device: torch.device | str | None = None,
    libraries: Collection[str] = (),
) -> Graph:
    """Reads a graph file. The file is parsed, and none of it is run as Python.

        graph = load(export_graphs(model, images, directory="graphs")[0].path)
        outputs = graph(*graph.example_inputs())

    Args:
        path: A file that `export_graphs` or the backend "torchfast_export" wrote.
        device: If given, it replaces every device that the file names.
        libraries: The operator namespaces that the graph may call besides torch's own, such as
            "torchvision". Import them first.

    Returns:
        The `Graph`, which can be called.
    """
    path = Path(path).expanduser()
    lines = limits.read_lines(path)
    code = [i for i, line in enumerate(lines) if line.lstrip()[:1] not in (b"", b"#")]
    truncated = ValueError(f"{path} is truncated, or is not a torchfast graph")
    # A short file is parsed even without its end, since a faulty line makes the better message.
    is_long = sum(map(len, lines)) > limits.MAX_LINE_BYTES
    if not code or (is_long and not lines[code[-1]].lstrip().startswith(b"end(")):
        raise truncated
    reader = _Reader(
        device, {"aten", "prims", *([libraries] if isinstance(libraries, str) else libraries)}
    )
    for index in code:
        try:
            for statement in ast.parse(lines[index].decode(errors="replace").strip()).body:
                reader.read(statement)
        except _PARSE_ERRORS as error:
            reason = str(getattr(error, "msg", error)) or "it is nested too deeply"
            raise ValueError(f"{path}, line {index + 1}: {reason[:_LONGEST_REASON]}") from None
    if reader.graph is None:
        raise truncated
    return reader.graph


class _Reader:
    def __init__(self, device: torch.device | str | None, libraries: set[str]) -> None:
        self.graph: Graph | None = None
        self._device, self._libraries = device, libraries
        self._role: Any = None
        self._has_strides = True
        self._known: set[str] = set()
        self._inputs: list[Value] = []
        self._steps: list[Instruction] = []
        self._outputs: list[Value] = []
        self._results: list[str] = []

    def read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(ast.Call(ast.Name("graph")) as call) if not self._role:
                header = self._arguments(call)[1]
                self._has_strides = header.get("format") != 1
                if self._has_strides:
                    _files.require_format(header.get("format"), _FORMAT, "the graph")
                self._role = header.get("role")
                if self._role not in get_args(Role):
                    raise ValueError(f"the role {self._role!r} is unknown")
            case _ if not self._role or self.graph:
                raise ValueError(
                    "a torchfast graph must start with graph(...) and finish with end()"
                )
            case ast.Expr(ast.Call(ast.Name("end"))):
                ports = tuple(self._inputs), tuple(self._outputs)
                body = tuple(self._steps), tuple(self._results)
                self.graph = Graph(self._role, *ports, *body, self._has_strides)
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as right):
                self._assign(name, right, *self._annotation(annotation))
            case ast.Assign([ast.Name(name)], right):
                self._assign(name, right, None, None)
            case _:
                raise ValueError("a graph holds only assignments")

    def _annotation(self, node: ast.expr) -> tuple[Any, tuple[int, ...] | None]:
        """Reads `dtype[sizes]` or `dtype[sizes] @ [strides]`."""
        match node:
            case ast.Subscript(ast.Name(dtype), sizes):
                shape = self._value(sizes)
                return (_enum(dtype), tuple(shape if isinstance(shape, list) else [shape])), None
            case ast.BinOp(ast.Subscript() as left, ast.MatMult(), ast.List() as right):
                kind, strides = self._annotation(left)[0], tuple(self._value(right))
                if len(strides) != len(kind[1]) or any(
                    type(stride) is not int or stride < 0 for stride in strides
                ):
                    raise ValueError("the strides do not fit the shape")
                return kind, strides
        raise ValueError("the annotation must be a dtype with a shape, such as float32[2, 3]")

    def _assign(
        self, name: str, right: ast.expr, kind: Any, strides: tuple[int, ...] | None
    ) -> None:
        if name in self._known:
            raise ValueError(f"{name} is assigned twice")
        args, kwargs = self._arguments(right) if isinstance(right, ast.Call) else ((), {})
        match right:
            case ast.Call(ast.Name("input")) if kind and len(args) == 2:
                strides = tuple(kwargs["strides"]) if "strides" in kwargs else strides
                self._inputs.append(Value(name, kind[1], kind[0], str(args[0]), args[1], strides))
            case ast.Call(ast.Name("output")) if kind and args and isinstance(args[0], Name):
                self._outputs.append(Value(name, kind[1], kind[0], *args[1:2]))
                self._results.append(args[0].text)
                return
            case ast.Call(ast.Name("constant")):
                self._steps.append(Instruction(name, kind, torch.tensor, args, kwargs, strides))
            case ast.Call(ast.Attribute(ast.Attribute(ast.Name(library), op), overload)):
                self._steps.append(
                    Instruction(
                        name, kind, self._operator(library, op, overload), args, kwargs, strides
                    )
                )
            case ast.Subscript(ast.Name() as whole, ast.Constant(int(index))):
                self._steps.append(
                    Instruction(
                        name, kind, operator.getitem, (self._value(whole), index), {}, strides
                    )
                )
            case _:
                raise ValueError("the right side must be an input, output, constant or operator")
        self._known.add(name)

    def _operator(self, library: str, name: str, overload: str) -> Any:
        if library not in self._libraries:
            raise ValueError(
                f"{library}.{name} is not one of torch's operators; if you trust it, "
                f"import its library and pass libraries=[{library!r}]"
            )
        op = getattr(getattr(getattr(torch.ops, library), name, None), overload, None)
        if not is_operator(op) or name in _FILE_OPERATORS:
            raise ValueError(f"{library}.{name}.{overload} is not an operator that a graph can use")
        return op

    def _arguments(self, call: ast.Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
        kwargs = {str(keyword.arg): self._value(keyword.value) for keyword in call.keywords}
        return tuple(map(self._value, call.args)), kwargs

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in _NUMBERS or name in self._known:
                return _NUMBERS.get(name, Name(name))
            case ast.UnaryOp(ast.USub(), operand):
                return -self._value(operand)
            case ast.List(items) | ast.Tuple(items):
                return [self._value(item) for item in items]
            case ast.Attribute(ast.Name("torch"), name):
                return _enum(name)
            case ast.Call(ast.Name("device"), [ast.Constant(str(name))]):
                return torch.device(name if self._device is None else self._device)
            case ast.Call(ast.Name("complex"), [real, imaginary]):
                return complex(self._value(real), self._value(imaginary))
        raise ValueError(f"{ast.unparse(node)[:60]} is neither a literal nor an earlier value")


def _enum(name: str) -> Any:
    if not isinstance(value := vars(torch).get(name), _ENUMS):
        raise ValueError(f"torch.{name} is not a dtype, layout or memory format")
    return value
