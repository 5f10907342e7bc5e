"""Infers from a weight's values whether the model's own forward pass may have changed it.

Some forward passes mask, clamp or renormalise their weights in place. Inside `applied()` that is
harmless, since the next pass does the same to the live weights. A shift or a load is not.
"""

import torch
from torch import Tensor


def is_rounding(before: Tensor, after: Tensor) -> bool:
    """True if the change is only rounding error, as after merging and unmerging a LoRA."""
    return bool((after - before).abs().max() <= _tolerance(after) * before.abs().max())


def is_projection(before: Tensor, after: Tensor, live: Tensor) -> bool:
    """Whether the weight `after` is `before` masked, clamped, reduced to signs or renormalised.

    A rescaling of the whole tensor counts only if it gives a norm of 1, or the norm of `live`, the
    model's own weight.
    """
    tolerance = _tolerance(after)
    before, after, live = (t.to("cpu").double().contiguous() for t in (before, after, live))
    is_changed = before != after
    old, new = before[is_changed], after[is_changed]
    is_bound = ((new == after.min()) | (new == after.max())) & (new.abs() < old.abs())
    if after.min() < after.max() and ((new == 0) | is_bound | (new == old.sign())).all():
        return True
    if _is_rescaled(before.view(1, -1), after.view(1, -1), tolerance):
        # Renormalising gives either the norm that the live weights have, or a norm of 1.
        return any(abs(after.norm() / norm - 1) < 0.01 for norm in (live.norm(), 1))
    slices = ([t.movedim(axis, 0).flatten(1) for t in (before, after)] for axis in range(2))
    return after.ndim > 1 and any(_is_rescaled(a, b, tolerance) for a, b in slices)


def _is_rescaled(before: Tensor, after: Tensor, tolerance: float) -> bool:
    """Whether each row of `after` is a positive multiple of that of `before`."""
    directions = [torch.nn.functional.normalize(each) for each in (before, after)]
    return bool((directions[0] - directions[1]).norm(dim=1).max() <= tolerance)


def _tolerance(tensor: Tensor) -> float:
    return 4 * torch.finfo(tensor.dtype).eps
