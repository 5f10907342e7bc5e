"""The model and the example that several subcommands take."""

import argparse
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common import _text
from torchfast.common._extras import import_transformers
from torchfast.common._factory import load_factory
from torchfast.common._wrappers import require_module


def add_arguments(parser: argparse.ArgumentParser, needs_input: bool = True) -> None:
    parser.add_argument(
        "model",
        help="package.module:factory, timm:NAME, the folder or hub name of a transformers model, "
        "or the folder of a diffusers model",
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


def build(
    name: str,
    arguments: Mapping[str, Any] = {},
    is_pretrained: bool = False,
    may_lack_weights: bool = False,
) -> nn.Module:
    """Builds the model that `name` stands for, with `arguments` for its factory or config.

    `name` is "timm:<model>", a diffusers folder, a transformers folder or hub name, or a Python
    factory or model. With `is_pretrained`, a model of those three libraries gets its published
    weights, and `may_lack_weights` accepts a transformers checkpoint that lacks some.
    """
    if name.startswith("timm:"):
        import timm

        return timm.create_model(name.removeprefix("timm:"), pretrained=is_pretrained, **arguments)
    if folder := _folder_of_diffusers(name):
        with errors_of_config(name):
            return _from_diffusers(folder, arguments, is_pretrained)
    if _is_of_transformers(name):
        with errors_of_config(name):
            return _from_transformers(
                str(Path(name).expanduser()), arguments, is_pretrained, may_lack_weights
            )
    if is_instance(name) and arguments:
        raise ValueError(f"{name} is a model already, and takes no arguments")
    model: Any = load_factory(name) if is_instance(name) else load_factory(name)(**arguments)
    require_module(model, f"the result of {name}")
    return model


def is_instance(name: str) -> bool:
    """Whether the name is that of a model which its Python module has built on import."""
    is_factory = not (
        name.startswith("timm:") or _is_of_transformers(name) or _folder_of_diffusers(name)
    )
    return is_factory and isinstance(load_factory(name), nn.Module)


@contextmanager
def errors_of_config(name: str) -> Iterator[None]:
    """Turns an unusual error in the `with` block into a ValueError that blames config `name`.

    A library may raise any error for a mistyped config. ValueError, OSError, ImportError and
    RuntimeError pass unchanged.
    """
    try:
        yield
    except (ValueError, OSError, ImportError, RuntimeError):
        raise
    except Exception as error:
        raise ValueError(f"the config of {name} is not valid: {_text.brief(error)}") from error


def _folder_of_diffusers(name: str) -> Path | None:
    """Returns the folder of the diffusers model at the path `name`, or None if there is none.

    For a pipeline, this is the subfolder of its denoiser: "transformer" or "unet".
    """
    for part in ("", "transformer", "unet"):
        path = Path(name).expanduser() / part / "config.json"
        if os.path.isfile(path) and b'"_diffusers_version"' in path.read_bytes():
            return path.parent
    return None


def _from_diffusers(folder: Path, arguments: Mapping[str, Any], is_pretrained: bool) -> nn.Module:
    import diffusers

    config = json.loads((folder / "config.json").read_bytes())
    kind = getattr(diffusers, config["_class_name"])
    if is_pretrained:
        return kind.from_pretrained(folder, **arguments)
    return kind.from_config(config, **arguments)


def _is_of_transformers(name: str) -> bool:
    is_folder = Path(name).expanduser().joinpath("config.json").is_file()
    return is_folder or ("/" in name and ":" not in name and not name.endswith(".py"))


def _from_transformers(
    name: str, arguments: Mapping[str, Any], is_pretrained: bool, may_lack_weights: bool
) -> nn.Module:
    """Builds the transformers model `name`, without running any code from the hub.

    The class is the one that the config names, or else the model without a head, and `arguments`
    override the config. `is_pretrained` loads the weights, and raises if some are missing, unless
    `may_lack_weights`.
    """
    transformers = import_transformers()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False
    for key, value in arguments.items():
        if not hasattr(config, key):
            raise ValueError(f"the config of {name} has no {key}")
        setattr(config, key, value)
    named = (getattr(transformers, each, None) for each in config.architectures or ())
    kind: Any = next(filter(None, named), None) or transformers.MODEL_MAPPING[type(config)]
    if not is_pretrained:
        return kind(config)
    model, loading = kind.from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    missing = sorted(key for key in loading["missing_keys"] if "num_batches_tracked" not in key)
    missing += sorted(key for key, *_ in loading["mismatched_keys"])
    if missing and not may_lack_weights:
        raise ValueError(
            f"{name} lacks the weights {_text.some(missing, 3)}. Give --weights, or "
            "--random-weights if that is what you want"
        )
    return model


def with_names_of(model: Any, saved: Any) -> Any:
    """Returns the checkpoint `saved` with its keys renamed to those of a transformers `model`.

    transformers saves some models under other keys, which only `from_pretrained` translates.
    `saved` is returned as it is if it needs no renaming or does not fit the model.
    """
    if not (type(model).__module__.startswith("transformers.") and isinstance(saved, dict)):
        return saved
    if "model.safetensors" in saved:
        return saved | {"model.safetensors": with_names_of(model, saved["model.safetensors"])}
    if (
        not all(isinstance(each, Tensor) for each in saved.values())
        or saved.keys() <= model.state_dict().keys()
    ):
        return saved
    loaded, loading = model.from_pretrained(
        None,
        config=model.config,
        state_dict=dict(saved),
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    return saved if any(loading.values()) else loaded.state_dict()


def load(options: argparse.Namespace) -> tuple[nn.Module, tuple[Tensor, ...]]:
    # Floats stay unallocated, as only their shape may be needed.
    inputs = tuple(x if x.is_floating_point() else x.contiguous() for x in options.input)
    return build(options.model), inputs
