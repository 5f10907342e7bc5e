"""ADE20kConfig."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from torchfast import _checks
from torchfast._config import Config
from torchfast.data import ade20k
from torchfast.data.loader import Loader
from torchfast.data.synthetic import Synthetic

MAX_SIDE = 8192


@dataclass(frozen=True, kw_only=True)
class Sizes(Config):
    base_size: int = 512
    min_resize_scale: float = 0.5
    max_resize_scale: float = 2.0
    final_size: int = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("base_size", "min_resize_scale", "max_resize_scale", "final_size")
        if self.max_resize_scale < self.min_resize_scale:
            raise ValueError(
                f"max_resize_scale must be at least min_resize_scale, {self.min_resize_scale}"
            )
        if self.base_size * self.min_resize_scale < 1:
            raise ValueError("base_size times min_resize_scale is less than a pixel")
        if max(self.base_size * self.max_resize_scale, self.final_size) > MAX_SIDE:
            raise ValueError(f"the sizes lead to a side of more than {MAX_SIDE} pixels, the limit")


@dataclass(frozen=True, kw_only=True)
class ADE20kConfig(Sizes):
    """ADE20K from one source: `datadir`, `use_synthetic`, or `remote` and `local`.

    `shuffle` and `drop_last` are by default true for training only.
    """

    split: Literal["train", "val", "test"] = "train"
    datadir: str | None = None
    use_synthetic: bool = False
    synthetic_pool: int = 100
    remote: str | None = None
    local: str | None = None
    ignore_background: bool = True
    shuffle: bool | None = None
    drop_last: bool | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        official = {folder: split for split, folder in ade20k.FOLDERS.items()}
        self._set("split", official.get(str(self.split).lower(), self.split))
        super().__post_init__()
        self._require_positive("synthetic_pool")
        _checks.integer("seed", self.seed)
        if bool(self.datadir) + self.use_synthetic + bool(self.remote or self.local) != 1:
            raise ValueError("give one source: datadir, use_synthetic=True, or remote and local")
        if self.remote and not self.local:
            raise ValueError("remote needs local, the folder in which its shards are cached")

    def loader(
        self,
        batch_size: int,
        num_workers: int = 0,
        *,
        device: torch.device | str = "cpu",
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> Loader:
        """Batches of `(images, masks)` on `device`. `batch_size` is that of one rank."""
        training, device = self.split == "train", torch.device(device)
        return Loader(
            self._samples(device),
            _checks.integer("batch_size", batch_size, 1),
            _checks.integer("num_workers", num_workers) * (not self.use_synthetic),
            device=device,
            memory_format=memory_format,
            shuffle=training if self.shuffle is None else self.shuffle,
            drop_last=training if self.drop_last is None else self.drop_last,
            even_ranks=training,
            ignore_background=self.ignore_background,
            seed=self.seed,
        )

    def _samples(self, device: torch.device) -> Any:
        if self.use_synthetic:
            return Synthetic(self.split, self.synthetic_pool, self.final_size, self.seed, device)
        from torchfast.data import folder, samples, transforms

        if self.datadir:
            source: samples.Source = folder.Folder(self.datadir, self.split)
        else:
            from torchfast.data.shards import Shards

            source = Shards(self.remote, str(self.local), self.split)
        if self.split != "train":
            return samples.Samples(
                source, transforms.EvalTransform(final_size=self.final_size), self.seed
            )
        sizes = {name: getattr(self, name) for name in Sizes.__dataclass_fields__}
        return samples.Samples(source, transforms.TrainTransform(**sizes), self.seed)
