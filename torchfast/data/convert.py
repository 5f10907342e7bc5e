"""Writes a folder's samples as MDS shards. A killed run resumes after its last whole shard."""

import hashlib
import io
import json
import os
import shutil
from itertools import takewhile
from pathlib import Path
from typing import Any

from torchfast.common import _files
from torchfast.common._extras import needing
from torchfast.common._progress import progress_bar
from torchfast.data import drafts, orientation
from torchfast.data.folder import Folder, composed
from torchfast.data.images import Image, Pixels

with needing("streaming"):
    from streaming import MDSWriter

Shard = dict[str, Any]  # an entry of index.json
_FINGERPRINT, _INDEX = "source.sha256", "index.json"


class Conversion:
    """Converts one dataset split from image files (`source`) to MDS shards in the folder `target`.

    `target` appears only when it is complete. The constructor raises if `target` exists and was not
    made from the same files and options.
    """

    def __init__(self, source: Folder, target: Path, shard_bytes: int) -> None:
        self.source, self.target, self._shard_bytes = source, target, shard_bytes
        self._fingerprint = _fingerprint(source, shard_bytes)
        self._is_finished()

    def run(self) -> int:
        """Checks the samples and writes them as MDS shards. Returns how many this call wrote.

        Samples that an earlier, interrupted run has put in complete shards are skipped.
        """
        if self._is_finished():
            return 0
        with drafts.draft_of(self.target) as draft:
            kept = self._complete_shards(shards := draft / "shards", draft / _INDEX)
            if not kept:
                self._begin(draft, shards)
            self._write(draft, shards, kept)
            shards.rename(self.target)
            _files.flush_to_disk(self.target.parent)
        return len(self.source) - _samples_in(kept)

    def _is_finished(self) -> bool:
        """Whether the output folder already holds all samples. Raises if it has other contents."""
        if not self.target.exists():
            return False
        if _samples_in(self._complete_shards(self.target, self.target / _INDEX)) != len(
            self.source
        ):
            raise FileExistsError(
                f"{self.target} exists, and is not known to come from these files and options; "
                "remove it, or choose another folder or --split"
            )
        return True

    def _complete_shards(self, folder: Path, index: Path) -> list[Shard]:
        """Returns the leading shards of `index` that are complete in `folder`.

        The result is empty if `folder` was written from other files or options.
        """

        def is_complete(shard: Shard) -> bool:
            path = folder / shard["raw_data"]["basename"]
            return path.exists() and path.stat().st_size == shard["raw_data"]["bytes"]

        try:
            if (folder / _FINGERPRINT).read_text() != self._fingerprint:
                return []
            return list(takewhile(is_complete, json.loads(index.read_bytes())["shards"]))
        except (OSError, ValueError, KeyError):
            return []

    def _begin(self, draft: Path, shards: Path) -> None:
        """Starts the conversion anew in the working folder `draft`, by emptying its `shards`.

        The hash of the source files and options is then written there. The old index is deleted
        first, so that the new hash cannot make it look valid.
        """
        (draft / _INDEX).unlink(missing_ok=True)
        shutil.rmtree(shards, ignore_errors=True)
        shards.mkdir()
        (shards / _FINGERPRINT).write_text(self._fingerprint)
        _files.flush_to_disk(shards / _FINGERPRINT)

    def _write(self, draft: Path, shards: Path, kept: list[Shard]) -> None:
        """Writes to the folder `shards` the samples that follow the finished shards `kept`.

        MDSWriter needs an empty folder of its own, so it writes inside the working folder `draft`,
        and each finished file is then moved to `shards`.
        """
        shutil.rmtree(fresh := (draft / "writing").resolve(), ignore_errors=True)
        columns = {"uid": "bytes", "x": "jpeg"} | (
            {} if self.source[0][1] is None else {"y": "png"}
        )
        writer = MDSWriter(out=str(fresh), columns=columns, size_limit=self._shard_bytes)
        writer.shards.extend(kept)  # the next shard's number and the index depend on this list
        count, saved = len(self.source), len(kept)
        with writer, progress_bar() as bar:
            task = bar.add_task(self.target.name, total=count, completed=_samples_in(kept))
            for index in range(_samples_in(kept), count):
                writer.write(_encoded(self.source, index))
                if len(writer.shards) > saved:
                    _move_files(fresh, shards)
                    with _files.replacing(draft / _INDEX) as file:
                        file.write(json.dumps({"shards": writer.shards}).encode())
                    saved = len(writer.shards)
                bar.advance(task)
        _move_files(fresh, shards)


def _samples_in(shards: list[Shard]) -> int:
    return sum(shard["samples"] for shard in shards)


def _move_files(source: Path, target: Path) -> None:
    for path in list(source.iterdir()):
        _files.flush_to_disk(path)
        path.replace(target / path.name)
    _files.flush_to_disk(target)


def _fingerprint(source: Folder, shard_bytes: int) -> str:
    """A hash of all that decides the shards' bytes: the options, and each file's name and bytes."""
    digest = hashlib.sha256(json.dumps([shard_bytes, source.mask_orientation]).encode())
    for path in source.files():
        data = path.read_bytes()
        digest.update(json.dumps([composed(path.name), len(data)]).encode() + data)
    return digest.hexdigest()


def _encoded(source: Folder, index: int) -> dict[str, Any]:
    """Encodes a sample. A JPEG keeps its bytes and EXIF tag; other images become upright JPEGs."""
    (image, labels), path = source[index], source.images[index]
    with Image.open(path) as original:
        is_jpeg = original.format in ("JPEG", "MPO")
        stored_as = orientation.orientation_of(original) if is_jpeg else orientation.UPRIGHT
    return {
        "uid": os.fsencode(composed(path.stem)),
        "x": path.read_bytes() if is_jpeg else image,
        "y": None if labels is None else _png(labels, stored_as),
    }


def _png(labels: Pixels, stored_as: int) -> bytes:
    """Encodes an upright segmentation mask as a PNG with the EXIF orientation `stored_as`.

    That is the orientation of its photo, so the two align whether or not a reader applies EXIF.
    """
    tags = Image.Exif()
    if stored_as != orientation.UPRIGHT:
        tags[orientation.TAG] = stored_as
    file = io.BytesIO()
    orientation.to_stored(Image.fromarray(labels), stored_as).save(file, "PNG", exif=tags or None)
    return file.getvalue()
