"""Keeps an average's copied hooks and patched methods from depending on the live model."""

import builtins
import functools
import gc
import weakref
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from torchfast.common._contents import all_tensors
from torchfast.common._internals import OperatorMode, operands
from torchfast.common._rebinding import globals_used_by
from torchfast.ema.internals import hook_tables
from torchfast.ema.unusual.attributes import module_pairs

_SEARCH_LIMIT = 20_000  # objects


class CopiedHooks:
    """The hooks that the averages copied from the model. Each is removed when the model's is.

    Trainers add hooks only for the duration of training, such as NEFTune's noise.
    """

    def __init__(
        self, model: nn.Module | None = None, averages: tuple[nn.Module, ...] = ()
    ) -> None:
        self._hooks = [
            (live, copied, table, key)
            for average in averages
            if model is not None
            for live, copied in module_pairs(model, average)
            for table, hooks in hook_tables(copied).items()
            for key in hooks
        ]

    def drop_removed(self) -> None:
        for hook in [each for each in self._hooks if each[3] not in vars(each[0])[each[2]]]:
            live, copied, _, key = hook
            self._hooks.remove(hook)
            # If the layer's parameters changed too, as when pruning is removed, the copy needs its
            # hook.
            if live._parameters.keys() == copied._parameters.keys():
                for hooks in hook_tables(copied).values():
                    hooks.pop(key, None)


def guard_patched_methods(average: nn.Module, model: nn.Module) -> None:
    """Makes a patched method of `average` raise if its first call uses the live model's tensors.

    Most patched methods have been rebound to the average. Whether the others use the live model
    shows only when they run, and is harmless in a program that never runs the average.
    """
    patched = [
        (module, name, value)
        for module in average.modules()
        for name, value in vars(module).items()
        if callable(value) and callable(getattr(type(module), name, None))
    ]
    if not patched:
        return
    live = {id(part) for part in (*model.modules(), *all_tensors(model))}
    own = {id(part) for part in (*average.modules(), *all_tensors(average))}
    names = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}
    tensors = weakref.WeakValueDictionary(
        {id(t): t for t in all_tensors(model) if id(t) not in own}
    )
    for module, name, method in patched:
        if _may_lead_to(method, live - own, own):
            where = f"{type(module).__name__}.{name}"
            vars(module)[name] = _guarded(
                method, functools.partial(_LiveTensorGuard, tensors, names, where)
            )


def _may_lead_to(start: object, targets: set[int], barriers: set[int]) -> bool:
    waiting, seen = [start], {id(start)} | barriers
    for value in waiting:
        if id(value) in targets or len(waiting) > _SEARCH_LIMIT:
            return True
        kind = type(value)
        if issubclass(kind, weakref.ProxyTypes):
            return True
        if issubclass(kind, type | ModuleType | FrameType):
            continue
        parts = [value()] if kind is weakref.ref else gc.get_referents(value)  # type: ignore[operator]
        if isinstance(value, FunctionType):
            scopes = value.__globals__, vars(builtins)
            parts = [part for part in parts if not any(part is scope for scope in scopes)]
            is_script = value.__globals__.get("__name__") == "__main__"
            parts += globals_used_by(value).values() if is_script else ()
        waiting += (part for part in parts if id(part) not in seen and gc.is_tracked(part))
        seen.update(map(id, parts))
    return False


class _LiveTensorGuard(OperatorMode):
    def __init__(self, tensors: Any, names: dict[int, str], where: str) -> None:
        super().__init__()
        self._tensors, self._names, self._where = tensors, names, where

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor: Tensor
        for tensor in operands(*args, *(kwargs or {}).values()):
            if self._tensors.get(id(tensor)) is tensor:
                raise RuntimeError(
                    f"the EMA's copy would compute with {self._names[id(tensor)]} of the live "
                    f"model, since {self._where} was replaced by code that cannot be pointed at "
                    "the copy. Evaluate inside `with ema.applied()`, or make the EMA before that "
                    "method is replaced"
                )
        return op(*args, **(kwargs or {}))


def _guarded(
    method: Callable[..., Any], make_mode: Callable[[], _LiveTensorGuard]
) -> Callable[..., Any]:
    has_passed = False

    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_passed
        if has_passed:
            return method(*args, **kwargs)
        with make_mode():
            result = method(*args, **kwargs)
        has_passed = True
        return result

    return guarded
