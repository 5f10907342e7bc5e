"""Samples as MDS shards, with the columns uid, x (jpeg) and y (png)."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torchfast import _files
from torchfast._extras import needing
from torchfast._progress import progress_bar
from torchfast.data import ade20k
from torchfast.data.folder import Folder
from torchfast.data.images import Image, Sample, as_labels, as_rgb, naming

with needing("streaming"):
    from streaming import MDSWriter, StreamingDataset

# The library lets only one dataset at a time use a cache.
_open: WeakValueDictionary[tuple[str | None, str, str], Any] = WeakValueDictionary()


class Shards:
    """Read by index: the library's own iterator repeats samples to make the ranks even."""

    def __init__(self, remote: str | None, local: str, split: str) -> None:
        remote, local = remote and os.path.expanduser(remote), os.path.expanduser(local)
        self._name, self._has_masks = f"{remote or local}/{split}", split != "test"
        if "://" not in self._name and not any(
            Path(top, split, "index.json").exists() for top in (remote or local, local)
        ):
            raise FileNotFoundError(
                f"{self._name} has no index.json; `torchfast data convert` writes it"
            )
        if remote:
            _claim(Path(local, split), remote, split)
        self._dataset: Any = _open.get(key := (remote, local, split))
        if self._dataset is None:
            options = {"remote": remote, "local": local, "split": split, "batch_size": 1}
            self._dataset = _open[key] = StreamingDataset(**options)

    def __len__(self) -> int:
        return self._dataset.num_samples

    def __getitem__(self, index: int) -> Sample:
        with naming(f"{self._name}, sample {index}"):
            sample = self._dataset[index]
            if missing := {"uid", "x", "y" if self._has_masks else "x"} - sample.keys():
                raise ValueError(f"it has no column {min(missing)}")
        with naming(f"{self._name}, sample {sample['uid']!r}"):
            image = as_rgb(sample["x"])
            return image, as_labels(
                sample["y"], image.size, ade20k.CLASSES
            ) if self._has_masks else None


def _claim(cache: Path, remote: str, split: str) -> None:
    """The library would serve whatever a cache holds, from whichever remote it came."""
    index, note = Path(remote, split, "index.json"), cache / "origin.txt"
    origin = hashlib.sha256(index.read_bytes() if index.exists() else remote.encode()).hexdigest()
    if not note.exists():
        with _files.replacing(note) as file:
            file.write(origin.encode())
    elif note.read_text() != origin and (index.exists() or "://" in remote):
        raise ValueError(f"{cache} caches other shards than {remote}; empty it, or choose another")


def convert(source: Folder, target: Path, shard_bytes: int) -> None:
    """Checks each sample, and keeps the bytes of a JPEG. `target` appears when it is complete."""
    target.parent.mkdir(parents=True, exist_ok=True)
    columns = {"uid": "bytes", "x": "jpeg"} | ({} if source[0][1] is None else {"y": "png"})
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as parent:
        draft = Path(parent, "shards").resolve()
        writer = MDSWriter(out=str(draft), columns=columns, size_limit=shard_bytes)
        with writer, progress_bar() as bar:
            for index in bar.track(range(len(source)), description=target.name):
                (image, mask), path = source[index], source.images[index]
                with Image.open(path) as original:
                    x = original if original.format in ("JPEG", "MPO") else image
                    y = None if mask is None else Image.fromarray(mask)
                    writer.write({"uid": os.fsencode(path.stem), "x": x, "y": y})
        draft.rename(target)
    _files.flush_to_disk(target.parent)
