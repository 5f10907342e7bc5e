"""Runs a model as a `CpuRun`, and for real if its sizes turn out to depend on values."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchfast.common import _text
from torchfast.common._caches import caches_restored
from torchfast.common._contents import all_tensors
from torchfast.common._copying import without_sharding
from torchfast.common._reach import tensors_in
from torchfast.common._running import (
    Example,
    collector_paused,
    deliver_signals,
    protected_run,
    state_restored,
)
from torchfast.common._wrappers import wrapped_child
from torchfast.dry_run.internals import import_compiler
from torchfast.dry_run.meta_kernels import CPU
from torchfast.dry_run.on_cpu import CpuRun, DoesNotFit
from torchfast.dry_run.stand_ins import StandIns

_Result = TypeVar("_Result")


def best_run(
    attempt: Callable[[CpuRun], _Result], model: nn.Module, example: Example, method: str
) -> tuple[_Result, bool]:
    """Calls `attempt` with a shapes-only `CpuRun`, and with a computing one if values were guessed.

    Returns the last result, and whether its run computed. A result that rests on guesses is
    returned only if no real run is possible. `method` is "auto", or "shapes" or "real" to allow
    only that kind of run.
    """
    dry, real, results, problem = CpuRun(), CpuRun(computes=True), [], ""
    if method != "real":
        try:
            results.append((attempt(dry), False))
        except Exception as error:
            if not dry.guesses.guessed:
                raise
            problem = f" With guesses for {_text.some(dry.guesses.guessed)}: {_text.brief(error)}"
    has_values = not any(t.is_meta for t in (*all_tensors(model), *tensors_in(example)))
    obstacle = 'method is "shapes"' if method == "shapes" else "some are on the meta device"
    if (dry.guesses.guessed or not results) and method != "shapes" and has_values:
        try:
            results.append((attempt(real), True))
        except DoesNotFit:
            obstacle = "a real run does not fit into this machine's memory"
    if not results:
        raise ValueError(
            f"the model must run on the values of its weights and inputs, but {obstacle}.{problem}"
        )
    deliver_signals()  # a delayed signal holds a frame, and so the tensors in it
    if dry.has_leaked() | real.has_leaked():
        warnings.warn(
            "something outside the model has kept a tensor of a dry run, which has no values; "
            "clear it before the next real run",
            stacklevel=4,
        )
    return results[-1]


def run_with_stand_ins(
    model: nn.Module,
    run: CpuRun,
    function: Callable[[StandIns], _Result],
    dtypes: Mapping[Tensor, torch.dtype | None] = {},
) -> _Result:
    """Calls `function` while the model's tensors are replaced by substitutes, then restores them.

    The substitutes belong to the shapes-only `run`, and `function` receives the map from each
    tensor to its substitute. `dtypes` gives some parameters' substitutes another dtype.
    """
    import_compiler()
    stand_ins = StandIns(run)
    with (
        protected_run(),
        caches_restored(model, run.is_fake, run.has_live_fakes),
        collector_paused(),
        torch.inference_mode(False),
        torch.device(CPU) if torch.get_default_device() != CPU else nullcontext(),
    ):
        try:
            with state_restored(
                model, stand_ins.of, lambda p: stand_ins.of(p, dtype=dtypes.get(p))
            ):
                return function(stand_ins)
        finally:
            stand_ins.clear()


def unsharded(model: Any) -> Any:
    """Returns an unsharded copy, on the meta device, of a module that FSDP2 has sharded.

    A method of such a module is bound to the copy. Anything else is returned as it is.
    """
    if inspect.ismethod(model) and isinstance(model.__self__, nn.Module):
        return model.__func__.__get__(without_sharding(model.__self__))
    return without_sharding(model) if isinstance(model, nn.Module) else model


def runnable(model: Any) -> Any:
    """The model without its wrappers, except those that checkpoint or offload activations."""
    while isinstance(model, nn.Module) and (child := wrapped_child(model)):
        if child == "_checkpoint_wrapped_module":
            break
        model = model.get_submodule(child)
    return model
