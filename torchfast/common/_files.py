"""Writes files atomically, and reads them without running pickled code."""

import glob
import os
import pickle
import shutil
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from torchfast.common import _text

PathLike = str | os.PathLike[str]
_ABANDONED_SECONDS = 600
# A file of `torch.save` is a zip archive. Its comment, at the very end, holds a checksum of all
# that comes before, so it still opens with a plain `torch.load`.
_COMMENT = b"torchfast crc32 %08x"
_COMMENT_BYTES = len(_COMMENT % 0)
_END_RECORD, _END_RECORD_BYTES = b"PK\x05\x06", 22  # its last two bytes are the comment's length


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces `path` once it is complete and flushed to disk."""
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:50]}."
    draft = target.with_name(f"{prefix}{uuid.uuid4().hex[:8]}.partial")
    for old in target.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):  # a leftover of a killed process
            if time.time() - old.stat().st_mtime > _ABANDONED_SECONDS:
                old.unlink()
    try:
        with draft.open("x+b") as file:
            with suppress(OSError):  # the target may not exist yet
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    flush_to_disk(target.parent)


def flush_to_disk(folder: Path) -> None:
    with suppress(OSError):  # some systems cannot fsync a folder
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
        size = file.seek(-2, os.SEEK_END) + file.write(_COMMENT_BYTES.to_bytes(2, "little"))
        file.write(_COMMENT % _checksum(file, size))


def load(
    path: PathLike, kind: str, version: int, *, mmap: bool = False, verify: bool = True
) -> dict[str, Any]:
    """Loads the dict that `save` wrote to `path` onto the CPU, with `weights_only=True`.

    It raises ValueError unless the entries "kind" and "format" equal `kind` and `version`. `verify`
    checks the file's checksum first, and `mmap` is passed to `torch.load`.
    """
    path = Path(path).expanduser()
    with path.open("rb") as file, suppress(zipfile.BadZipFile):  # `verify_checksum` reports it
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is truncated, or is not a torchfast {kind}")
    try:
        if verify:
            verify_checksum(path)
        state = torch.load(path, "cpu", weights_only=True, mmap=mmap)
    except (RuntimeError, pickle.UnpicklingError, EOFError, zipfile.BadZipFile) as error:
        problem = _text.brief(error)
        raise ValueError(f"{path} is damaged, or is not a torchfast {kind} ({problem})") from error
    if not isinstance(state, dict) or state.get("kind") != kind:
        raise ValueError(f"{path} is not a torchfast {kind}")
    require_format(state.get("format"), version, str(path))
    return state


def _checksum(file: BinaryIO, size: int) -> int:
    """The CRC-32 of the first `size` bytes. The file's position is left just after them."""
    checksum = file.seek(0)
    for start in range(0, size, 1 << 22):
        checksum = zlib.crc32(file.read(min(size - start, 1 << 22)), checksum)
    return checksum


def verify_checksum(path: Path) -> None:
    with path.open("rb") as file:
        size = file.seek(-_END_RECORD_BYTES, os.SEEK_END) + _END_RECORD_BYTES
        if not file.read().startswith(_END_RECORD):  # the archive ends in a comment
            if _COMMENT % _checksum(file, size - _COMMENT_BYTES) != file.read():
                raise zipfile.BadZipFile("its checksum does not match")
            return
    # Older files have only the checksums of their entries, which torch writes but never reads.
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as file:
                while entry.CRC and file.read(1 << 22):
                    pass


def require_format(found: object, version: int, what: str) -> None:
    if found != version:
        raise ValueError(
            f"{what} has format {found!r}, but this torchfast reads format {version}; upgrade it"
        )
