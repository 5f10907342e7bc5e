"""Files that are written whole or not at all, and read without running code."""

import os
import pickle
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from torchfast import _text

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is complete and on the disk."""
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    flush_to_disk(target.parent)


def flush_to_disk(folder: Path) -> None:
    with suppress(OSError):  # some systems cannot do it for a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def save(state: Mapping[str, Any], path: PathLike) -> None:
    with replacing(path) as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch hides a full disk behind "unexpected pos"
            if isinstance(cause := error.__context__, OSError):
                raise OSError(cause.errno, cause.strerror, str(path)) from error
            raise


def load(path: PathLike, kind: str, version: int, *, mmap: bool = False) -> dict[str, Any]:
    """What `save` wrote, if its "kind" and "format" are as expected. Tensors are on the CPU."""
    path = Path(path).expanduser()
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is truncated, or is not a torchfast {kind}")
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=mmap)
    except (RuntimeError, pickle.UnpicklingError, EOFError) as error:
        problem = _text.brief(error)
        raise ValueError(f"{path} is damaged, or is not a torchfast {kind} ({problem})") from error
    if not isinstance(state, dict) or state.get("kind") != kind:
        raise ValueError(f"{path} is not a torchfast {kind}")
    require_format(state.get("format"), version, str(path))
    return state


def require_format(found: object, version: int, what: str) -> None:
    if found != version:
        raise ValueError(
            f"{what} has format {found!r}, but this torchfast reads format {version}; upgrade it"
        )
