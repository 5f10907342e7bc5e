"""Chooses each rank's batches, and normalises them on the device."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from torchfast.common import _checks, _files, _ranks
from torchfast.data import ade20k

Batch = tuple[Tensor, Tensor | None]
Request = tuple[int, list[int]]  # an epoch, and the indices of one batch
_FORMAT = 1


class Loader:
    """Yields batches of `(images, masks)`. `ADE20kConfig.loader` makes one.

    The images are normalised float32 (N, 3, S, S). The masks are int64 (N, S, S), or None for the
    test split. Each iteration over the loader is the next epoch, and its batches depend only on the
    seed, the epoch and the rank. The device is used only while iterating, so a loader can be made
    in one process and read in another.

        loader = ADE20kConfig(use_synthetic=True, split="val", final_size=32).loader(500)
        for images, masks in loader:
            print(images.shape, masks.shape)
    """

    def __init__(
        self,
        samples: Any,  # maps a Request to uint8 images (N, S, S, 3) and masks
        batch_size: int,
        num_workers: int,
        *,
        device: torch.device,
        memory_format: torch.memory_format,
        shuffle: bool,
        drop_last: bool,
        even_ranks: bool,
        ignore_background: bool,
        seed: int,
    ) -> None:
        self._count, self._batch_size, self._seed = len(samples), batch_size, seed
        self._shuffle, self._drop_last, self._even_ranks = shuffle, drop_last, even_ranks
        self._device, self._memory_format = device, memory_format
        self._ignore_background = ignore_background
        # `_next` is where the next iteration starts, and `_position` is what a checkpoint saves.
        self._next = self._position = (0, 0)  # as (epoch, batch)
        self._reader: tuple[int, int] | None = None
        self._requests: list[Request] = []
        self._batches = DataLoader(
            samples,
            batch_size=None,
            sampler=self._requests,
            num_workers=num_workers,
            persistent_workers=num_workers > 0,
            pin_memory=num_workers > 0 and device.type == "cuda",
            worker_init_fn=getattr(samples, "prepare_worker", None),
            generator=torch.Generator(),  # leaves the global random state untouched
        )
        if even_ranks and not len(self):
            raise ValueError(
                f"{self._count} samples do not fill one batch of {batch_size} on each of "
                f"{_ranks.world_size()} ranks; lower batch_size, or set drop_last=False"
            )

    def _indices(self, epoch: int) -> list[list[int]]:
        order = np.arange(self._count)
        if self._shuffle:
            np.random.default_rng([self._seed, epoch]).shuffle(order)
        (rank, ranks), size = self._reader or (_ranks.rank(), _ranks.world_size()), self._batch_size
        if self._even_ranks:  # a rank with one more batch would wait for the others' gradients
            order = order[: len(order) // ranks * ranks]
        own = order[rank::ranks].tolist()
        stop = len(own) // size * size if self._drop_last else len(own)
        return [own[start : start + size] for start in range(0, stop, size)]

    def _part(self, rank: int, ranks: int) -> "Loader":
        """Returns a copy that loads as rank `rank` of `ranks`, regardless of the process group."""
        copied = object.__new__(type(self))  # unlike `copy.copy`, this shares the running workers
        vars(copied).update(vars(self), _reader=(rank, ranks), _next=(0, 0))
        return copied

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the running workers, which belong to the process that started them."""
        batches = copy.copy(self._batches)
        batches._iterator = None
        return vars(self) | {"_batches": batches}

    def __len__(self) -> int:
        return len(self._indices(0))

    def __iter__(self) -> Iterator[Batch]:
        device = _with_index(self._device)
        mean, deviation = (
            torch.tensor(values, dtype=torch.float32, device=device).view(3, 1, 1)
            for values in (ade20k.MEAN, ade20k.DEVIATION)
        )
        if keep_on := getattr(self._batches.dataset, "keep_on", None):
            keep_on(device)
        epoch, first = self._position = self._next
        self._next = next_epoch = epoch + 1, 0
        batches = self._indices(epoch)
        self._requests[:] = [(epoch, indices) for indices in batches[first:]]
        for done, (images, masks) in enumerate(self._batches, first + 1):
            self._position = (epoch, done) if done < len(batches) else next_epoch
            images = self._floats(images, device).sub_(mean).div_(deviation)
            yield images, None if masks is None else self._labels(masks, device)
            if self._next is not next_epoch and done < len(batches):
                raise RuntimeError(
                    "the loader was restarted during a pass, and cannot serve two loops at once; "
                    "make a second loader"
                )

    def _floats(self, images: Tensor, device: torch.device) -> Tensor:
        images = images.to(device, non_blocking=images.is_pinned()).permute(0, 3, 1, 2)
        return images.to(torch.float32, memory_format=self._memory_format)

    def _labels(self, masks: Tensor, device: torch.device) -> Tensor:
        labels = masks.to(device, non_blocking=masks.is_pinned()).long()
        return labels.sub_(1) if self._ignore_background else labels

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next iteration.

        Args:
            epoch: The epoch, counted from 0. If `load_state_dict` has restored a position within
                this epoch, that position is kept.
        """
        if _checks.integer("epoch", epoch) != self._next[0]:
            self._next = int(epoch), 0
        self._position = self._next

    def _layout(self) -> str:
        return (
            f"{self._count} samples in batches of {self._batch_size} "
            f"on {_ranks.world_size()} ranks with seed {self._seed}{', shuffled' * self._shuffle}"
        )

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch that was yielded, for a checkpoint."""
        epoch, batch = self._position
        return {"format": _FORMAT, "epoch": epoch, "batch": batch, "layout": self._layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration continue from a saved position.

        Args:
            state: The result of `state_dict`. If it was saved within an epoch, the number of
                samples, batch size, number of ranks, seed and shuffling must be the same as then.
        """
        _files.require_format(state.get("format"), _FORMAT, "the loader's state")
        if state["batch"] and state["layout"] != self._layout():
            raise ValueError(
                f"the state was saved within an epoch of {state['layout']}, but this loader has "
                f"{self._layout()}; resume with the same settings"
            )
        self._next = self._position = state["epoch"], state["batch"]


def _with_index(device: torch.device) -> torch.device:
    """Resolves a bare "cuda" to the current GPU, so that a whole epoch stays on one GPU."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device
