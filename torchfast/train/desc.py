"""`TrainerDesc`, the settings of a training run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from torchfast.common import _checks
from torchfast.common._config import Config
from torchfast.train.options import Copy, Counters, Dump, Ema

_PADDLE = {
    "multitrainer": "hogwild",
    "distmultitrainer": "data_parallel",
    "pipelinetrainer": "pipeline",
    "psgputrainer": "sharded_tables",
    "heterxputrainer": "host_tables",
    "heterpipelinetrainer": "host_pipeline",
}
_PIPELINES = "pipeline", "host_pipeline"
_WHOLE_MODEL = "hogwild", "data_parallel", "sharded_tables", "host_tables"
_ONLY_FOR = {
    "schedule": _PIPELINES,
    "microbatches": _PIPELINES,
    "devices": ("host_pipeline",),
    "device": ("data_parallel", "fully_sharded", "pipeline", "sharded_tables", "host_tables"),
    "compile": ("hogwild", "data_parallel", "fully_sharded", "host_tables", *_PIPELINES),
    "find_unused_parameters": ("data_parallel", "sharded_tables"),
    "checkpoint_period": (*_WHOLE_MODEL[1:], "fully_sharded", *_PIPELINES),
    "counters": _WHOLE_MODEL,
    "copy": _WHOLE_MODEL,
    "scale_sparse_gradients": _WHOLE_MODEL,
}
_ONLY_IN_TRAINING = (
    "ema",
    "patience",
    "checkpoint_dir",
    "copy",
    "scale_sparse_gradients",
    "find_unused_parameters",
    "accumulate",
    "max_grad_norm",
)
_MOST_WORKERS = 1024


@dataclass(frozen=True, kw_only=True)
class TrainerDesc(Config):
    """How to run a job. The nested options are dicts, or tables in a file.

    It also has `from_file`, `to_file`, `from_dict` and `to_dict`.

    Args:
        trainer: The kind of parallelism.
        workers: The number of processes; by default 1, or torchrun's.
        threads: The threads per worker; by default the cores divided between the local workers.
        device: As for `select_device`; by default a GPU if there is one.
        devices: For "host_pipeline", one for each stage, and the CPU first.
        schedule: The pipeline's schedule, "gpipe" or "1f1b".
        microbatches: A pipeline uses the largest number up to this that divides the batch. The
            default is 4, or the number of stages if that is larger. torch 2.10 needs at least one
            microbatch per stage.
        find_unused_parameters: DDP's option.
        precision: Autocast around the model and the loss. "fp16" has a `GradScaler`, which is in
            the checkpoint; all ranks and the EMA skip a step that overflows.
        accumulate: The number of batches per optimizer step. The gradient is the mean over all
            their samples, and is all-reduced once.
        max_grad_norm: Clips by the global norm, also over stages and shards. torchfast's optimizers
            do it inside their step.
        compile: Compiles the model or each stage. "sharded_tables" cannot.
        epochs: The number of passes over the data.
        seed: Each step is seeded from this, the rank and the step's number.
        infer: Runs one pass in eval mode. The outputs go to `dump`, or else to `Result.outputs`.
        ema: `decay`, `tau`, `start` and `every`, as for `ModelEMA`.
        patience: Stops after so many epochs without a lower validation loss, or training loss if
            there is none.
        checkpoint_dir: Where to save after each epoch. The last checkpoint is kept.
        checkpoint_period: Also saves after every this many batches.
        resume: Continues from the checkpoint in `checkpoint_dir`.
        progress: Shows a bar with samples and FLOPs a second.
        fetch: `{name: label}` of values to log, to stderr unless logging is set up.
        print_period: The number of batches between two log lines of `fetch` or `debug`.
        debug: Adds the time of reading, forward, backward, the step and the EMA to those lines.
        check_nan: The names of values that must be finite before each step.
        dump: Writes values to files, as `Dump` describes.
        counters: Counts the uses of the rows of tables, as `Counters` describes.
        scale_sparse_gradients: Tables whose gradients are multiplied by the global batch size.
        copy: Copies tables, as `Copy` describes. Pipelines take none of these last three.
    """

    trainer: Literal[
        "hogwild",
        "data_parallel",
        "fully_sharded",
        "pipeline",
        "sharded_tables",
        "host_tables",
        "host_pipeline",
    ] = "data_parallel"
    workers: int | None = None
    threads: int | None = None
    device: str | None = None
    devices: tuple[str, ...] = ()
    schedule: Literal["gpipe", "1f1b"] | None = None
    microbatches: int | None = None
    find_unused_parameters: bool = False

    precision: Literal["bf16", "fp16"] | None = None
    accumulate: int | None = None
    max_grad_norm: float | None = None
    compile: bool = False

    epochs: int = 1
    seed: int = 0
    infer: bool = False
    ema: Ema | None = None
    patience: int | None = None
    checkpoint_dir: str | None = None
    checkpoint_period: int | None = None
    resume: bool = False

    progress: bool = True
    fetch: Mapping[str, str] = field(default_factory=dict, hash=False)
    print_period: int = 100
    debug: bool = False
    check_nan: tuple[str, ...] = ()
    dump: Dump | None = None

    counters: Counters | None = None
    scale_sparse_gradients: tuple[str, ...] = ()
    copy: Copy | None = None

    def __post_init__(self) -> None:
        self._set("trainer", _PADDLE.get(str(self.trainer).strip().lower(), self.trainer))
        if isinstance(self.fetch, list | tuple):
            self._set("fetch", {name: name for name in self.fetch})
        self._set("device", _device_name(self.device))
        if isinstance(self.devices, list | tuple):
            self._set("devices", tuple(map(_device_name, self.devices)))
        super().__post_init__()
        self._require_positive(
            "workers",
            "threads",
            "microbatches",
            "accumulate",
            "max_grad_norm",
            "epochs",
            "patience",
            "checkpoint_period",
            "print_period",
        )
        _checks.integer("seed", self.seed)
        _checks.real("workers", self.workers or 1, 1, _MOST_WORKERS)
        for name, trainers in _ONLY_FOR.items():
            if getattr(self, name) and self.trainer not in trainers:
                raise ValueError(
                    f"{self.trainer} cannot honour {name}, which is for {', '.join(trainers)}"
                )
        for name in _ONLY_IN_TRAINING if self.infer else ():
            if getattr(self, name):
                raise ValueError(f"{name} has no meaning with infer")
        if self.precision == "fp16" and any(name.endswith(".grad") for name in self.check_nan):
            raise ValueError(
                "check_nan takes no gradients with fp16, where some steps overflow and the "
                "GradScaler skips them; remove the names that end in .grad"
            )
        if self.infer and self.epochs > 1:
            raise ValueError("infer makes one pass, so epochs must be 1")
        if (self.resume or self.checkpoint_period) and not self.checkpoint_dir:
            raise ValueError("resume and checkpoint_period need a checkpoint_dir")
        if self.trainer == "host_tables" and (self.workers or 1) > 1:
            raise ValueError(
                f"host_tables runs in one worker, but workers={self.workers}; set workers=1, or "
                'use trainer="sharded_tables", which takes several and divides the embeddings '
                "between them"
            )
        if self.devices and (
            self.devices[0].lower() != "cpu" or self.workers not in (None, len(self.devices))
        ):
            raise ValueError(
                "devices must name one device for each worker, and cpu first, but "
                f"devices={list(self.devices)} and workers={self.workers}"
            )


def _device_name(device: Any) -> Any:
    return str(device) if type(device) in (int, torch.device) else device
