"""Reads the samples of a split from a folder of images and masks."""

import unicodedata
from pathlib import Path

from torchfast.common import _files
from torchfast.data import ade20k
from torchfast.data.images import Image, Sample, as_labels, as_photo, errors_prefixed


class Folder:
    mask_orientation: str | None = None  # the default for pickles without this attribute

    def __init__(
        self, datadir: _files.PathLike, split: str, mask_orientation: str | None = None
    ) -> None:
        self.mask_orientation = mask_orientation
        if (folder := find(datadir, "images", split)) is None:
            raise FileNotFoundError(
                f"{datadir} has no folder images/{split} or images/{ade20k.FOLDERS[split]}"
            )
        images = _by_stem(folder, (".jpg", ".jpeg", ".png"))
        if not images:
            raise ValueError(f"{folder} holds no .jpg images")
        self.images, self._masks = list(images.values()), []
        if split != "test":
            labelled = find(datadir, "annotations", split)
            masks = _by_stem(labelled, (".png",)) if labelled else {}
            for stem in sorted(images.keys() - masks.keys()):
                raise FileNotFoundError(
                    f"{images[stem]} has no mask {stem}.png in annotations/{folder.name}"
                )
            self._masks = [masks[stem] for stem in images]

    def files(self) -> list[Path]:
        """Returns the paths of the split's image files, followed by those of its mask files."""
        return self.images + self._masks

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        with errors_prefixed(path := self.images[index]), path.open("rb") as file:
            photo = as_photo(Image.open(file))
        if not self._masks:
            return photo.upright, None
        with errors_prefixed(path := self._masks[index]), path.open("rb") as file:
            labels = as_labels(Image.open(file), photo, ade20k.CLASSES, self.mask_orientation)
        return photo.upright, labels


def find(datadir: _files.PathLike, kind: str, split: str) -> Path | None:
    """The folder of a split's "images" or "annotations", or None.

    The layouts of the official archives, ADEChallengeData2016/ and release_test/, are found too.
    """
    top = Path(datadir).expanduser()
    parents = [top / kind, top / "ADEChallengeData2016" / kind, top / "release_test"]
    folders = [parent / name for parent in parents for name in (split, ade20k.FOLDERS[split])]
    return next(filter(Path.is_dir, folders), None)


def composed(name: str) -> str:
    """The name in Unicode's NFC form. Files from macOS often have decomposed (NFD) accents."""
    return unicodedata.normalize("NFC", name)


def _by_stem(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir(), key=lambda path: Path(composed(path.name))):
        stem = composed(path.stem)
        is_wanted = path.suffix.lower() in suffixes and not path.name.startswith(".")
        if is_wanted and found.setdefault(stem, path) != path:
            raise ValueError(f"{path} and {found[stem].name} are the same sample; keep one")
    return found
