"""A training run as `torchfast memory` describes it, and the changes that would save memory."""

import argparse
import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchfast import ModelEMA, fuse_for_training_, optim
from torchfast.cli import language_model
from torchfast.cli import model as models
from torchfast.common import _checks
from torchfast.common._extras import needing
from torchfast.common._running import Example
from torchfast.flops import count_flops
from torchfast.flops.peaks import Card, share_of_convolutions
from torchfast.fold.planner import is_norm
from torchfast.memory import MemoryReport, count_memory
from torchfast.memory.sharding import blocks_in

OPTIMIZERS = "adamw", "sgd", "lion", "muon", "torch-adamw", "none"


class Source:
    """The model on the meta device, and batches for it."""

    def __init__(self, options: argparse.Namespace) -> None:
        if (options.input is None) == (options.seq_len is None):
            raise ValueError("give either --input with a factory, or --seq-len with a config")
        self._length, self._inputs = options.seq_len, options.input
        if options.seq_len is not None:
            _checks.integer("--seq-len", options.seq_len, 1)
            self.model, self.batch = language_model.on_meta(options.model), 1
            return
        try:
            with torch.device("meta"):
                self.model = models.load(options)[0]
        except (RuntimeError, NotImplementedError):  # its constructor reads values
            self.model = models.load(options)[0].to("meta")
        self.batch = len(options.input[0])

    def example(self, run: "Run") -> Example:
        if self._length is None:
            shapes = (((run.batch, *each.shape[1:]), each) for each in self._inputs)
            inputs = (
                torch.empty(shape, dtype=run.dtype, device="meta")
                if like.is_floating_point()
                else like.new_zeros(shape)
                for shape, like in shapes
            )
            return Example(tuple(inputs), {})
        named: dict[str, Any] = language_model.inputs_for(
            self.model.config, self._length, run.batch
        )
        if run.is_training and self.model.get_output_embeddings() is not None:
            named["labels"] = named["input_ids"]
        return Example(
            (), named | ({"use_cache": not run.is_training} if self.model.can_generate() else {})
        )


@dataclass(frozen=True)
class Run:
    batch: int
    dtype: torch.dtype
    autocast: torch.dtype | None
    optimizer: str
    moments: Any
    ema: bool
    lora_rank: int | None
    checkpointing: bool
    fuse_for_training: bool
    accumulate: int
    shards: int | None
    device: str

    @property
    def is_training(self) -> bool:
        return self.optimizer != "none"

    def memory(self, source: Source) -> MemoryReport:
        model = self._model(source)
        options = {
            name: getattr(self, name) for name in ("autocast", "device", "accumulate", "shards")
        }
        ema = self.ema and ModelEMA(model, trainable_only=True)
        return count_memory(
            model, *source.example(self), optimizer=self._optimizer(model), ema=ema, **options
        )

    def seconds(self, source: Source, card: Card, mfu: float) -> float | None:
        """Of a step. None if the card has no figure for the dtype."""
        report = count_flops(self._model(source), *source.example(self), backward=self.is_training)
        peak = card.peak(self.autocast or self.dtype, share_of_convolutions(report))
        return peak and self.accumulate * report.model_flops / (mfu * peak)

    def remedies(self, has_transformers_model: bool) -> Iterator[tuple[str, "Run"]]:
        """Each option that could save memory, and the run with it."""
        is_ours, shards = self.optimizer in OPTIMIZERS[:4], 2 * self.shards if self.shards else 8
        half = f"--batch {self.batch // 2} --accumulate {2 * self.accumulate}"
        changes: list[tuple[Any, str, dict[str, Any]]] = [
            (self.batch > 1, half, {"batch": self.batch // 2, "accumulate": 2 * self.accumulate}),
            (
                self.dtype.itemsize > 2,
                "--dtype bfloat16",
                {"dtype": torch.bfloat16, "autocast": None},
            ),
            (
                self.is_training and not self.checkpointing,
                "--checkpointing",
                {"checkpointing": True},
            ),
            (
                self.is_training and not self.fuse_for_training,
                "--fuse-for-training",
                {"fuse_for_training": True},
            ),
            (self.optimizer == "torch-adamw", "--optimizer adamw", {"optimizer": "adamw"}),
            (is_ours and self.moments == "float32", "--moments bfloat16", {"moments": "bfloat16"}),
            (is_ours and self.moments != "packed", "--moments packed", {"moments": "packed"}),
            (self.ema, 'no --ema, or ModelEMA(device="cpu")', {"ema": False}),
            (
                self.is_training
                and has_transformers_model
                and not self.lora_rank
                and find_spec("peft"),
                "--lora-rank 16",
                {"lora_rank": 16},
            ),
            (True, f"--shards {shards}", {"shards": shards}),
        ]
        return (
            (name, dataclasses.replace(self, **change))
            for applies, name, change in changes
            if applies
        )

    def _model(self, source: Source) -> nn.Module:
        model = copy.deepcopy(source.model).to(self.dtype)
        model.train(self.is_training)
        if self.checkpointing and getattr(model, "supports_gradient_checkpointing", False):
            model.gradient_checkpointing_enable({"use_reentrant": False})
        elif self.checkpointing:
            for block in blocks_in(model):
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if self.lora_rank is not None:
            with needing("lora"):
                import peft

            config = peft.LoraConfig(
                r=_checks.integer("--lora-rank", self.lora_rank, 1), target_modules="all-linear"
            )
            with torch.device("meta"):
                model = peft.get_peft_model(model, config)
        if self.fuse_for_training and any(map(is_norm, model.modules())):
            fuse_for_training_(model, *source.example(self))
        return model

    def _optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if self.optimizer in OPTIMIZERS[4:] and self.moments != "float32":
            raise ValueError(f"--moments needs one of torchfast's optimizers, not {self.optimizer}")
        match self.optimizer:
            case "adamw":
                return optim.AdamW(trained, moments=self.moments)
            case "sgd":
                return optim.SGD(trained, momentum=0.9, moments=self.moments)
            case "lion":
                return optim.Lion(trained, moments=self.moments)
            case "muon":
                return optim.Muon(optim.muon_groups(model), moments=self.moments)
            case "torch-adamw":
                return torch.optim.AdamW(trained)
        return None
