"""Compares a folded model with the original."""

import math
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchfast.common._internals import OperatorMode, operands, tree_map_only
from torchfast.common._reach import leaves_in, tensors_in
from torchfast.common._running import Example, state_restored
from torchfast.common._wrappers import named_modules

_TF32_EPS = 2.0**-10
# Operators that rank or threshold, so that a tiny change of their input can change their result.
_DISCRETE_OPS = {
    *("sort", "topk", "kthvalue", "argmax", "argmin", "max", "min", "nms"),
    *("gt", "ge", "lt", "le"),
}


def to_eval_mode(model: nn.Module) -> None:
    with suppress(NotImplementedError):  # an exported program has its mode in its graph
        model.eval()


def run_in_eval_mode(model: nn.Module, example: Example) -> Any:
    with state_restored(model), torch.no_grad():
        to_eval_mode(model)
        return example.map(Tensor.clone).run(model)


def _tolerance_for(model: nn.Module) -> float:
    """Returns the relative tolerance for comparing the outputs of `model` before and after a fold.

    It is the square root of the largest epsilon among the dtypes in use, autocast and TF32
    included.
    """
    eps = [torch.finfo(torch.float64).eps]
    for device, dtype in {(p.device.type, p.dtype) for p in model.parameters()}:
        if dtype.is_floating_point:
            eps.append(torch.finfo(dtype).eps)
        if dtype == torch.float32 and torch.is_autocast_enabled(device):
            eps.append(torch.finfo(torch.get_autocast_dtype(device)).eps)
        elif dtype == torch.float32 and device == "cuda":  # cuDNN's default for convolutions
            eps.append(_TF32_EPS)
    return math.sqrt(max(eps))


def _numbers_in(result: Any) -> list[Tensor]:
    """The tensors and arrays of a result, and all its Python numbers as one more tensor."""
    leaves = list(leaves_in(result))
    arrays = [x for x in leaves if isinstance(x, np.ndarray) and x.dtype.kind in "biufc"]
    numbers = [float(x) for x in leaves if isinstance(x, Real)]
    found = [x for x in leaves if isinstance(x, Tensor)] + [torch.tensor(x.copy()) for x in arrays]
    return found + [torch.tensor(numbers, dtype=torch.float64, device="cpu")] * bool(numbers)


def _compare(expected: Any, found: Any, tolerance: float) -> tuple[float, bool]:
    """The largest absolute difference of two results, and whether each tensor is in tolerance."""
    left, right = _numbers_in(expected), _numbers_in(found)
    if [a.shape for a in left] != [b.shape for b in right]:
        return math.inf, False
    largest, fits = 0.0, True
    for a, b in zip(left, right, strict=True):
        if a.numel() == 0:
            continue
        inexact = a.is_floating_point() or a.is_complex()
        allowed = max(tolerance, math.sqrt(torch.finfo(a.dtype).eps)) if inexact else 0
        a, b = (x.cpu().to_dense().to(torch.promote_types(x.dtype, torch.float64)) for x in (a, b))
        same = (a == b) | (a.isnan() & b.isnan())
        error = float((a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0).max())
        largest = max(largest, error)
        fits &= error <= allowed * float(a.abs().nan_to_num(0, 0).max())
    return largest, fits


def compare_results(model: nn.Module, expected: Any, found: Any) -> tuple[float, bool]:
    """Returns the largest absolute difference of two outputs, and whether they match.

    The tolerance is relative, and follows from the dtypes that `model` computes in.
    """
    return _compare(expected, found, _tolerance_for(model))


def same_results(model: nn.Module, expected: Any, found: Any) -> bool:
    return compare_results(model, expected, found)[1]


class _DiscreteOpReplay(OperatorMode):
    """Records the result of each ranking or threshold operator, and replays it in a second run."""

    def __init__(self, tolerance: float) -> None:
        super().__init__()
        self._tolerance = tolerance
        self._recorded: deque[tuple[Any, Any, Any]] = deque()
        self.is_replaying = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        is_discrete = not all(tensor.is_floating_point() for tensor in operands(result))
        if op.overloadpacket.__name__ in _DISCRETE_OPS and is_discrete:
            if not self.is_replaying:
                self._recorded.append((op, *tree_map_only(Tensor, Tensor.clone, (args, result))))
            elif self._recorded:
                recorded_op, recorded_args, recorded_result = self._recorded.popleft()
                if recorded_op is op and _compare(recorded_args, args, self._tolerance)[1]:
                    return recorded_result
        return result


def _compare_with_replay(
    original: nn.Module, folded: nn.Module, example: Example, tolerance: float
) -> tuple[float, bool]:
    """Compares the outputs while the folded model reuses the original's rankings and thresholds.

    Rounding can swap nearly equal scores. A ranking is reused only if its inputs agree.
    """
    with _DiscreteOpReplay(tolerance) as replay:
        expected = run_in_eval_mode(original, example)
        replay.is_replaying = True
        return _compare(expected, run_in_eval_mode(folded, example), tolerance)


def compare_models(
    original: nn.Module, folded: nn.Module, example: Example, expected: Any, found: Any
) -> tuple[float, bool]:
    """Returns the largest absolute difference of two models' outputs, and whether they match.

    `expected` and `found` are the outputs of `original` and `folded` on `example`. If they do not
    match, both models run again with `folded` reusing the original's results of operators such as
    `topk`, since rounding can swap nearly equal scores.
    """
    tolerance = _tolerance_for(folded)
    if (plain := _compare(expected, found, tolerance))[1]:
        return plain
    replayed = _compare_with_replay(original, folded, example, tolerance)
    return replayed if replayed[1] else plain


def verify_example(
    original: nn.Module,
    folded: nn.Module,
    example: Example,
    expected: Any,
    unaltered: Collection[str],
    is_only_rounding: Callable[[Example], bool],
) -> float:
    """Runs `folded` on `example`, and returns the largest absolute difference from `expected`.

    Raises ValueError if that exceeds the tolerance, unless `is_only_rounding(example)` is true.
    `unaltered` names the layers whose outputs must be the same as in `original`; they serve to
    locate an error.
    """

    def layers() -> list[list[tuple[str, Any]]]:
        return [_outputs(model, example, unaltered) for model in (original, folded)]

    try:
        found = run_in_eval_mode(folded, example)
    except Exception as error:
        raise ValueError(
            f"the folded model fails with {error!r}. If it reads an attribute of a module that was "
            "folded away, pass that module in exclude=. Your model is unchanged."
        ) from error
    if not has_values(expected):  # such as a detector that has found nothing
        before, after = layers()
        expected, found = (expected, before), (found, after)
        if not has_values(before):
            raise ValueError(
                "the model's output has no finite number to compare; give another example"
            )

    difference, fits = compare_models(original, folded, example, expected, found)
    if fits or is_only_rounding(example):
        return difference
    tolerance = _tolerance_for(folded)
    where = (
        "every layer agrees, so code after the layers causes the difference. If that code ranks "
        "nearly equal values outside of torch, fold only the part of the model before it"
    )
    for (name, before), (other, after) in zip(*layers(), strict=False):
        if name != other or not _compare(before, after, tolerance)[1]:
            where = (
                f"the first layer that differs is {name}. "
                "Pass the module that causes this in exclude="
            )
            break
    raise ValueError(
        f"folding changes an output by more than the limit, {tolerance:.1e} of its largest value; "
        f"{where}. Your model is unchanged."
    )


def has_values(result: Any) -> bool:
    return any(tensor.to_dense().isfinite().any() for tensor in _numbers_in(result))


def _outputs(model: nn.Module, example: Example, names: Collection[str]) -> list[tuple[str, Any]]:
    outputs = []
    with state_restored(model):  # which also removes the hooks
        for module, (name, *_) in named_modules(model).items():
            if name in names:
                module.register_forward_hook(
                    lambda module, args, output, name=name: outputs.append(
                        (name, [tensor.clone() for tensor in tensors_in(output)])
                    )
                )
        run_in_eval_mode(model, example)
    return outputs
