"""The memory that the CPU's convolutions and LSTMs use beside their operands and results.

It depends on the processor, and oneDNN does not tell it. So each distinct call runs once, on zeros.
A large batch is extrapolated from two small ones.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from torchfast.common._internals import operands
from torchfast.dry_run.meta_kernels import from_outline, outline_of
from torchfast.memory.internals import allocations_in

_USUAL_BYTES, _MOST_BYTES = 1 << 24, 1 << 29  # of the operands and results of a measured call
aten = torch.ops.aten


def convolution(arguments: dict[str, Any], result: Any) -> int | None:
    """Measures the temporary bytes inside a CPU convolution or its backward, by a run on zeros.

    `arguments` are the operator's, by name. Returns None if even two samples are too large to run.
    """
    names = [name for name in ("grad_output", "input", "weight", "bias") if name in arguments]
    tensors = outline_of([arguments[name] for name in names])
    settings = [value for name, value in arguments.items() if name not in names]
    frozen = tuple(tuple(each) if isinstance(each, list) else each for each in settings)
    batched = operands(arguments["input"], arguments.get("grad_output", result))
    measure = functools.partial(_convolution, "grad_output" in arguments, tensors, frozen)
    found = _at_batch(measure, len(arguments["input"]), batched, arguments["weight"].nbytes)
    return found and found[0]


def _convolution(is_backward: bool, tensors: Any, settings: Any, batch: int) -> tuple[int]:
    real = [
        like if like is None else _zeros(like, batch if i <= is_backward else None)
        for i, like in enumerate(from_outline(tensors))
    ]
    op = aten.convolution_backward if is_backward else aten.convolution
    return (_scratch_of(lambda: op(*real, *settings))[1],)


def lstm_workspace(input: Tensor, output: Tensor) -> Tensor:
    """Returns a meta tensor the size of the workspace that a CPU LSTM layer saves for backward.

    The size is measured, since torch's meta kernel leaves the workspace empty.
    """
    size = (_lstm_sizes(input, output.shape[-1], True) or [0])[0]
    return torch.empty(size, dtype=torch.uint8, device="meta")


def lstm_forward(arguments: dict[str, Any], result: Any) -> int | None:
    trains = result[3] is not None and result[3].numel() > 0
    found = _lstm_sizes(arguments["input"], arguments["hidden_size"], trains)
    return found and found[1]


def lstm_backward(arguments: dict[str, Any], result: Any) -> int | None:
    found = _lstm_sizes(arguments["input"], arguments["hidden_size"], True)
    return found and found[2]


def _lstm_sizes(input: Tensor, hidden: int, trains: bool) -> Any:
    steps, batch, features = input.shape
    measure = functools.partial(_lstm, steps, features, hidden, input.dtype, trains)
    gates = torch.empty(steps, batch, 4 * hidden, device="meta")
    return _at_batch(measure, batch, [input, gates], 16 * hidden * (features + hidden))


def _lstm(
    steps: int, features: int, hidden: int, dtype: torch.dtype, trains: bool, batch: int
) -> tuple[int, int, int]:
    """Runs one oneDNN LSTM layer on zeros, and returns three sizes in bytes.

    They are the workspace saved for backward, and the temporary memory of the forward and of the
    backward pass. The first and the last are 0 unless `trains` is true.
    """
    shapes = (steps, batch, features), (4 * hidden, features), (4 * hidden, hidden)
    shapes += ((4 * hidden,),) * 2 + ((batch, hidden),) * 2  # type: ignore[assignment]
    inputs = [torch.zeros(shape, dtype=dtype, device="cpu") for shape in shapes]
    with torch.set_grad_enabled(trains):
        settings: Any = False, [], 2, hidden, 1, True, False, False, trains
        (*outputs, kept), forward = _scratch_of(lambda: aten.mkldnn_rnn_layer(*inputs, *settings))
    if not trains:
        return 0, forward, 0
    arguments: Any = (
        *inputs,
        *outputs,
        *outputs,
        False,
        2,
        hidden,
        1,
        True,
        True,
        False,
        [],
        False,
        kept,
    )
    return kept.nbytes, forward, _scratch_of(lambda: aten.mkldnn_rnn_layer_backward(*arguments))[1]


def _at_batch(measure: Any, batch: int, batched: list[Tensor], weight_bytes: int) -> Any:
    """Returns the byte counts of `measure(batch)`, extrapolated from two small batches if large.

    The tensors that grow with the batch (`batched`) and `weight_bytes` decide how large a batch is
    really run. Returns None if even two samples are too large.
    """
    per_sample = max(sum(tensor.nbytes for tensor in batched) // max(batch, 1), 1)
    large = min(batch, max(_USUAL_BYTES // per_sample, 4))
    if large * per_sample + weight_bytes > _MOST_BYTES:
        large = min(batch, 2)
    if large * per_sample + weight_bytes > _MOST_BYTES:
        return None
    at = functools.partial(_measured, measure.func, measure.args, torch.get_num_threads())
    if large == batch:
        return at(batch)
    small = large // 2
    pairs = zip(at(small), at(large), strict=True)
    return [high + max(high - low, 0) * (batch - large) // (large - small) for low, high in pairs]


@functools.lru_cache(1 << 12)
def _measured(function: Any, args: Any, threads: int, batch: int) -> Any:
    # A new thread has none of the caller's modes and profilers.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(functools.partial(function, *args, batch)).result()


def _scratch_of(call: Callable[[], Any]) -> tuple[Any, int]:
    result, changes = allocations_in(call)
    return result, max(accumulate(changes, initial=0)) - sum(changes)


def _zeros(like: Tensor, batch: int | None) -> Tensor:
    """Returns CPU zeros with the shape and strides of `like`, but `batch` samples if that is given.

    The strides matter, since a kernel first copies an operand that is not dense.
    """
    shape = like.shape if batch is None else (batch, *like.shape[1:])
    return torch.empty_strided(shape, like.stride(), dtype=like.dtype, device="cpu").zero_()
