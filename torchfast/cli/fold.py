"""Fold a trained model, print the report, and write a checked .onnx or .pt2 file."""

import argparse
import ast
import hashlib
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import torchfast
from torchfast.cli import model
from torchfast.cli.shipping import exporting, reading, weights
from torchfast.common import _text
from torchfast.common._reach import tensors_in
from torchfast.common._running import Example
from torchfast.common._states import load_state
from torchfast.fold.verify import compare_results, run_in_eval_mode

_LEVELS: dict[str, Any] = {"none": False, "stable": True, "all": "all"}


def configure(parser: argparse.ArgumentParser) -> None:
    model.add_arguments(parser)
    add = parser.add_argument
    add(
        "--arg",
        action="append",
        default=[],
        type=_argument,
        metavar="NAME=VALUE",
        help="an argument of the model's constructor, such as num_classes=10",
    )
    add(
        "--weights",
        type=Path,
        help="a checkpoint: a file of torch.save or safetensors, or a folder",
    )
    add(
        "--take",
        metavar="NAME",
        help="which weights to load: average (the default, if present), live, or a listed name",
    )
    add("--random-weights", action="store_true", help="go on although weights may be untrained")
    add("-o", "--out", type=Path, required=True, help="a .onnx or .pt2 file")
    add("--reparameterize", choices=_LEVELS, default="all", help="which merges to make")
    add(
        "--dynamic-batch",
        action="store_true",
        help="the first axis of the inputs may have any size",
    )
    add("--float16", action="store_true", help="convert the weights and inputs after folding")
    add(
        "--output-name",
        action="append",
        default=[],
        metavar="NAME",
        help="once for each output tensor",
    )


def _argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"{text!r} must read like num_classes=10")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value


def run(options: argparse.Namespace) -> None:
    out, source = options.out.expanduser(), options.weights and options.weights.expanduser()
    if out.suffix not in exporting.WRITERS:
        raise ValueError(f"the output must end in .onnx or .pt2, unlike {out.name}")
    if source and out.exists() and out.samefile(source):
        raise ValueError(f"{out} is the file of the weights; choose another output")
    if options.take and not source:
        raise ValueError("--take chooses among the weights of --weights, so give --weights too")
    module = _with_weights(options, source) if source else _as_built(options)

    # torch.export treats an axis of length 1 as static, so the example has a batch of 2.
    batches = (2, 3, 1) if options.dynamic_batch else (None, None)
    generator = torch.Generator().manual_seed(0)
    example, *others = (
        tuple(_random_like(x, n, generator) for x in options.input) for n in batches
    )
    expected = [list(tensors_in(run_in_eval_mode(module, Example(x, {})))) for x in others]
    if (names := options.output_name) and not len(set(names)) == len(names) == len(expected[0]):
        raise ValueError(
            f"--output-name must give {len(expected[0])} different names, one for each output"
        )
    fused, report = torchfast.fuse_model(
        module, example, reparameterize=_LEVELS[options.reparameterize]
    )
    print(report)
    if options.float16:
        fused.half()
        example, *others = (tuple(map(_in_float16, inputs)) for inputs in (example, *others))

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fold-", dir=out.parent) as drafts:
        interface = exporting.Interface(example, options.dynamic_batch, names)
        run_file = exporting.WRITERS[out.suffix](fused, interface, Path(drafts, out.name))
        error, fits = compare_results(fused, expected, list(map(run_file, others)))
        if not fits:
            raise ValueError(
                f"the exported model differs from the original by up to {error:.3g}, "
                "so no file was written"
            )
        for draft in Path(drafts).iterdir():  # ONNX keeps weights beyond 2 GB in a second file
            draft.replace(out.with_name(draft.name))
    print(f"\nWrote {out}. On a new input it differs from the original by at most {error:.1e}.")


def _with_weights(options: argparse.Namespace, path: Path) -> nn.Module:
    checkpoint = reading.read(path)
    module = model.build(options.model, dict(options.arg))
    try:
        chosen = weights.choose(module, model.with_names_of(module, checkpoint), options.take)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    load_state(module, chosen.state)
    what = "the average" if chosen.kind == weights.AVERAGE else "the weights"
    print(f"Took {what} {chosen.name} of {path}.\n")
    return module


def _as_built(options: argparse.Namespace) -> nn.Module:
    """Builds the command line's model without a checkpoint. Raises if it may be untrained.

    The model is built under two seeds: weights that its factory loads from a file are equal under
    both. `--random-weights` skips the check.
    """
    digests, random_states = [], []
    for seed in (0,) if options.random_weights else (1, 0):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            module = None  # frees the first model
            module = model.build(options.model, dict(options.arg), True, options.random_weights)
            random_states.append(torch.get_rng_state())
        digests.append({name: _digest(p) for name, p in module.named_parameters()})
    assert module is not None
    if options.random_weights:
        return module
    advice = "Give --weights, or --random-weights if that is what you want"
    if random := [name for name, digest in digests[0].items() if digest != digests[1].get(name)]:
        raise ValueError(f"{options.model} has random weights: {_text.some(random, 3)}. {advice}")
    if torch.equal(*random_states) or model.is_instance(options.model):
        raise ValueError(f"nothing shows that the weights of {options.model} are trained. {advice}")
    return module


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data).digest()


def _random_like(tensor: Tensor, batch: int | None, generator: torch.Generator) -> Tensor:
    """Returns a random input like `tensor`. Integers are 1, valid as token ids and as a mask."""
    shape = (batch, *tensor.shape[1:]) if batch and tensor.ndim else tensor.shape
    if not tensor.is_floating_point():
        return tensor.new_ones(shape)
    return torch.randn(shape, generator=generator).to(tensor.dtype)


def _in_float16(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
