"""Recomputes the running statistics of a model's BatchNorms."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common._internals import tree_map_only
from torchfast.common._signals import SignalsHeld


def call_on_batch(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(batch[0] if isinstance(batch, list | tuple) else batch)


def recompute_(
    model: nn.Module, batches: Iterable[Any], forward: Callable[[nn.Module, Any], Any]
) -> None:
    """Recomputes the running statistics of the model's BatchNorms as the mean over `batches`.

    `forward(model, batch)` runs one batch. The statistics are written only once all have run.
    """
    kind = nn.modules.batchnorm._BatchNorm
    norms: list[Any] = [m for m in model.modules() if isinstance(m, kind) and m.track_running_stats]
    if not norms:
        return
    old = [dict(norm._buffers) for norm in norms]
    device, settings = norms[0].running_mean.device, [(n.training, n.momentum) for n in norms]
    dtype = next(
        (p for p in model.parameters() if p.is_floating_point()), old[0]["running_mean"]
    ).dtype

    def converted(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    try:
        with torch.no_grad():
            for norm in norms:
                norm._buffers.update(
                    {k: v.clone() for k, v in norm._buffers.items() if v is not None}
                )
                norm.reset_running_stats()
                norm.training, norm.momentum = True, None  # the plain mean over the batches
            for batch in batches:
                forward(model, tree_map_only(Tensor, converted, batch))
            if not any(norm.num_batches_tracked for norm in norms):
                raise ValueError("no BatchNorm has run; the loader may be empty or exhausted")
            with SignalsHeld():
                for norm, buffers in zip(norms, old, strict=True):
                    for key in ("running_mean", "running_var") if norm.num_batches_tracked else ():
                        buffers[key].copy_(norm._buffers[key])
    finally:
        with SignalsHeld():
            for norm, buffers, setting in zip(norms, old, settings, strict=True):
                norm._buffers.update(buffers)
                norm.training, norm.momentum = setting
