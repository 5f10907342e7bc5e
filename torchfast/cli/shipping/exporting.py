"""Writes a model as a .pt2 or .onnx file, and runs that file."""

import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfast.common._extras import needing
from torchfast.common._reach import tensors_in

Runner = Callable[[Sequence[Tensor]], list[Tensor]]  # runs the exported file on inputs


class Interface(NamedTuple):
    """An exported model's example inputs and output names, and whether its batch size may vary."""

    example: tuple[Tensor, ...]
    has_dynamic_batch: bool
    output_names: Sequence[str]

    @property
    def dynamic_shapes(self) -> Any:
        if not self.has_dynamic_batch:
            return None
        batch = torch.export.Dim.DYNAMIC
        return (tuple({0: batch} if tensor.ndim else None for tensor in self.example),)


class _TensorsOnly(nn.Module):
    """Wraps a model for export, so that it returns plain tensors instead of an output class.

    The exported file then opens without the model's library. With `names`, the tensors are returned
    as a dict with those keys.
    """

    def __init__(self, model: nn.Module, names: Sequence[str] = ()) -> None:
        super().__init__()
        self.model, self.names, self.training = model, names, False

    def forward(self, *args: Tensor) -> Any:
        result = self.model(*args)
        if self.names:
            return dict(zip(self.names, tensors_in(result), strict=True))
        return result if isinstance(result, Tensor) else tuple(tensors_in(result))


def write_program(model: nn.Module, interface: Interface, path: Path) -> Runner:
    wrapped = _TensorsOnly(model, interface.output_names)
    with _short_errors():
        program = torch.export.export(
            wrapped, interface.example, dynamic_shapes=interface.dynamic_shapes
        )
        torch.export.save(program, path)
        loaded = torch.export.load(path).module()

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad(), _short_errors():
            return list(tensors_in(loaded(*inputs)))

    return run


def write_onnx(model: nn.Module, interface: Interface, path: Path) -> Runner:
    with needing("export"):
        import onnxruntime
        import onnxscript  # noqa: F401

    names = [f"input_{position}" for position in range(len(interface.example))]
    with _short_errors():
        torch.onnx.export(
            _TensorsOnly(model),
            interface.example,
            path,
            input_names=names,
            output_names=interface.output_names or None,
            dynamic_shapes=interface.dynamic_shapes,
            external_data=False,
            verbose=False,
        )
        session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        given = dict(zip(names, inputs, strict=True))
        arrays = {each.name: given[each.name].numpy() for each in session.get_inputs()}
        with _short_errors():
            return list(map(torch.from_numpy, session.run(None, arrays)))

    return run


WRITERS = {".onnx": write_onnx, ".pt2": write_program}


@contextmanager
def _short_errors() -> Iterator[None]:
    """Hides the exporter's output, which holds whole graphs, and shortens errors to their cause."""
    level, discarded = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stdout(discarded), redirect_stderr(discarded), warnings.catch_warnings():
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        lines = filter(None, map(str.strip, f"{type(cause).__name__}: {cause}".splitlines()))
        summary = "\n  ".join(line[:300] for line in islice(lines, 3))
        raise RuntimeError(f"the export failed{_place_of(cause)}:\n  {summary}") from error
    finally:
        logging.disable(level)


def _place_of(error: BaseException) -> str:
    """Returns " at file:line" for the innermost frame of the model's own code, or ""."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("torch", "torchfast") and isinstance(
            frame.f_locals.get("self"), nn.Module
        ):
            place = f" at {frame.f_code.co_filename}:{line}"
    return place
