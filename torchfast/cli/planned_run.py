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
from torchfast.cli import chunked_loss, language_model, quantized
from torchfast.cli import model as models
from torchfast.common import _checks
from torchfast.common._extras import needing
from torchfast.common._running import Example
from torchfast.flops import count_flops
from torchfast.flops.peaks import Gpu, share_of_convolutions
from torchfast.fold.planner import is_norm
from torchfast.memory import MemoryReport, count_memory
from torchfast.memory.sharding import Precision, blocks_in

OPTIMIZERS = "adamw", "sgd", "lion", "muon", "torch-adamw", "none"


class Source:
    """Builds the command line's model on the meta device, and makes example batches for it."""

    def __init__(self, options: argparse.Namespace) -> None:
        if (options.input is None) == (options.seq_len is None):
            raise ValueError("give either --input with a factory, or --seq-len with a config")
        self._length, self._inputs = options.seq_len, options.input
        if options.seq_len is not None:
            _checks.integer("--seq-len", options.seq_len, 1)
            self.model, self.batch = language_model.on_meta(options.model), 1
        else:
            try:
                with torch.device("meta"):
                    self.model = models.load(options)[0]
            except (RuntimeError, NotImplementedError):  # its constructor reads values
                self.model = models.load(options)[0].to("meta")
            self.batch = len(options.input[0])
        self.is_pretrained = hasattr(self.model, "config")  # of transformers or diffusers
        self.has_chunkable_loss = self._length is not None and chunked_loss.suits(self.model)
        self.quantization = quantized.config_of(self.model)

    def example(self, run: "Run") -> Example:
        if self._length is None:
            shapes = (
                ((run.batch, *each.shape[1:]) if len(each) == self.batch else each.shape, each)
                for each in self._inputs
            )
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
    quantize: str | None
    loss_chunks: int | None
    param_dtype: torch.dtype | None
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
        if self.param_dtype and not self.shards:
            raise ValueError("--param-dtype is FSDP2's mixed precision, so it needs --shards")
        if self.param_dtype:
            options["mp_policy"] = Precision(self.param_dtype, torch.float32)
        ema = self.ema and ModelEMA(model, trainable_only=True)
        return count_memory(
            model, *source.example(self), optimizer=self._optimizer(model), ema=ema, **options
        )

    def seconds(self, source: Source, gpu: Gpu, mfu: float) -> float | None:
        """Estimates the seconds of one step, if `gpu` reaches the share `mfu` of its peak FLOP/s.

        `source` gives the model and its batch. Returns None if the GPU's peak in this run's dtype
        is not known.
        """
        model = self._model(source, is_quantized=False)  # the products are the same
        report = count_flops(model, *source.example(self), backward=self.is_training)
        peak = gpu.peak(
            self.autocast or self.param_dtype or self.dtype, share_of_convolutions(report)
        )
        return peak and self.accumulate * report.model_flops / (mfu * peak)

    def remedies(self, source: Source) -> Iterator[tuple[str, "Run"]]:
        """Yields each change that could save memory, as command-line options and the changed `Run`.

        `source` holds the model, which decides which changes apply.
        """
        trains, is_ours = self.is_training, self.optimizer in OPTIMIZERS[:4]
        shards, is_float32 = 2 * self.shards if self.shards else 8, self.dtype.itemsize > 2
        can_adapt = trains and source.is_pretrained and find_spec("peft")
        can_quantize = (
            (can_adapt or not trains) and source.is_pretrained and find_spec("bitsandbytes")
        )
        rank = self.lora_rank or (16 if trains else None)
        half: dict[str, Any] = {"batch": self.batch // 2, "accumulate": 2 * self.accumulate}
        changes: list[tuple[Any, dict[str, Any]]] = [
            (self.batch > 1, half),
            (is_float32, {"dtype": torch.bfloat16, "autocast": None, "param_dtype": None}),
            (trains, {"checkpointing": True}),
            (trains and any(map(is_norm, source.model.modules())), {"fuse_for_training": True}),
            (trains and source.has_chunkable_loss, {"loss_chunks": self.loss_chunks or 8}),
            (self.optimizer == "torch-adamw", {"optimizer": "adamw"}),
            (is_ours and self.moments == "float32", {"moments": "bfloat16"}),
            (is_ours, {"moments": "packed"}),
            (True, {"ema": False}),
            (can_adapt, {"lora_rank": rank}),
            (can_quantize and not source.quantization, {"quantize": "4bit", "lora_rank": rank}),
            (True, {"shards": shards}),
            (is_float32, {"shards": self.shards or 8, "param_dtype": torch.bfloat16}),
        ]
        for applies, change in changes:
            new = {name: value for name, value in change.items() if value != getattr(self, name)}
            if applies and new:
                options = (
                    _as_option(name, value) for name, value in new.items() if value is not None
                )
                yield " ".join(options), dataclasses.replace(self, **new)

    def _model(self, source: Source, is_quantized: bool = True) -> nn.Module:
        model: Any = nn.Module.to(copy.deepcopy(source.model), self.dtype)
        if (self.quantize or source.quantization) and self.is_training and not self.lora_rank:
            raise ValueError("quantized weights cannot be trained; add --lora-rank")
        if is_quantized and (self.quantize or source.quantization):
            quantized.quantize_(model, self.quantize, source.quantization, self.dtype)
        model.train(self.is_training)
        if self.checkpointing and getattr(model, "_supports_gradient_checkpointing", False):
            model.enable_gradient_checkpointing()  # of diffusers
        elif self.checkpointing and getattr(model, "supports_gradient_checkpointing", False):
            enable = getattr(model, "activation_checkpointing_enable", None)  # its newer name
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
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
        if self.loss_chunks is not None and self.is_training:
            if not source.has_chunkable_loss:
                raise ValueError("--loss-chunks needs a decoder-only language model, and --seq-len")
            chunks = _checks.integer("--loss-chunks", self.loss_chunks, 1)
            model = chunked_loss.WithChunkedLoss(model, chunks)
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


def _as_option(name: str, value: Any) -> str:
    option = "--" + name.replace("_", "-")
    if value is False:
        return f"no {option}"
    return option if value is True else f"{option} {str(value).removeprefix('torch.')}"
