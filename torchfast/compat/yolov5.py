"""The names of YOLOv5's `utils/torch_utils.py`, in 7.0 and on master, built on torchfast."""

import logging
import math
import platform
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

import torchfast
from torchfast import ModelEMA, fuse_conv_and_bn, loop
from torchfast.common import _checks, _text
from torchfast.compat._yolov5_log import find_logger, is_rank_zero, show
from torchfast.compat._yolov5_models import (
    copy_attr,
    find_modules,
    initialize_weights,
    model_info,
    prune,
    reshape_classifier_output,
    scale_img,
    sparsity,
)
from torchfast.flops.profiling import ProfileRow, named_ops
from torchfast.loop import synchronized_time as time_sync
from torchfast.loop.checkpoint import restore
from torchfast.loop.devices import listed_gpus

__all__ = [
    "EarlyStopping", "ModelEMA", "copy_attr", "de_parallel", "device_count", "find_modules",
    "fuse_conv_and_bn", "initialize_weights", "is_parallel", "model_info", "profile", "prune",
    "reshape_classifier_output", "scale_img", "select_device", "smartCrossEntropyLoss", "smart_DDP",
    "smart_amp_autocast", "smart_hub_load", "smart_inference_mode", "smart_optimizer",
    "smart_resume", "sparsity", "time_sync", "torch_distributed_zero_first",
]  # fmt: skip

_REPOSITORY = "ultralytics/yolov5"


class EarlyStopping(loop.EarlyStopping):
    """`torchfast.loop.EarlyStopping`, with the same arguments, which logs why the run ends.

        stopper = EarlyStopping(patience=30)
        should_stop = stopper(epoch=0, fitness=0.41)

    Args:
        patience: The number of epochs to wait for an improvement. 0 or None never stops.
        mode: "max" if a higher fitness is better, and "min" if a lower one is.
        strict: Do not count a tie as an improvement. This is the rule of YOLOv5's master.
        min_delta: The smallest gain that counts as an improvement.
    """

    def __call__(self, epoch: int, fitness: Any) -> bool:
        """Records the fitness of an epoch, and writes to YOLOv5's log if training should stop.

        Args:
            epoch: The number of the epoch that has just ended.
            fitness: Its validation metric, as a number or a tensor with one element.

        Returns:
            True if training should stop.
        """
        if stop := super().__call__(epoch, fitness):
            show(
                f"Stopping early: nothing has beaten epoch {self.best_epoch} (best.pt) within the "
                f"patience of {self.patience}. Raise --patience to wait longer; 0 never stops."
            )
        return stop


def smart_amp_autocast(enabled: bool | torch.dtype, device: str = "cuda") -> torch.autocast:
    """Makes a context manager for mixed precision.

        with smart_amp_autocast(torch.bfloat16, "cpu"):
            output = model(images)

    Args:
        enabled: Whether autocast is on. A dtype turns it on with that dtype.
        device: The device type to which it applies.

    Returns:
        A `torch.autocast`.
    """
    if isinstance(enabled, torch.dtype):
        return torch.autocast(device, enabled)
    return torch.autocast(device, enabled=bool(enabled))


def smart_hub_load(repo: str = _REPOSITORY, model: str = "yolov5s", **options: Any) -> Any:
    """Calls `torchfast.loop.hub_load`, and trusts YOLOv5's own repository.

    That repository loads without a prompt or a call to GitHub's API. Any other needs
    `trust_repo=True` to skip the prompt, since loading a repository runs its code.

        model = smart_hub_load("path/to/repo", "my_model", source="local")

    Args:
        repo: A GitHub repository as "owner/name[:ref]", or a folder with `source="local"`.
        model: The name of an entry point in the repository's `hubconf.py`.
        **options: Passed to `torch.hub.load`.

    Returns:
        Whatever the entry point returns, usually a model.
    """
    if str(repo).partition(":")[0] == _REPOSITORY:
        options = {"trust_repo": True, "skip_validation": True} | options
    return loop.hub_load(repo, model, **options)


def smart_inference_mode(torch_1_9: bool = True) -> Any:
    """Makes a decorator or context manager under which autograd records nothing.

        with smart_inference_mode():
            output = model(images)

    Args:
        torch_1_9: Whether to use inference mode, which torch has had since version 1.9.

    Returns:
        `torch.inference_mode()`, or `torch.no_grad()` if `torch_1_9` is false.
    """
    return torch.inference_mode() if torch_1_9 else torch.no_grad()


def smartCrossEntropyLoss(label_smoothing: float = 0.0) -> nn.CrossEntropyLoss:
    """Makes a cross-entropy loss.

        criterion = smartCrossEntropyLoss(0.1)

    Args:
        label_smoothing: The probability, from 0 to 1, that is spread evenly over all classes.

    Returns:
        An `nn.CrossEntropyLoss`.
    """
    return nn.CrossEntropyLoss(
        label_smoothing=_checks.real("label_smoothing", label_smoothing, 0, 1)
    )


def select_device(device: Any = "", batch_size: int = 0, newline: bool = True) -> torch.device:
    """Calls `torchfast.loop.select_device`, and logs the versions and the device.

        device = select_device("cpu")

    Args:
        device: "cpu", "mps", a GPU such as 0, or a list such as "0,1". "" prefers a GPU.
        batch_size: If positive, it must be divisible by the number of GPUs listed.
        newline: End the log message with an empty line.

    Returns:
        The `torch.device` of this process.
    """
    chosen = loop.select_device(device, batch_size or 0)
    if is_rank_zero() and find_logger().isEnabledFor(logging.INFO):  # naming a GPU initialises CUDA
        gpus = map(_gpu_name, listed_gpus(device)) if chosen.type == "cuda" else ()
        show(f"{_versions()} on {', '.join(gpus) or chosen}" + "\n" * bool(newline))
    return chosen


def _versions() -> str:
    describe = getattr(sys.modules.get("utils.general"), "git_describe", None)
    revision = f" {describe() or ''}".rstrip() if describe else ""
    return f"YOLOv5{revision} with Python {platform.python_version()} and torch {torch.__version__}"


def _gpu_name(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return f"cuda:{index} ({gpu.name}, {gpu.total_memory / 2**20:,.0f} MiB)"


def device_count() -> int:
    """Returns the number of CUDA devices that this process can see."""
    return torch.cuda.device_count()


def smart_DDP(model: nn.Module) -> nn.Module:
    """Wraps a model in DistributedDataParallel with `static_graph=True`.

        model = smart_DDP(model)

    Args:
        model: The model, which is already on this rank's device.

    Returns:
        The DistributedDataParallel wrapper, or `model` itself in a single process.
    """
    return loop.data_parallel(model, static_graph=True)


def is_parallel(model: nn.Module) -> bool:
    """Tells whether the outermost module is a data-parallel wrapper.

        assert not is_parallel(nn.Linear(2, 2))

    Args:
        model: Any module.

    Returns:
        True for a DataParallel or a DistributedDataParallel.
    """
    return isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)


def de_parallel(model: nn.Module) -> nn.Module:
    """Calls `torchfast.loop.unwrap`, which also removes the wrapper of `torch.compile`.

        weights = de_parallel(model).state_dict()

    Args:
        model: A model, with or without wrappers.

    Returns:
        The model inside the wrappers, which is not a copy.
    """
    return loop.unwrap(model)


def torch_distributed_zero_first(local_rank: int) -> AbstractContextManager[None]:
    """Calls `torchfast.loop.rank_zero_first`, so that rank 0 runs a block before the others.

        with torch_distributed_zero_first(-1):
            os.makedirs("cache", exist_ok=True)

    Args:
        local_rank: This process's rank on its machine, or -1 if it runs alone.

    Returns:
        A context manager that every rank must enter.
    """
    return loop.rank_zero_first(local_rank)


def smart_optimizer(
    model: nn.Module,
    name: str = "Adam",
    lr: float = 0.001,
    momentum: float = 0.9,
    decay: float = 1e-5,
) -> torch.optim.Optimizer:
    """Calls `torchfast.loop.make_optimizer`, and logs the size of each parameter group.

        optimizer = smart_optimizer(model, "SGD", lr=0.01, decay=5e-4)

    Args:
        model: The model to train.
        name: "Adam", "AdamW", "RMSProp" or "SGD".
        lr: The learning rate.
        momentum: Adam's and AdamW's beta1, RMSProp's momentum, or SGD's Nesterov momentum.
        decay: The weight decay of all parameters except biases and normalisation weights.

    Returns:
        An optimizer with three groups: biases, decayed weights, and normalisation weights.
    """
    optimizer = loop.make_optimizer(model, name, lr, momentum, decay)
    biases, weights, norms = (len(group["params"]) for group in optimizer.param_groups)
    show(
        f"Optimizer: {type(optimizer).__name__} at a learning rate of {lr:g}; {weights} weights "
        f"decay by {decay:g}, {norms} weights of norms and {biases} biases do not"
    )
    return optimizer


def smart_resume(
    ckpt: Mapping[str, Any],
    optimizer: torch.optim.Optimizer,
    ema: ModelEMA | None = None,
    weights: Any = "yolov5s.pt",
    epochs: int = 300,
    resume: bool = True,
) -> tuple[Any, int, int]:
    """Restores the optimizer state and the EMA from a YOLOv5 checkpoint: both or neither.

        ckpt = {"epoch": 9, "best_fitness": 0.4, "optimizer": optimizer.state_dict()}
        best_fitness, start_epoch, epochs = smart_resume(ckpt, optimizer, epochs=100)

    Args:
        ckpt: The loaded checkpoint. The model's own weights are not restored from it.
        optimizer: It receives `ckpt["optimizer"]`, if that is present.
        ema: It receives `ckpt["ema"]` and `ckpt["updates"]`, if the first is present.
        weights: The name of the checkpoint, which is used only in messages.
        epochs: The total number of epochs. If the checkpoint has already reached that epoch, they
            are added to the checkpoint's epoch instead.
        resume: Log the resumption, and raise ValueError if the checkpoint's run is finished.

    Returns:
        The best fitness so far (0 without optimizer state), the next epoch, and the total epochs.
    """
    if "epoch" not in ckpt:
        raise ValueError(f"{weights} has no 'epoch', so it is not a YOLOv5 checkpoint")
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
    total = epochs + last if epochs <= last else epochs
    if resume:
        show(f"Resuming {weights} at epoch {last + 1} of {total}")
    if epochs <= last:
        show(f"{weights} has reached epoch {last}, so the {epochs} epochs asked for are added")
    return best, last + 1, total


def profile(input: Any, ops: Any, n: int = 10, device: Any = None) -> list[list[Any] | None]:
    """Runs `torchfast.profile`, prints a table, and returns the rows in YOLOv5's form.

        rows = profile(torch.randn(8, 64), [nn.Linear(64, 64)], n=3, device="cpu")

    Args:
        input: A tensor, or a list of them.
        ops: A module or function, or a list of them.
        n: The number of timed passes.
        device: Where to measure, in any form that `select_device` takes.

    Returns:
        For each input and op, `[parameters, GFLOPs, GB, forward ms, backward ms, input shape,
        output shape]`, or None if the op raised. On CUDA the GB are all that torch has reserved
        after the passes, from which YOLOv5's autobatch chooses a batch size. Elsewhere they are the
        peak size of the allocated tensors.
    """
    place = (loop.select_device if isinstance(device, torch.device) else select_device)(device)
    rows: list[list[Any] | None] = []
    cells: list[list[Any]] = []
    for example in input if isinstance(input, list) else [input]:
        for name, op in named_ops(ops):
            row, size = _measure(example, name, op, n, place)
            backward = math.nan if row.backward_ms is None else row.backward_ms
            cost = row.params, row.gflops, size / 1e9, row.forward_ms, backward
            given, made = (
                s[0] if len(s) == 1 else "list" for s in (row.input_shapes, row.output_shapes)
            )
            rows.append(None if row.error else [*cost, given, made])
            cells.append([name, *(rows[-1] or [*[None] * len(cost), given, row.error])])
    if is_rank_zero():
        memory = "Reserved GB" if place.type == "cuda" else "Peak GB"
        header = "Op", "Params", "GFLOPs", memory, "Forward ms", "Backward ms", "Input", "Output"
        print(_text.table(header, cells))
    return rows


def _measure(
    example: Any, name: str, op: Any, n: int, device: torch.device
) -> tuple[ProfileRow, int]:
    """Profiles the module or function `op` on the input `example`, with `n` timed passes.

    Returns its `ProfileRow` and its memory in bytes: on CUDA all that torch has reserved, and
    elsewhere the peak of its tensors.
    """
    _release_cached_memory(device)
    (row,) = torchfast.profile([example], {name: op}, n, device)
    size = torch.cuda.memory_reserved(device) if device.type == "cuda" else row.peak_bytes or 0
    _release_cached_memory(device)
    return row, size


def _release_cached_memory(device: torch.device) -> None:
    # autobatch profiles under autocast, whose cache would keep each row's copy of the model alive.
    torch.clear_autocast_cache()
    if device.type == "cuda":
        torch.cuda.empty_cache()
