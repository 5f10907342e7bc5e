"""The model and the example that several subcommands take."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common._extras import import_transformers
from torchfast.common._factory import load_factory
from torchfast.common._wrappers import require_module


def add_arguments(parser: argparse.ArgumentParser, needs_input: bool = True) -> None:
    parser.add_argument(
        "model",
        help="package.module:factory, timm:NAME, or the folder or hub name of a transformers model",
    )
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


def _build(name: str, is_pretrained: bool) -> nn.Module:
    library, colon, rest = name.partition(":")
    if library == "timm":
        import timm

        return timm.create_model(rest, pretrained=is_pretrained)
    is_folder = Path(name).expanduser().joinpath("config.json").is_file()
    if is_folder or ("/" in name and not colon and not name.endswith(".py")):
        return _from_transformers(str(Path(name).expanduser()), is_pretrained)
    factory = load_factory(name)
    return factory if isinstance(factory, nn.Module) else factory()


def _from_transformers(name: str, is_pretrained: bool) -> nn.Module:
    """The class that the config names, or else the bare model. No code of the hub is run."""
    transformers = import_transformers()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False
    named = (getattr(transformers, each, None) for each in config.architectures or ())
    kind: Any = next(filter(None, named), None) or transformers.MODEL_MAPPING[type(config)]
    if is_pretrained:
        return kind.from_pretrained(name, config=config, dtype=torch.float32)
    return kind(config)


def load(
    options: argparse.Namespace, is_pretrained: bool = False
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """With `is_pretrained`, a model of timm or transformers gets its published weights."""
    model = _build(options.model, is_pretrained)
    require_module(model, f"the result of {options.model}")
    # Floats stay unallocated, as only their shape may be needed.
    return model, tuple(x if x.is_floating_point() else x.contiguous() for x in options.input)
