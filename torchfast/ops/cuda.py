"""Loads the CUDA kernels for a device, and uses them only once they have proved right on it."""

import functools
import warnings
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchfast.ops import backends, rnn
from torchfast.ops.ema import EmaPlan, Track
from torchfast.ops.fold import Fold, fold_
from torchfast.ops.loader import Loaded, load

if TYPE_CHECKING:
    from torchfast.ops._cpu import Device

_captured_tables: dict[int, Tensor] = {}


class Host:
    """What csrc/bindings/cuda_module.cpp leaves to torch."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def guard(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def upload(self, table: bytearray, spare: int) -> Tensor:
        """The copy blocks, so that afterwards every stream may read the table."""
        _refuse_capture(self.device)
        memory = torch.empty(len(table) + spare, dtype=torch.uint8, device=self.device)
        memory[: len(table)].copy_(torch.frombuffer(table, dtype=torch.uint8))
        return memory

    def keep(self, table: Tensor) -> None:
        """Stops the allocator from reusing a table that a side stream or a graph still reads."""
        if backends.capturing(self.device):
            _captured_tables[id(table)] = table
        else:
            table.record_stream(torch.cuda.current_stream(self.device))

    def first_word(self, table: Tensor) -> int:
        return int(table[:8].view(torch.int64))


def _refuse_capture(device: torch.device) -> None:
    if backends.capturing(device):
        raise RuntimeError(
            "torchfast cannot plan while a CUDA graph is captured; "
            "make the same call once before the capture, with the same tensors"
        )


@functools.cache
def _module() -> Loaded:
    return load("_cuda", lambda module: Loaded(None, module=module))


def why_unusable() -> str:
    """Why no CUDA device can have native kernels, if none can."""
    if torch.version.hip:
        return "there are no kernels for ROCm"
    return _module().reason or ("" if torch.cuda.is_available() else "torch sees no CUDA device")


@functools.cache
def load_cuda(index: int) -> Loaded:
    if reason := why_unusable():
        return Loaded(None, reason)
    device = torch.device("cuda", index)
    _refuse_capture(device)
    return connect(_module().module, Host(device))


def connect(module: Any, host: Host) -> Loaded:
    """A driver that is too old, or a card without matching code, fails in the first launch."""
    try:
        kernels = module.Device(Tensor, torch.nn.Parameter, host.device.index or 0, host)
        _self_check(kernels, host.device)
    except torch.OutOfMemoryError:
        raise  # says nothing of the kernels, and may pass
    except Exception as error:  # a faulty kernel can also report faults that are not there
        reason = f"the CUDA kernels failed their self-check on {host.device}: {error}"
        warnings.warn(f"torchfast uses pure torch, because {reason}", RuntimeWarning, stacklevel=2)
        return Loaded(None, reason)
    return Loaded(kernels, module=module)


def _self_check(kernels: "Device", device: torch.device) -> None:
    for op, problem in {"EMA": _ema_problem, "fold": _fold_problem, "RNN": _rnn_problem}.items():
        with backends.forced(kernels):
            found = [tensor.cpu() for tensor in problem(device)]
        with backends.forced(None):
            expected = problem(backends.CPU)
        if not all(map(torch.equal, found, expected)):
            raise RuntimeError(f"the {op} kernel differs from its torch twin")


def _values(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same on every device, and without touching the random state."""
    return (torch.arange(count, device="cpu").double().sin() + 1.5).to(dtype).to(device)


def _ema_problem(device: torch.device) -> list[Tensor]:
    tracks = [
        Track(_values(size + 4, source, device)[4:], (_values(size, average, device),))
        for size in (5, 9001)  # a shared block, and whole ones
        for average in (torch.float64, torch.float32, torch.bfloat16)
        for source in (torch.float32, torch.float16)
    ]
    counts = torch.arange(9, device=device)
    tracks.append(Track(counts, (torch.zeros_like(counts),), copy=True))
    plan = EmaPlan(tracks) if backends.kernels(device) else EmaPlan([], tracks)  # the exact twin
    plan.update([0.25])
    plan.update([0.125], noise=7)
    plan.update(torch.full((1,), 0.3, dtype=torch.float64, device=device))
    verdicts = [plan.sources_are_finite()]
    tracks[-2].source[-1] = torch.inf
    verdicts.append(plan.sources_are_finite())
    return [torch.tensor(verdicts, device="cpu"), *(track.averages[0] for track in tracks)]


def _fold_problem(device: torch.device) -> list[Tensor]:
    weight, bias = _values(54, torch.float32, device), _values(6, torch.float32, device)
    mean, var, gamma, beta = _values(24, torch.float32, device).view(4, 6)
    fold_([Fold(weight.view(6, 3, 3), bias, mean, var, gamma, beta, 1e-3, 2)])
    return [weight, bias]


def _rnn_problem(device: torch.device) -> list[Tensor]:
    lengths = torch.arange(300, device=device)
    total, one = lengths.new_zeros(2), lengths.new_ones(())
    rnn.add_tokens_(total, lengths)
    config = rnn.Config(lengths, lengths + 2, one + 1, one, one, one)
    return [total, *rnn.cost_array(rnn.CELLS["LSTM"], config, lengths)]
