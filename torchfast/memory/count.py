"""count_memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from torchfast.common import _checks, _text
from torchfast.common._running import Example, protected_run
from torchfast.dry_run.running import best_run
from torchfast.ema import ModelEMA
from torchfast.memory.optimizers import innermost
from torchfast.memory.report import MemoryReport, report_of
from torchfast.memory.step import Options, Step

_STATELESS_WRAPPERS = "accelerate.", "lightning.", "pytorch_lightning."


@protected_run()
def count_memory(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    ema: ModelEMA | bool | None = None,
    autocast: torch.dtype | None = None,
    device: torch.device | str | None = None,
    loss: Callable[[Any], Any] | None = None,
    accumulate: int = 1,
    shards: int | None = None,
    ddp: bool | Literal["bucket_view"] = False,
    mp_policy: Any = None,
    method: Literal["auto", "shapes", "real"] = "auto",
) -> MemoryReport:
    """Counts the memory of a steady training step of `model(*args, **kwargs)`, or of inference.

    It computes nothing unless sizes depend on values, and changes neither model nor optimizer.

        report = count_memory(model, images, optimizer=optimizer, device="cuda")
        print(report)

    Args:
        model: A module, its method or any function. The weights may be on the meta device.
        args: A tensor, or a tuple of the positional arguments.
        kwargs: The keyword arguments.
        optimizer: An optimizer, or a list of them. Without one, a pass without gradients is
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
        mp_policy: With `shards`, FSDP2's `MixedPrecisionPolicy`. A sharded model has its own.
        method: "shapes" computes nothing, and guesses the sizes that depend on values. "real"
            computes the passes on the CPU. "auto" does so only where it would have to guess.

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
    if method not in ("auto", "shapes", "real"):
        raise ValueError(f"method is {method!r}; it must be auto, shapes or real")
    listed: Any = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    given = [each for each in listed if each is not None]
    options = Options(
        optimizers=[inner for each in given for inner in innermost(each)],
        mp_policy=mp_policy,
        ema=ema or False,
        autocast=autocast,
        device=kind,
        loss=loss,
        accumulates=_checks.integer("accumulate", accumulate, 1) > 1 or ddp == "bucket_view",
        shards=None if shards is None else _checks.integer("shards", shards, 1),
        has_buckets=ddp is True,
    )
    step = Step(model, Example.of(args, kwargs), options)
    for wrapper in (type(each) for each in given if each not in options.optimizers):
        if not wrapper.__module__.startswith(_STATELESS_WRAPPERS):
            step.not_followed.add(f"any memory that the wrapper {wrapper.__name__} keeps itself")
    timeline, is_real = best_run(step.run, step.owner, step.example, method)
    guesses = timeline.run.guesses
    notes = [f"Guessed: the values that the model reads in {_text.some(guesses.guessed)}."]
    notes = notes if guesses.guessed else []
    notes += ["Computed: a real run on the CPU. Other data may need other sizes."] * is_real
    notes += [f"Assumed: {each}." for each in sorted(guesses.assumed)]
    notes += [f"Not followed: {e}." for e in sorted(step.not_followed | timeline.not_followed)]
    if step.has_fused_rnn:
        notes.append("Estimated: the memory inside recurrent layers, from the CPU's kernels.")
    used: Any = "guess" if guesses.guessed else "real" if is_real else "shapes"
    return report_of(timeline, step.device, bool(options.optimizers), used, notes)
