"""`ADE20kConfig`, which describes a split of ADE20K and builds its loader."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from torchfast.common import _checks
from torchfast.data import ade20k
from torchfast.data.loader import Loader
from torchfast.data.sizes import Sizes
from torchfast.data.synthetic import Synthetic


@dataclass(frozen=True, kw_only=True)
class ADE20kConfig(Sizes):
    """Describes a split of ADE20K: where its samples are, and how they are transformed.

    Give exactly one source: `datadir`, `use_synthetic`, or `local` with or without `remote`.

        config = ADE20kConfig(use_synthetic=True, split="val", final_size=64)
        images, masks = next(iter(config.loader(batch_size=8)))

    Args:
        base_size: In training, an image is resized to a square of this side times a random scale.
        min_resize_scale: The smallest such scale.
        max_resize_scale: The largest such scale.
        final_size: The side of the square images that the loader yields.
        split: "train", which is augmented, "val", or "test", which has no masks.
        datadir: A folder with `images/<split>` and `annotations/<split>`.
        use_synthetic: Generate samples instead of reading files.
        synthetic_pool: The number of distinct synthetic samples.
        remote: The folder or URL of MDS shards.
        local: The folder that caches the shards of `remote`, or that holds the shards itself.
        mask_orientation: Whether the masks of photos with an EXIF orientation match the "upright"
            photo or its "stored" pixels. By default they count as upright if their size fits.
        ignore_background: Subtract 1 from the labels, so that the background becomes -1.
        shuffle: Shuffle each epoch. By default this is done only for training.
        drop_last: Drop an incomplete last batch. By default this is done only for training.
        seed: The seed of the order, the augmentations and the synthetic samples.
        keep_aspect: Validate as published results do: `final_size` is the images' shorter side, and
            the masks keep their own size. A batch then has one sample.
    """

    split: Literal["train", "val", "test"] = "train"
    datadir: str | None = None
    use_synthetic: bool = False
    synthetic_pool: int = 100
    remote: str | None = None
    local: str | None = None
    mask_orientation: Literal["upright", "stored"] | None = None
    ignore_background: bool = True
    shuffle: bool | None = None
    drop_last: bool | None = None
    seed: int = 0
    keep_aspect: bool = False

    def __post_init__(self) -> None:
        official = {folder: split for split, folder in ade20k.FOLDERS.items()}
        self._set("split", official.get(str(self.split).lower(), self.split))
        super().__post_init__()
        self._require_positive("synthetic_pool")
        _checks.integer("seed", self.seed)
        if bool(self.datadir) + self.use_synthetic + bool(self.remote or self.local) != 1:
            raise ValueError("give one source: datadir, use_synthetic=True, or remote and local")
        if self.keep_aspect and self.split == "train":
            raise ValueError(
                "keep_aspect is for validation and testing; turn it off for split='train'"
            )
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
        """Builds the loader of this split.

        Args:
            batch_size: The number of samples in a batch of one rank.
            num_workers: The number of processes that decode and transform. Synthetic data uses
                none.
            device: Where the batches are delivered. "cuda" without an index is the current GPU of
                the process that iterates, at the start of each epoch.
            memory_format: The memory format of the images.

        Returns:
            A `Loader` that yields `(images, masks)`.
        """
        training = self.split == "train"
        if self.keep_aspect and batch_size != 1:
            raise ValueError(
                f"with keep_aspect the sizes differ, so batch_size must be 1, not {batch_size}"
            )
        return Loader(
            self._samples(),
            _checks.integer("batch_size", batch_size, 1),
            _checks.integer("num_workers", num_workers) * (not self.use_synthetic),
            device=torch.device(device),
            memory_format=memory_format,
            shuffle=training if self.shuffle is None else self.shuffle,
            drop_last=training if self.drop_last is None else self.drop_last,
            even_ranks=training,
            ignore_background=self.ignore_background,
            seed=self.seed,
        )

    def _samples(self) -> Any:
        if self.use_synthetic:
            return Synthetic(self.split, self.synthetic_pool, self.final_size, self.seed)
        from torchfast.data import folder, samples, transforms

        if self.datadir:
            source: samples.Source = folder.Folder(self.datadir, self.split, self.mask_orientation)
        else:
            from torchfast.data.shards import Shards

            source = Shards(self.remote, str(self.local), self.split, self.mask_orientation)
        if self.split != "train":
            return samples.Samples(
                source, transforms.EvalTransform(self.final_size, self.keep_aspect), self.seed
            )
        sizes = {name: getattr(self, name) for name in Sizes.__dataclass_fields__}
        return samples.Samples(source, transforms.TrainTransform(**sizes), self.seed)
