"""Finds forwards that branch on whether they are exported, which a traced graph would lose."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common._reach import tensors_in
from torchfast.common._running import Example, state_restored
from torchfast.fold.merge import tracing
from torchfast.fold.merge.calls import observe_python_calls
from torchfast.fold.verify import same_results


def _traced(module: nn.Module, args: tuple[Tensor, ...]) -> Any:
    trace: Any = torch.jit.trace
    return trace(module, args, check_trace=False)(*args)


def _exported(module: nn.Module, args: tuple[Tensor, ...]) -> Any:
    return torch.export.export(module, args).module()(*args)


# torch's functions that tell a forward whether it is traced, exported or compiled. Each maps to a
# way to run a module so that the function returns True, or to None if there is none here.
_EXPORT_CHECKS: dict[str, Callable[[nn.Module, tuple[Tensor, ...]], Any] | None] = {
    "is_tracing": _traced,
    "_get_tracing_state": _traced,
    "is_exporting": _exported,
    "is_compiling": _exported,
    "is_dynamo_compiling": None,
    "is_in_onnx_export": None,
}


@contextmanager
def record_export_checks() -> Iterator[list[str]]:
    """Yields a list that collects the names of export checks called by code outside of torch.

    An export check is a function such as `torch.jit.is_tracing` or `torch.compiler.is_exporting`.
    """
    checks_called: list[str] = []

    def note(name: str, caller: FrameType | None) -> None:
        module = (
            str(caller.f_globals.get("__name__")) if caller and name in _EXPORT_CHECKS else "torch."
        )
        if not module.startswith("torch."):
            checks_called.append(name)

    with observe_python_calls(lambda frame: note(frame.f_code.co_name, frame.f_back), note):
        yield checks_called


def find_export_dependent_branch(
    block: nn.Module, checks_called: Collection[str], calls: list[Example]
) -> str | None:
    """Returns the first of `checks_called` that may change the module's output, or None.

    `checks_called` names functions such as `is_tracing` that the module `block` calls. One is
    harmless if each input in `calls` gives the same output when the module is really traced or
    exported, so that the function returns True.
    """
    for name in dict.fromkeys(checks_called):
        run = _EXPORT_CHECKS[name]
        if run is None or not all(_is_unaffected(block, call, run) for call in calls):
            return name
    return None


def options_in_export(model: nn.Module, example: Example) -> dict[nn.Module, set[str]]:
    """Runs `torch.export`, and returns for each module the kinds of call that it gets there.

    Each kind is a string of the argument names and the None, bool and str values. These may differ
    from eager mode: transformers passes a mask in place of None. If the export fails, the result
    covers the calls up to the failure.
    """
    options: dict[nn.Module, set[str]] = defaultdict(set)

    def note(module: nn.Module, _: Any, args: Any, kwargs: Any) -> None:
        with suppress(tracing.UntraceableError, TypeError):
            options[module].add(
                tracing.options_of(tracing.arguments_of(module, Example(args, kwargs)))
            )

    with (
        state_restored(model, eager=False),
        torch.no_grad(),
        warnings.catch_warnings(),
        suppress(Exception),
    ):
        warnings.simplefilter("ignore")
        for module in model.modules():
            module.register_forward_pre_hook(partial(note, module), with_kwargs=True)
        torch.export.export(_FixedCall(model, example), tuple(tensors_in(example)))
    return options


class _FixedCall(nn.Module):
    """Wraps the module `block` to take and return only tensors, for tracing or export.

    All other arguments are fixed to those of the example `call`.
    """

    def __init__(self, block: nn.Module, call: Example) -> None:
        super().__init__()
        self.block, self._call = block, call

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(tensors)
        call = self._call.map(lambda _: next(remaining).clone())
        return tuple(tensors_in(call.run(self.block.forward)))


def _is_unaffected(block: nn.Module, call: Example, run: Callable[..., Any]) -> bool:
    module, args = _FixedCall(block, call), tuple(tensors_in(call))
    try:
        with state_restored(block), torch.no_grad():
            expected = module(*args)
        with state_restored(block, eager=False), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return same_results(block, expected, run(module, args))
    except Exception:  # the block cannot be exported by itself
        return False
