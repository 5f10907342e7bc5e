"""Count the memory of a training step, and tell whether it fits a GPU."""

import argparse
import dataclasses
import json
import re
from functools import cache, partial
from typing import Any

import torch

from torchfast.cli import model
from torchfast.cli.planned_run import OPTIMIZERS, Run, Source
from torchfast.common import _checks, _text
from torchfast.flops.peaks import Gpu, gpu_named
from torchfast.memory.batches import MOST_SAMPLES, certain_peak, largest_fitting
from torchfast.memory.report import in_units
from torchfast.ops.optim.moments import FORMATS

_DTYPES = "float32", "bfloat16", "float16"
_UNITS = {"gib": 2**30, "gb": 10**9, "mib": 2**20, "mb": 10**6}
_RESERVE = 0.08  # of a GPU's memory, for what a count leaves out


def configure(parser: argparse.ArgumentParser) -> None:
    model.add_arguments(parser, needs_input=False)
    add = parser.add_argument
    add(
        "--seq-len",
        type=int,
        help="the model is then a transformers config: a folder, file or hub name",
    )
    add("--batch", type=int, help="samples on one device; by default 1, or as in --input")
    add("--accumulate", type=int, default=1, help="batches in a step")
    add("--dtype", choices=_DTYPES, default="float32", help="of the weights")
    add("--autocast", choices=_DTYPES[1:])
    add("--optimizer", choices=OPTIMIZERS, default="adamw", help="none counts inference")
    add("--moments", choices=FORMATS, default="float32")
    add("--ema", action="store_true", help="keep a float32 average of the trained weights")
    add("--lora-rank", type=int, help="train a LoRA on all Linear layers")
    add("--quantize", choices=("4bit", "8bit"), help="the Linear layers, as bitsandbytes does")
    add("--loss-chunks", type=int, help="compute a language model's logits in this many parts")
    add("--checkpointing", action="store_true", help="recompute each block's activations")
    add("--fuse-for-training", action="store_true", help="as after fuse_for_training_")
    add("--shards", type=int, help="count one of this many ranks under FSDP2")
    add("--param-dtype", choices=_DTYPES[1:], help="FSDP2's mixed precision, reduced in float32")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="whose kernels to assume")
    add("--card", help="such as H100, A100-80GB or 'RTX 4090'; it gives the budget and the time")
    add("--budget", type=_bytes, help="such as 20GiB")
    add("--mfu", type=float, default=0.4, help="the utilisation to assume for the time")
    add("--json", action="store_true", help="print all as JSON")


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *([gm]i?b)", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} must read like 20GiB or 500MB")
    return int(float(match[1]) * _UNITS[match[2]])


def run(options: argparse.Namespace) -> None:
    gpu, budget = _gpu_and_budget(options.card, options.budget)
    mfu, source = _checks.real("--mfu", options.mfu, 0.001, 1), Source(options)
    settings = {each.name: getattr(options, each.name) for each in dataclasses.fields(Run)}
    for name in ("dtype", "autocast", "param_dtype"):
        settings[name] = settings[name] and getattr(torch, settings[name])
    batch = source.batch if options.batch is None else options.batch
    settings["batch"] = _checks.integer("--batch", batch, 1)
    planned = Run(**settings)
    memory_of = cache(partial(Run.memory, source=source))
    report, found = memory_of(planned), dict[str, Any]()

    def peak_with(size: int) -> int:
        return certain_peak(memory_of(dataclasses.replace(planned, batch=size)))

    if budget is not None and report.method == "guess":
        found = {"budget": budget, "fits": None}
    elif budget is not None:
        found = {"budget": budget, "fits": report.peak <= budget}
        found["largest_batch"] = largest_fitting(peak_with, budget, batch)
        remedies = () if found["fits"] else planned.remedies(source)
        peaks = sorted((memory_of(changed).peak, name) for name, changed in remedies)
        found["remedies"] = {name: peak for peak, name in peaks if peak < report.peak}
    if gpu and report.method != "guess" and (seconds := planned.seconds(source, gpu, mfu)):
        found |= {"mfu": mfu, "seconds_per_step": seconds}
    if options.json:
        print(json.dumps(report.to_dict() | found, indent=2))
    else:
        print(f"{report}{_verdict(report.peak, found)}")


def _gpu_and_budget(name: str | None, budget: int | None) -> tuple[Gpu | None, int | None]:
    if name is None:
        return None, budget
    if (gpu := gpu_named(name)) is None:
        raise ValueError(f"the GPU {name!r} is not known; give --budget instead")
    in_name = re.search(r"(\d+)GB", name, re.IGNORECASE)
    gibibytes = gpu.gibibytes or (in_name and 0.99 * int(in_name[1]))
    if budget is None and not gibibytes:
        raise ValueError(f"the {name} comes in several sizes; add one, as in A100-80GB")
    return gpu, int((gibibytes or 0) * 2**30 * (1 - _RESERVE)) if budget is None else budget


def _verdict(peak: int, found: dict[str, Any]) -> str:
    lines = [""] * 2 * bool(found)
    if (budget := found.get("budget")) is not None and found["fits"] is None:
        lines.append(
            "A guess cannot tell whether it fits. Give count_memory real weights and data."
        )
    elif budget is not None:
        largest = found["largest_batch"]
        lines.append(
            f"It {'fits' if found['fits'] else 'does not fit'} into {in_units(budget)}. "
            + (
                f"The largest batch is {'at least ' * (largest == MOST_SAMPLES)}{largest:,}."
                if largest
                else "No batch does."
            )
        )
    if "seconds_per_step" in found:
        lines.append(
            f"A step takes {found['seconds_per_step']:.3g} s at an MFU of {found['mfu']:.0%}."
        )
    if remedies := found.get("remedies"):
        rows = [
            (name, in_units(peak - new), in_units(new), "yes" if new <= budget else "no")
            for name, new in remedies.items()
        ]
        lines += ["", _text.table(("Each by itself", "Saves", "Peak", "Fits"), rows)]
    return "\n".join(lines)
