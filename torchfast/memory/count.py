"""count_memory."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from torchfast.common import _checks, _text
from torchfast.common._running import Example, one_run_at_a_time
from torchfast.ema import ModelEMA
from torchfast.memory.report import MemoryReport, report_of
from torchfast.memory.step import Options, Step
from torchfast.optim import unwrap


@one_run_at_a_time()
def count_memory(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    optimizer: Optimizer | None = None,
    ema: ModelEMA | bool | None = None,
    autocast: torch.dtype | None = None,
    device: torch.device | str | None = None,
    loss: Callable[[Any], Any] | None = None,
    accumulate: int = 1,
    shards: int | None = None,
    ddp: bool | Literal["bucket_view"] = False,
) -> MemoryReport:
    """Counts the memory of a steady training step of `model(*args, **kwargs)`, or of inference.

    It allocates nothing of the model's size, and changes neither the model nor the optimizer.

        report = count_memory(model, images, optimizer=optimizer, device="cuda")
        print(report)

    Args:
        model: A module, its method or any function. The weights may be on the meta device.
        args: A tensor, or a tuple of the positional arguments.
        kwargs: The keyword arguments.
        optimizer: One of torch's or of torchfast's. Without it, a pass without gradients is
            counted.
        ema: A `ModelEMA`, or True for one float32 average.
        autocast: The dtype of `torch.autocast` around the forward pass.
        device: "cuda" or "cpu": whose kernels to assume. By default the weights' device, and "cuda"
            for meta weights. No GPU is needed.
        loss: Makes the loss from the output. By default that is the output's `loss`, or else the
            sum of all outputs.
        accumulate: The number of batches in a step. Above 1, the gradients exist throughout.
        shards: Count one of this many ranks under FSDP2, with what it gathers and prefetches. Each
            block of a `ModuleList` or `Sequential` is a unit, unless the model is sharded already.
        ddp: Add DDP's buckets. "bucket_view" stands for its `gradient_as_bucket_view=True`. A model
            that is wrapped in DDP needs neither.

    Returns:
        The peak in bytes, what it consists of, and where it occurs.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
    if not isinstance(ema, ModelEMA | bool | None):
        raise TypeError(f"ema must be a ModelEMA or True, not {type(ema).__name__}")
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise ValueError(
            f"autocast must be torch.bfloat16, torch.float16 or None, not {autocast!r}"
        )
    if ddp not in (False, True, "bucket_view") or (ddp and shards is not None):
        raise ValueError(
            f'ddp must be False, True or "bucket_view", and False with shards; not {ddp!r}'
        )
    kind = None if device is None else torch.device(device).type
    if kind not in (None, "cpu", "cuda"):
        raise ValueError(f'device must be "cuda" or "cpu", not {device!r}')
    if isinstance(model, nn.parallel.DistributedDataParallel) and not ddp:
        ddp = "bucket_view" if model.gradient_as_bucket_view else True
    options = Options(
        optimizer=None if optimizer is None else unwrap(optimizer),
        ema=ema or False,
        autocast=autocast,
        device=kind,
        loss=loss,
        accumulates=_checks.integer("accumulate", accumulate, 1) > 1 or ddp == "bucket_view",
        shards=None if shards is None else _checks.integer("shards", shards, 1),
        has_buckets=ddp is True,
    )
    step = Step(model, Example.of(args, kwargs), options)
    timeline, notes = step.run(), []
    if guesses := +timeline.hollow.guesses:
        notes.append(f"Guessed: the values that the model reads in {_text.some(guesses)}.")
    if step.has_fused_rnn:
        notes.append("Estimated: the memory inside recurrent layers, from the CPU's kernels.")
    return report_of(timeline, step.device, optimizer is not None, notes)
