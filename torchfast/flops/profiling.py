"""`profile`, which measures the time, memory and FLOPs of modules and functions."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common import _checks, _clock, _text
from torchfast.common._copying import copy_model
from torchfast.common._reach import owner_of, tensors_in
from torchfast.common._running import Example, deliver_signals, state_restored
from torchfast.common._wrappers import is_compiled, unwrap
from torchfast.dry_run.allocations import Allocations
from torchfast.dry_run.undo import Undo, gradients_kept
from torchfast.flops.count import count_flops
from torchfast.flops.counter import backward_roots

Shapes = tuple[tuple[int, ...], ...]
_WARM_UP = 2


@dataclass(frozen=True)
class ProfileRow:
    """The measurements of one op on one input.

    Attributes:
        name: The op's name.
        input_shapes: The shapes of the input's tensors.
        output_shapes: The shapes of the output's tensors.
        params: The number of the op's parameters.
        gflops: The GFLOPs of the forward pass.
        peak_bytes: The most memory that tensors take in one forward and backward pass.
        forward_ms: The median time of the forward pass.
        backward_ms: The median time of the backward pass, or None if no output has a gradient.
        error: What the op raised, if it did.
    """

    name: str
    input_shapes: Shapes
    output_shapes: Shapes = ()
    params: int | None = None
    gflops: float | None = None
    peak_bytes: int | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Profile:
    """The result of `profile`: a sequence with one `ProfileRow` per input and op."""

    rows: tuple[ProfileRow, ...]

    def __iter__(self) -> Iterator[ProfileRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> ProfileRow:
        return self.rows[index]

    def to_dict(self) -> dict[str, Any]:
        """Returns the rows as plain values that can be written as JSON."""
        return asdict(self)

    def __str__(self) -> str:
        header = "Op", "Params", "GFLOPs", "Peak MB", "Forward ms", "Backward ms", "Input", "Output"
        return _text.table(header, map(_cells, self.rows))


def _cells(row: ProfileRow) -> list[object]:
    input, output = (" ".join(map(str, shapes)) for shapes in (row.input_shapes, row.output_shapes))
    peak = None if row.peak_bytes is None else row.peak_bytes / 1e6
    times = row.forward_ms, row.backward_ms
    return [row.name, row.params, row.gflops, peak, *times, input, row.error or output]


def profile(
    input: Tensor | tuple[Any, ...] | list[Any],
    ops: Callable[..., Any] | Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]],
    n: int = 10,
    device: torch.device | str | int | None = None,
    *,
    backward: bool = True,
) -> Profile:
    """Measures the time, peak memory and FLOPs of each module or function on each input.

        print(profile(torch.randn(8, 64), [nn.Linear(64, 64), torch.relu], n=5))

    Args:
        input: A tensor, a tuple of positional arguments, or a list of several such inputs.
        ops: A module or function, a list of them, or a dict that gives them names. Modules are
            measured as copies, except compiled ones, which are neither copied nor moved.
        n: The number of timed passes, which follow a warm-up.
        device: Where to measure. By default it is the device of the input.
        backward: Also time the backward pass. If false, the forward pass runs without autograd.

    Returns:
        A `Profile` with one row per input and op. The row of an op that raises holds the error.
    """
    n = _checks.integer("n", n, 1)
    place = None if device is None else torch.device(device)
    examples = [Example.of(each) for each in (input if isinstance(input, list) else [input])]
    rows = []
    for example in examples:
        for name, op in named_ops(ops):
            row = ProfileRow(name, _shapes(example))
            try:
                with (
                    torch.inference_mode(False),
                    torch.set_grad_enabled(backward),
                    state_restored(nn.Module(), eager=False),
                ):
                    rows.append(_measure(row, op, example, n, place))
            except Exception as error:
                rows.append(replace(row, error=_text.brief(error)))
    return Profile(tuple(rows))


def named_ops(ops: Any) -> list[tuple[str, Any]]:
    def name(op: Any) -> str:
        kind = type(unwrap(op) if isinstance(op, nn.Module) else op)
        return "compiled " * is_compiled(op) + getattr(op, "__name__", kind.__name__)

    if isinstance(ops, Mapping):
        return list(ops.items())
    return [
        (name(op), op) for op in (ops if isinstance(ops, list | tuple | nn.ModuleList) else [ops])
    ]


def _shapes(value: Any) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors_in(value))


def _measure(
    row: ProfileRow, op: Any, example: Example, n: int, device: torch.device | None
) -> ProfileRow:
    first = next(tensors_in(example), torch.empty(0))
    if isinstance(op, nn.Module) and not is_compiled(op):
        half = first.dtype in (torch.float16, torch.bfloat16)
        op = copy_model(op).to(device or first.device, first.dtype if half else None)

    def fresh(tensor: Tensor) -> Tensor:
        moved = tensor.detach().to(device or tensor.device, copy=True)
        return moved.requires_grad_(moved.is_floating_point()).clone()

    def one_pass(arguments: Example) -> tuple[Shapes, float, float | None]:
        deliver_signals()
        start = _clock.now(device or first.device)
        output = arguments.run(op)
        forward = _clock.now(device or first.device) - start
        roots, gradients = backward_roots(list(tensors_in(output)))
        if not roots:
            return _shapes(output), forward, None
        with gradients_kept(roots):
            start = _clock.now(device or first.device)
            torch.autograd.backward(roots, gradients)
            return _shapes(output), forward, _clock.now(device or first.device) - start

    count = count_flops(op, example.map(fresh).args)
    with state_restored(owner_of(op, example), eager=False), Undo() as undo:
        arguments = example.map(fresh)
        with state_restored(nn.Module()), Allocations(undo) as allocations:
            one_pass(arguments)
        del arguments  # or they would add to the memory that the timed passes reserve
        passes = [one_pass(example.map(fresh)) for _ in range(_WARM_UP + n)][_WARM_UP:]
    shapes, forward, backward = zip(*passes, strict=True)
    return replace(
        row,
        output_shapes=shapes[0],
        params=count.params,
        gflops=count.flops / 1e9,
        peak_bytes=max(allocations.history("temporaries")),
        forward_ms=1e3 * statistics.median(forward),
        backward_ms=None if None in backward else 1e3 * statistics.median(backward),
    )
