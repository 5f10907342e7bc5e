"""The model and the example that several subcommands take."""

import argparse

import torch
from torch import Tensor, nn

from torchfast.common._factory import load_factory
from torchfast.common._wrappers import require_module


def add_arguments(parser: argparse.ArgumentParser, needs_input: bool = True) -> None:
    parser.add_argument("model", help="package.module:factory, a function that returns the model")
    parser.add_argument(
        "--input",
        action="append",
        required=needs_input,
        type=_zeros,
        metavar="SHAPE[:DTYPE]",
        help="such as 1,3,224,224 or 1,128:int64; once for each argument of the model",
    )


def _zeros(text: str) -> Tensor:
    sizes, _, name = text.partition(":")
    dtype = getattr(torch, name.strip().lower() or "float32", None)
    shape = sizes.lower().replace("x", ",").strip("()[] ,").split(",")
    if not isinstance(dtype, torch.dtype) or not all(size.strip().isdecimal() for size in shape):
        raise argparse.ArgumentTypeError(f"{text!r} must read like 1,3,224,224 or 1,128:int64")
    return torch.zeros((), dtype=dtype).expand(*map(int, shape))


def load(options: argparse.Namespace) -> tuple[nn.Module, tuple[Tensor, ...]]:
    factory = load_factory(options.model)
    model = factory if isinstance(factory, nn.Module) else factory()
    require_module(model, f"the result of {options.model}")
    # Floats stay unallocated, as only their shape may be needed.
    return model, tuple(x if x.is_floating_point() else x.contiguous() for x in options.input)
