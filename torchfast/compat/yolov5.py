"""The names of YOLOv5 7.0's `utils/torch_utils.py`, on `torchfast.loop`."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

import torchfast
from torchfast import ModelEMA, _checks, fuse_conv_and_bn, loop
from torchfast._modules import public_attributes
from torchfast.loop import EarlyStopping
from torchfast.loop import hub_load as smart_hub_load
from torchfast.loop import synchronized_time as time_sync
from torchfast.loop.checkpoint import restore

__all__ = [
    "EarlyStopping", "ModelEMA", "copy_attr", "de_parallel", "device_count", "find_modules",
    "fuse_conv_and_bn", "initialize_weights", "is_parallel", "model_info", "profile", "prune",
    "reshape_classifier_output", "scale_img", "select_device", "smartCrossEntropyLoss", "smart_DDP",
    "smart_hub_load", "smart_inference_mode", "smart_optimizer", "smart_resume", "sparsity",
    "time_sync", "torch_distributed_zero_first",
]  # fmt: skip

log = logging.getLogger(__name__)


def smart_inference_mode(torch_1_9: bool = True) -> Any:
    return torch.inference_mode() if torch_1_9 else torch.no_grad()


def smartCrossEntropyLoss(label_smoothing: float = 0.0) -> nn.CrossEntropyLoss:
    return nn.CrossEntropyLoss(
        label_smoothing=_checks.real("label_smoothing", label_smoothing, 0, 1)
    )


def select_device(device: Any = "", batch_size: int = 0, newline: bool = True) -> torch.device:
    return loop.select_device(device, batch_size or 0)


def device_count() -> int:
    return torch.cuda.device_count()


def smart_DDP(model: nn.Module) -> nn.Module:
    return loop.data_parallel(model, static_graph=True)


def is_parallel(model: nn.Module) -> bool:
    return isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)


def de_parallel(model: nn.Module) -> nn.Module:
    return loop.unwrap(model)


def torch_distributed_zero_first(local_rank: int) -> AbstractContextManager[None]:
    return loop.rank_zero_first(local_rank)


def smart_optimizer(
    model: nn.Module,
    name: str = "Adam",
    lr: float = 0.001,
    momentum: float = 0.9,
    decay: float = 1e-5,
) -> torch.optim.Optimizer:
    return loop.make_optimizer(model, name, lr, momentum, decay)


def smart_resume(
    ckpt: Mapping[str, Any],
    optimizer: torch.optim.Optimizer,
    ema: ModelEMA | None = None,
    weights: Any = "yolov5s.pt",
    epochs: int = 300,
    resume: bool = True,
) -> tuple[Any, int, int]:
    """Restores from a YOLOv5 checkpoint, and returns `(best_fitness, start_epoch, epochs)`."""
    if "epoch" not in ckpt:
        raise ValueError(f"{weights} has no 'epoch', and so is no YOLOv5 checkpoint")
    last = _checks.integer("the checkpoint's epoch", ckpt["epoch"], -1)
    if resume and last == -1:
        raise ValueError(f"the run of {weights} is finished; start a new one from its weights")
    parts: dict[str, tuple[Any, Any]] = {}
    if ckpt.get("optimizer") is not None:
        parts["optimizer"] = optimizer, ckpt["optimizer"]
    if ema is not None and ckpt.get("ema") is not None:
        updates = _checks.integer("the checkpoint's updates", ckpt.get("updates"))
        parts["ema"] = ema.ema, dict(loop.unwrap(ckpt["ema"]).state_dict())
    restore(parts)
    if ema is not None and "ema" in parts:
        ema.updates = updates
    best = ckpt.get("best_fitness", 0.0) if "optimizer" in parts else 0.0
    return best, last + 1, epochs + last if epochs <= last else epochs


def profile(input: Any, ops: Any, n: int = 10, device: Any = None) -> list[list[Any] | None]:
    """Rows of parameters, GFLOPs, GB, forward ms, backward ms and shapes; None for a failure."""
    measured = torchfast.profile(input, ops, n, loop.select_device(device))
    log.info("%s", measured)
    rows: list[list[Any] | None] = []
    for row in measured:
        backward = math.nan if row.backward_ms is None else row.backward_ms
        cost = row.params, row.gflops, (row.peak_bytes or 0) / 1e9, row.forward_ms, backward
        shapes = (s[0] if len(s) == 1 else "list" for s in (row.input_shapes, row.output_shapes))
        rows.append(None if row.error else [*cost, *shapes])
    return rows


def model_info(model: nn.Module, verbose: bool = False, imgsz: int | Sequence[int] = 640) -> None:
    log.info("%s", torchfast.model_info(model, verbose, imgsz))


def sparsity(model: nn.Module) -> Tensor:
    return torch.tensor(loop.sparsity(model), dtype=torch.float64)


def prune(model: nn.Module, amount: float = 0.3) -> None:
    loop.prune_(model, amount)


def reshape_classifier_output(model: nn.Module, n: int = 1000) -> None:
    loop.replace_classifier_(model, n)


def initialize_weights(model: nn.Module) -> None:
    """YOLOv5's settings of BatchNorm and activations. Despite the name, no weight changes."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps, module.momentum = 1e-3, 0.03
        elif isinstance(module, nn.ReLU | nn.ReLU6 | nn.LeakyReLU | nn.SiLU | nn.Hardswish):
            module.inplace = True


def find_modules(model: nn.Module, mclass: type[nn.Module] = nn.Conv2d) -> list[int]:
    model = loop.unwrap(model)
    layers = getattr(model, "module_list", model._modules.values())
    return [index for index, layer in enumerate(layers) if isinstance(layer, mclass)]


def scale_img(img: Tensor, ratio: float = 1.0, same_shape: bool = False, gs: int = 32) -> Tensor:
    return loop.scale_images(img, ratio, same_shape=same_shape, multiple=gs)


def copy_attr(
    a: object, b: object, include: Collection[str] = (), exclude: Collection[str] = ()
) -> None:
    for name, value in public_attributes(b, include, exclude).items():
        setattr(a, name, value)
