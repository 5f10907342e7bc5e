"""Samples as files."""

from pathlib import Path

from torchfast import _files
from torchfast.data import ade20k
from torchfast.data.images import Image, Sample, as_labels, as_rgb, naming


class Folder:
    def __init__(self, datadir: _files.PathLike, split: str) -> None:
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

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        with naming(path := self.images[index]), path.open("rb") as file:
            image = as_rgb(Image.open(file))
        if not self._masks:
            return image, None
        with naming(path := self._masks[index]), path.open("rb") as file:
            return image, as_labels(Image.open(file), image.size, ade20k.CLASSES)


def find(datadir: _files.PathLike, kind: str, split: str) -> Path | None:
    """Also as the official archives unpack: ADEChallengeData2016/, and release_test/testing."""
    top = Path(datadir).expanduser()
    parents = [top / kind, top / "ADEChallengeData2016" / kind, top / "release_test"]
    folders = [parent / name for parent in parents for name in (split, ade20k.FOLDERS[split])]
    return next(filter(Path.is_dir, folders), None)


def _by_stem(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        is_wanted = path.suffix.lower() in suffixes and not path.name.startswith(".")
        if is_wanted and found.setdefault(path.stem, path) != path:
            raise ValueError(f"{path} and {found[path.stem].name} are the same sample; keep one")
    return found
