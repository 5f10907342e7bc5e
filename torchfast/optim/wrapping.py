"""What stands around a step: torch's hooks, the attached EMAs, and other libraries' wrappers."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from torchfast.common._internals import call_uncompiled
from torchfast.ops.fusion import clear_scaler_attributes
from torchfast.optim.internals import is_observed


def whole_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a `step` method, in place of torch's wrapper.

    Only the outermost call runs the hooks and tells the EMAs, so a subclass's `super().step()`
    counts once. However the call ends, it leaves no update of an EMA undone, and no loss scale.
    """

    def step_then_tell(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        loss = step(optimizer, *args, **kwargs)
        stepper = optimizer._stepper
        if stepper.untold or not stepper.has_run:  # a subclass, or torch, has had the last word
            stepper.untold = stepper.untold or [None]
            stepper.tell(optimizer._attached_emas)
        return loss

    with_hooks = Optimizer.profile_hook_step(step_then_tell)

    def run(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stepper, emas = optimizer._stepper, optimizer._attached_emas
        with stepper.lock:
            if stepper.is_running:
                return step(optimizer, *args, **kwargs)
            try:
                stepper.is_running, stepper.has_run = True, False
                for ema in emas:
                    ema.begin_step(optimizer)
                inner = with_hooks if is_observed(optimizer) else step_then_tell
                loss = inner(optimizer, *args, **kwargs)
                for ema in emas:
                    ema.finish_step()
                return loss
            except BaseException:
                stepper.tell(emas)
                for ema in emas:
                    ema.finish_step()
                raise
            finally:
                stepper.is_running = False

    @functools.wraps(step)
    def wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return call_uncompiled(run, optimizer, args, kwargs)  # the compiler cannot trace a plan
        except BaseException:
            clear_scaler_attributes(optimizer)
            raise

    vars(wrapper)["hooked"] = True  # so torch does not wrap it again
    return wrapper


def unwrap(optimizer: Any) -> Any:
    """Returns the optimizer inside wrappers, such as those of accelerate and Lightning.

        norm = torchfast.optim.unwrap(optimizer).grad_norm

    Args:
        optimizer: An optimizer, or any object that holds one with the same parameters.

    Returns:
        The innermost optimizer, which is the argument itself if that wraps none.
    """
    seen: list[Any] = []
    while not any(optimizer is each for each in seen):
        seen.append(optimizer)
        own = _parameter_ids(optimizer)
        attributes = getattr(optimizer, "__dict__", {})
        is_ours = "_stepper" in attributes and "_optimizer" not in attributes  # not Lightning's
        held = [] if is_ours else [each for each in attributes.values() if _steps(each)]
        inner = {id(each): each for each in held if own in (None, _parameter_ids(each))}
        if len(inner) == 1:
            [optimizer] = inner.values()
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{type(seen[0]).__name__} is not an optimizer, and does not wrap just one")
    return optimizer


def _steps(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "param_groups") and hasattr(value, "step")


def _parameter_ids(optimizer: Any) -> list[int] | None:
    groups = getattr(optimizer, "param_groups", None)
    return None if groups is None else [id(p) for group in groups for p in group["params"]]
