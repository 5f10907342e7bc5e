"""Samples as MDS shards, with the columns uid, x (jpeg) and y (png)."""

import hashlib
import os
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torchfast.common import _files
from torchfast.common._extras import needing
from torchfast.data import ade20k
from torchfast.data.images import Sample, as_labels, as_photo, errors_prefixed

with needing("streaming"):
    from streaming import StreamingDataset

# mosaicml-streaming lets only one dataset at a time use a cache.
_open: WeakValueDictionary[tuple[str | None, str, str], Any] = WeakValueDictionary()


class Shards:
    """A map-style dataset of the (image, mask) samples in one split's MDS shard files.

    It indexes a StreamingDataset, whose own iterator would repeat samples to even out the ranks.
    """

    _mask_orientation: str | None = None  # the default for pickles without this attribute

    def __init__(
        self, remote: str | None, local: str, split: str, mask_orientation: str | None = None
    ) -> None:
        self._mask_orientation = mask_orientation
        remote, local = remote and os.path.expanduser(remote), os.path.expanduser(local)
        self._name, self._has_masks = f"{remote or local}/{split}", split != "test"
        if "://" not in self._name and not any(
            Path(top, split, "index.json").exists() for top in (remote or local, local)
        ):
            raise FileNotFoundError(
                f"{self._name} has no index.json; `torchfast data convert` writes it"
            )
        if remote:
            _bind_cache_to_remote(Path(local, split), remote, split)
        self._dataset: Any = _open.get(key := (remote, local, split))
        if self._dataset is None:
            options = {"remote": remote, "local": local, "split": split, "batch_size": 1}
            self._dataset = _open[key] = StreamingDataset(**options)

    def __len__(self) -> int:
        return self._dataset.num_samples

    def __getitem__(self, index: int) -> Sample:
        with errors_prefixed(f"{self._name}, sample {index}"):
            sample = self._dataset[index]
            if missing := {"uid", "x", "y" if self._has_masks else "x"} - sample.keys():
                raise ValueError(f"it has no column {min(missing)}")
        with errors_prefixed(f"{self._name}, sample {sample['uid']!r}"):
            photo = as_photo(sample["x"])
            if not self._has_masks:
                return photo.upright, None
            labels = as_labels(sample["y"], photo, ade20k.CLASSES, self._mask_orientation)
            return photo.upright, labels


def _bind_cache_to_remote(cache: Path, remote: str, split: str) -> None:
    """Records which remote a cache belongs to, and raises if it belongs to another.

    StreamingDataset would otherwise serve the cached shards of the wrong remote.
    """
    index, note = Path(remote, split, "index.json"), cache / "origin.txt"
    origin = hashlib.sha256(index.read_bytes() if index.exists() else remote.encode()).hexdigest()
    if not note.exists():
        with _files.replacing(note) as file:
            file.write(origin.encode())
    elif note.read_text() != origin and (index.exists() or "://" in remote):
        raise ValueError(
            f"{cache} caches other shards than {remote}; empty it, or set another local folder"
        )
