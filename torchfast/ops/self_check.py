"""Tiny problems on which a device's kernels must equal the reference implementations."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchfast.common._internals import unwatched
from torchfast.ops import backends, batch_norm, rnn
from torchfast.ops.ema import lists, progress
from torchfast.ops.ema.blend import LOW_PRECISION, EmaStep, Track, blend_track_
from torchfast.ops.ema.update import EmaKernels
from torchfast.ops.fold import Fold, fold_
from torchfast.ops.optim.moments import FORMATS
from torchfast.ops.optim.record import NORM, StepOptions, new_record
from torchfast.ops.optim.rules import EXAMPLES, Muon, MuonUpdate
from torchfast.ops.optim.step import StepKernels
from torchfast.ops.optim.walk import Parameter
from torchfast.ops.streams import Streams

if TYPE_CHECKING:
    from torchfast.ops._cpu import Device

# Pairs of a weight dtype and a gradient dtype.
_STEP_DTYPES = (
    *((dtype, dtype) for dtype in (torch.float32, *LOW_PRECISION)),
    (torch.bfloat16, torch.float32),
)


@contextmanager
def _ordinary_torch() -> Iterator[None]:
    """Runs a block under `no_grad`, without the caller's dispatch, device and inference modes.

    The kernels' self-check must not depend on those, as its result is kept for the whole process.
    """
    with unwatched(), torch.device("cpu"), torch.inference_mode(False), torch.no_grad():
        yield


@_ordinary_torch()
def check_kernels(kernels: "Device", device: torch.device) -> None:
    for op, problem in {"EMA": _ema_problem, "fold": _fold_problem, "RNN": _rnn_problem}.items():
        with backends.forced(kernels):
            found = [tensor.cpu() for tensor in problem(device)]
        with backends.forced(None):
            expected = problem(backends.CPU)
        if not all(map(torch.equal, found, expected)):
            raise RuntimeError(f"the {op} kernel differs from its reference implementation")
    with backends.forced(kernels):
        found = [tensor.cpu() for tensor in _optim_problem(device)]
    with backends.forced(None):
        expected = _optim_problem(backends.CPU)
    if not all(map(_agree_to_rounding, found, expected)):
        raise RuntimeError("the optimizer's kernel differs from its reference implementation")
    with backends.forced(kernels):
        found = [tensor.cpu() for tensor in _batch_norm_problem(device)]
    with backends.forced(None):
        expected = _batch_norm_problem(backends.CPU, torch.float64)
    for ours, reference in zip(found, expected, strict=True):
        tolerance = 1e-2 if ours.itemsize == 2 else 1e-4
        if not (ours - reference).abs().max() <= tolerance * reference.abs().max():
            raise RuntimeError("the BatchNorm kernel differs from its reference implementation")


def _agree_to_rounding(found: Tensor, expected: Tensor) -> bool:
    """Whether a kernel's result, `found`, equals the reference `expected` up to rounding.

    A GPU sums in another order and approximates roots. So 1 in 500 elements of a 16-bit tensor may
    differ, and other dtypes need only be close.
    """
    if found.itemsize == 2:
        return int((found != expected).sum()) <= found.numel() // 500
    return torch.allclose(found, expected, rtol=1e-5, atol=1e-6)


@_ordinary_torch()
def check_offload(kernels: "Device", streams: Streams) -> None:
    """Raises unless the GPU `kernels` correctly update an EMA tensor in pinned host memory.

    The test runs on the side stream of `streams`, and is large enough that each CUDA block loops.
    """
    expected = _values(80_001, torch.float32, backends.CPU)
    source, average = expected.flip(0), streams.pinned_like(expected).copy_(expected)
    on_device, step = source.to(streams.device), EmaStep([0.25])
    with backends.forced(kernels):
        offloaded = EmaKernels([Track(on_device, (average,))], offloaded=True)
    with streams.on_side_stream():
        offloaded.update(step, in_background=True)
        streams.record_event().synchronize()
    blend_track_(Track(source, (expected,)), step)
    if offloaded.rest or not torch.equal(average, expected):
        raise RuntimeError("the average in pinned memory differs from the reference")


def _values(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns test values that are the same on every device, without using the RNG."""
    return (torch.arange(count, device="cpu").double().sin() + 1.5).to(dtype).to(device)


def _ema_problem(device: torch.device) -> list[Tensor]:
    def tracks_with(averages: int) -> list[Track]:
        tracks = [
            Track(
                _values(size + 4, source, device)[4:],
                tuple(_values(size, average, device) for _ in range(averages)),
            )
            for size in (5, 9001)  # a shared block, and whole ones
            for average in (torch.float64, torch.float32, *LOW_PRECISION)
            for source in (torch.float32, *LOW_PRECISION)
        ]
        counts = torch.arange(9, device=device)
        return [Track(counts, tuple(counts * 0 for _ in range(averages)), copy=True), *tracks]

    results = []
    for averages in (1, 2):
        tracks, record = tracks_with(averages), progress.new(device)
        kernels = EmaKernels(tracks, exact=True)
        kernels.update(EmaStep([0.25] * averages))
        kernels.update(EmaStep([0.125] * averages, noise=7))
        formulas = (progress.Formula(progress.Kind.RATIONAL, 0.9),) * averages
        clock = progress.Clock(host_updates=3, stochastic=True, formulas=formulas)
        for last_value in (1, torch.inf):  # the second update is skipped
            tracks[-2].source[-1:].fill_(last_value)
            kernels.scan(record, clock)
            progress.advance_(record, clock, [lambda n: (1 + n) / (10 + n)] * averages, None)
            kernels.update(EmaStep(noise=0, progress=record))
        results += [record[progress.UPDATES :], *(a for track in tracks for a in track.averages)]

    tracks = tracks_with(1)[1:]
    listed = [track.averages[0] for track in tracks]
    tracks[-1].source[:1].fill_(torch.nan)  # which must not enter the average
    lists.update_lists_(listed, [track.source for track in tracks], EmaStep([0.3], noise=5))
    return results + listed


def _optim_problem(device: torch.device) -> list[Tensor]:
    """Runs two small optimizer steps on `device`, and returns the results for the self-check.

    The first is clipped and also updates an EMA, and the second is skipped for an infinite
    gradient. They cover each optimizer formula and each storage format of the moments.
    """
    parameters, gradients, tracks = list[Parameter](), list[Tensor](), list[Track]()
    for (group, rule), format, size, (dtype, gradient_dtype) in product(
        enumerate(EXAMPLES), FORMATS.values(), (5, 9001), _STEP_DTYPES
    ):
        if not format.can_hold(rule.moments):
            continue
        weights = _values(size, torch.float32 if isinstance(rule, Muon) else dtype, device)
        gradient_dtype = torch.float32 if isinstance(rule, MuonUpdate) else gradient_dtype
        gradients.append(weights.flip(0).to(gradient_dtype))
        moments = tuple(
            _values(size, format.dtype(weights), device) for _ in format.keys(rule.moments)
        )
        steps = weights.new_ones((), dtype=torch.float32)
        parameters.append(
            Parameter(weights, moments, steps, None, group, len(parameters), format, gradient_dtype)
        )
        tracks.append(Track(weights, (torch.zeros_like(weights, dtype=torch.float32),)))
    record, ema_step = new_record(device), EmaStep([0.5])
    kernels = StepKernels(parameters, EXAMPLES, [()] * len(parameters), [()], record, exact=True)
    tables, rest = EmaKernels(tracks, exact=True).divided(kernels.native)
    options = StepOptions(max_norm=100, has_norm=True, skip_nonfinite=True)
    kernels.take_norm(step := kernels.validate(gradients, EXAMPLES, options))
    kernels.write(step, ema_step, tables)
    rest.update(ema_step)
    results = [record[NORM].clone(), torch.stack([s for _, s in sorted(kernels.squares().items())])]
    gradients[0][:1].fill_(torch.inf)
    kernels.take_norm(step := kernels.validate(gradients, EXAMPLES, options))
    kernels.write(step, EmaStep(), ())
    for parameter, track in zip(parameters, tracks, strict=True):
        results += [parameter.weights, *parameter.moments, track.averages[0].to(track.source.dtype)]
    return results


def _batch_norm_problem(device: torch.device, promoted: torch.dtype | None = None) -> list[Tensor]:
    """Runs small fused BatchNorms forward and backward, and returns the results for the self-check.

    The cases cover both memory layouts, with vectorised and scalar sizes. The inputs are cast to
    the dtype `promoted`, if it is given.
    """
    results: list[Any] = []
    shapes = (5, 8, 24), (3, 3, 7), (300, 16), (41, 3)
    activations = batch_norm.RELU6, batch_norm.SILU, batch_norm.HARDSWISH, batch_norm.GELU
    for (shape, activation), dtype in product(
        zip(shapes, activations, strict=True), (torch.float32, *LOW_PRECISION)
    ):
        x, gradient = _values(2 * math.prod(shape), dtype, device).view(2, *shape)
        gradient = (gradient.double() ** 4).to(dtype)
        vectors = _values(4 * shape[1], torch.float32, device).view(4, -1)
        mean, var, gamma, beta = vectors.to(promoted)
        op = batch_norm.BatchNormAct(batch_norm.Normalisation(mean, var, gamma, beta, True), device)
        out = op.forward(x := x.to(promoted), activation)
        gradients = op.backward(gradient.to(promoted), x, activation, [True] * 3)
        results += [out, op.coefficients, mean, var, *gradients]
    return results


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
