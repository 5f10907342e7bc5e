"""The file of a graph: one assignment to a line, in Python's syntax. It is parsed, and never run.

graph(format=1, role='infer')
pt_input_0: float32[2, 3] = input('argument 0', device('cpu'))
t0: float32[2, 3] = aten.relu.default(pt_input_0)
pt_output_0: float32[2, 3] = output(t0)
"""

import ast
import math
import operator
from collections.abc import Collection
from pathlib import Path
from typing import Any, get_args

import torch

from torchfast import _files
from torchfast.graph.internals import is_operator
from torchfast.graph.program import Graph, Name, Role, Step, Value

_FORMAT = 1
_MAX_BYTES = 64 << 20
_ENUMS = torch.dtype, torch.layout, torch.memory_format
_NUMBERS = {"inf": math.inf, "nan": math.nan}
_USE_FILES = {"from_file", "save"}


def to_text(graph: Graph) -> str:
    lines = [f"graph(format={_FORMAT}, role={graph.role!r})", ""]
    for value in graph.inputs:
        strides = {} if value.strides is None else {"strides": value.strides}
        lines.append(
            _line(
                value.name,
                (value.dtype, value.shape),
                _call("input", (value.source, value.device), strides),
            )
        )
    lines.append("")
    for name, kind, op, args, kwargs in graph._steps:
        if op is operator.getitem:
            lines.append(_line(name, kind, f"{args[0].text}[{args[1]}]"))
        else:
            lines.append(
                _line(
                    name, kind, _call("constant" if op is torch.tensor else str(op), args, kwargs)
                )
            )
    lines.append("")
    for value, result in zip(graph.outputs, graph._results, strict=True):
        args = (Name(result), value.source)[: 1 + bool(value.source)]
        lines.append(_line(value.name, (value.dtype, value.shape), _call("output", args, {})))
    return "\n".join([*lines, "end()", ""])


def _line(name: str, kind: Any, right: str) -> str:
    if kind is None:
        return f"{name} = {right}"
    dtype, shape = kind
    return f"{name}: {str(dtype).removeprefix('torch.')}{list(shape) or '[()]'} = {right}"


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
    """Reads a graph. `device` replaces the devices that it names.

    It may use only aten's operators, and those of `libraries`, which you have imported.
    """
    path = Path(path).expanduser()
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is larger than {_MAX_BYTES >> 20} MiB, the limit for a graph")
    reader = _Reader(
        device, {"aten", "prims", *([libraries] if isinstance(libraries, str) else libraries)}
    )
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").split("\n"), 1):
        try:
            for statement in ast.parse(line.strip()).body:
                reader.read(statement)
        except (SyntaxError, ValueError, TypeError, RuntimeError, MemoryError) as error:
            raise ValueError(f"{path}, line {number}: {getattr(error, 'msg', error)}") from None
    if reader.graph is None:
        raise ValueError(f"{path} is truncated, or is no torchfast graph")
    return reader.graph


class _Reader:
    def __init__(self, device: torch.device | str | None, libraries: set[str]) -> None:
        self.graph: Graph | None = None
        self._device, self._libraries = device, libraries
        self._role: Any = None
        self._known: set[str] = set()
        self._inputs: list[Value] = []
        self._steps: list[Step] = []
        self._outputs: list[Value] = []
        self._results: list[str] = []

    def read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(ast.Call(ast.Name("graph")) as call) if not self._role:
                header = self._arguments(call)[1]
                _files.require_format(header.get("format"), _FORMAT, "the graph")
                self._role = header.get("role")
                if self._role not in get_args(Role):
                    raise ValueError(f"the role {self._role!r} is unknown")
            case _ if not self._role or self.graph:
                raise ValueError(
                    "this is no torchfast graph, which lies between graph(...) and end()"
                )
            case ast.Expr(ast.Call(ast.Name("end"))):
                ports = tuple(self._inputs), tuple(self._outputs)
                self.graph = Graph(self._role, *ports, tuple(self._steps), tuple(self._results))
            case ast.AnnAssign(
                ast.Name(name), ast.Subscript(ast.Name(dtype), sizes), ast.expr() as right
            ):
                shape = self._value(sizes)
                self._assign(
                    name,
                    (_enum(dtype), tuple(shape if isinstance(shape, list) else [shape])),
                    right,
                )
            case ast.Assign([ast.Name(name)], right):
                self._assign(name, None, right)
            case _:
                raise ValueError("a graph holds only assignments")

    def _assign(self, name: str, kind: Any, right: ast.expr) -> None:
        if name in self._known:
            raise ValueError(f"{name} is assigned twice")
        args, kwargs = self._arguments(right) if isinstance(right, ast.Call) else ((), {})
        match right:
            case ast.Call(ast.Name("input")) if kind and len(args) == 2:
                strides = tuple(kwargs["strides"]) if "strides" in kwargs else None
                self._inputs.append(Value(name, kind[1], kind[0], str(args[0]), args[1], strides))
            case ast.Call(ast.Name("output")) if kind and args and isinstance(args[0], Name):
                self._outputs.append(Value(name, kind[1], kind[0], *args[1:2]))
                self._results.append(args[0].text)
                return
            case ast.Call(ast.Name("constant")):
                self._steps.append(Step(name, kind, torch.tensor, args, kwargs))
            case ast.Call(ast.Attribute(ast.Attribute(ast.Name(library), op), overload)):
                self._steps.append(
                    Step(name, kind, self._operator(library, op, overload), args, kwargs)
                )
            case ast.Subscript(ast.Name() as whole, ast.Constant(int(index))):
                self._steps.append(
                    Step(name, kind, operator.getitem, (self._value(whole), index), {})
                )
            case _:
                raise ValueError("the right side is no input, output, constant or operator")
        self._known.add(name)

    def _operator(self, library: str, name: str, overload: str) -> Any:
        if library not in self._libraries:
            raise ValueError(
                f"{library}.{name} is not one of torch's operators; if you trust it, "
                f"import its library and pass libraries=[{library!r}]"
            )
        op = getattr(getattr(getattr(torch.ops, library), name, None), overload, None)
        if not is_operator(op) or name in _USE_FILES:
            raise ValueError(f"{library}.{name}.{overload} is no operator that a graph can use")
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
        raise ValueError(f"{ast.unparse(node)[:60]} is no literal and no earlier value")


def _enum(name: str) -> Any:
    if not isinstance(value := vars(torch).get(name), _ENUMS):
        raise ValueError(f"torch.{name} is no dtype, layout or memory format")
    return value
