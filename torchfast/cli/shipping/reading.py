"""Reads a checkpoint file or folder into dicts and lists, without running any pickled code."""

import dataclasses
import enum
import json
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from torchfast.common import _files, _text
from torchfast.common._extras import needing


def read(path: Path) -> Any:
    """Reads a checkpoint. A damaged file raises a one-line ValueError with the file's name."""
    if path.is_dir():
        return _read_folder(path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{" or path.suffix == ".safetensors"
    if is_safetensors:
        with needing("export"):
            from safetensors.torch import load_file
    try:
        return load_file(path) if is_safetensors else _read_pickle(path)
    except Exception as error:  # a damaged file can make a parser raise anything
        problem = "" if isinstance(error, pickle.UnpicklingError) else f" ({_text.brief(error)})"
        raise ValueError(
            f"{path} is damaged, or is not a torch.save or safetensors file that can be read "
            f"without running its code{problem}. If it is intact and you trust it, load it "
            "yourself and save its state_dict"
        ) from error


class _Dict:
    """A stub for a class that `weights_only` rejects, such as a training script's options."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()  # unlike a dict, it accepts attributes as well as items


class _List:
    def __new__(cls, *args: Any) -> Any:
        return []


class _Opaque:
    """A stub for a class whose pickled state is not a dict."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _stub_for(name: str) -> type:
    if name.startswith(("numpy.", "functools.")):
        return _Opaque
    return _List if name.endswith(("deque", "List")) else _Dict


def _read_pickle(path: Path) -> Any:
    untrusted = []
    if zipfile.is_zipfile(path):
        _files.verify_checksum(path)
        untrusted = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stubs: list[Any] = [(_stub_for(name), name) for name in untrusted]
    with torch.serialization.safe_globals(stubs):
        return torch.load(path, "cpu", weights_only=True)


def _read_folder(folder: Path) -> Any:
    from torchfast.train import checkpoints, folders

    for each in (folder, *reversed(checkpoints.existing(str(folder)))):
        if folders.is_checkpoint(each):
            folders.verify_checksums(each)
            return {each.name: _read_distributed(each)}
    known = "model.pt", "ema.pt", "model.safetensors", "torchfast_ema.pt"
    found = {name: read(folder / name) for name in known if (folder / name).is_file()}
    if (index := folder / "model.safetensors.index.json").is_file():
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        found["model.safetensors"] = {k: v for n in names for k, v in read(folder / n).items()}
    if found:
        return found
    others = _text.some(sorted(path.name for path in folder.iterdir())) or "nothing"
    raise ValueError(
        f"{folder} holds neither a checkpoint of fit nor a saved model; "
        f"name a file or folder in it: {others}"
    )


class _IndexUnpickler(pickle.Unpickler):
    """Unpickles the index of torch.distributed.checkpoint, allowing only its plain data classes."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in {("torch", "Size"), ("torch.serialization", "_get_layout")}:
            return super().find_class(module, name)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        home = "torch.distributed.checkpoint"
        if module in (f"{home}.metadata", f"{home}.filesystem") and "." not in name:
            found = super().find_class(module, name)
            if dataclasses.is_dataclass(found) or isinstance(found, enum.EnumMeta):
                return found
        return _Opaque


def _read_distributed(folder: Path) -> dict[str, dict[str, torch.Tensor]]:
    """The weights and their average in a checkpoint of `fit`."""
    import torch.distributed.checkpoint as dcp

    from torchfast.train.checkpoints import read_or_write

    try:
        with (folder / ".metadata").open("rb") as file:
            index = _IndexUnpickler(file).load()
        flat = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in index.state_dict_metadata.items()
            if key.startswith(("model/", "ema/"))
        }
    except Exception as error:
        raise ValueError(f"{folder / '.metadata'} is damaged ({_text.brief(error)})") from error
    reader = dcp.FileSystemReader(folder)
    vars(reader)["read_metadata"] = lambda *args, **kwargs: index
    read_or_write(dcp.load, flat, folder, storage_reader=reader)
    weights: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in flat.items():
        kind, _, name = key.partition("/")
        weights.setdefault(kind, {})[name] = tensor
    return weights
