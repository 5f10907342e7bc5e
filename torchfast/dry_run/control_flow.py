"""`torch.cond`, `while_loop` and `scan` as plain Python, so that modes see the operators inside."""

from collections.abc import Callable
from typing import Any

import torch

from torchfast.common._internals import operands as tensors_among


def _cond(predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(goes_on: Any, body: Any, carried: Any, constants: Any, **_: Any) -> Any:
    while goes_on(*carried, *constants):
        carried = body(*carried, *constants)
    return tuple(carried)


def _scan(combine: Any, carried: Any, sequences: Any, constants: Any, **_: Any) -> Any:
    outputs, count = [], len(carried)
    for slices in zip(*(sequence.unbind() for sequence in sequences), strict=True):
        results = combine(*carried, *slices, *constants)
        carried = results[:count]
        outputs.append(results[count:])
    columns = zip(*outputs, strict=True)
    return [*carried, *(torch.stack(each) if tensors_among(each) else None for each in columns)]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
}


def in_python(func: Any) -> Callable[..., Any] | None:
    """Returns a plain Python version of `func` if it is torch's `cond`, `while_loop` or `scan`.

    `func` is what a `TorchFunctionMode` receives. Any other function gives None.
    """
    found = _FUNCTIONS.get(getattr(func, "__name__", ""))
    return found if found and getattr(func, "namespace", "") == "higher_order" else None
