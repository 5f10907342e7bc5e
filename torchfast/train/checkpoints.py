"""Saves and restores a run's state with torch.distributed.checkpoint.

A checkpoint is written into a hidden folder, which is renamed once all files are on disk.
"""

import io
import re
import shutil
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from torchfast import ModelEMA
from torchfast.common import _files, _ranks, _text
from torchfast.common._states import load_state, state_of, state_to_fill, storable
from torchfast.train import folders
from torchfast.train.strategies import Strategy

_FORMAT = 2
_STORED_BY_NAME = "stored by name"
_DRAFT = ".torchfast-draft-"
_NAME = re.compile(r"checkpoint-(\d+)")

# A tensor's key in the checkpoint, its name in the model, the dict that holds it, and its key
# there.
_Entry = tuple[str, str, dict[str, Any], str]


def existing(directory: str) -> list[Path]:
    """Returns the checkpoint folders in `directory`, oldest first."""
    matches = [
        (_NAME.fullmatch(path.name), path) for path in Path(directory).expanduser().glob("*")
    ]
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]


class Checkpoints:
    """Saves and restores the `state_dict`s of the model, the optimizer and the EMA.

    Large tensors have the keys model/<name>, ema/<name> and optimizer/<name>/<key>. Each rank
    serialises everything else with `torch.save`, and stores those bytes under the key rank/<rank>.
    """

    def __init__(self, directory: str, strategy: Strategy, ema: ModelEMA | None) -> None:
        folders.require_shared(Path(directory).expanduser())
        self._directory, self._strategy, self._ema = directory, strategy, ema
        self._optimizer = strategy.job.optimizer
        self._parameters = dict(strategy.module.named_parameters())
        names = {parameter: name for name, parameter in self._parameters.items()}
        self._groups = [
            [names[p] for p in group["params"]] for group in self._optimizer.param_groups
        ]
        self._layout = f"{strategy.desc.trainer} on {_ranks.world_size()} workers"
        self._layout += f" by {type(self._optimizer).__name__}"
        self._layout += " with EMA" if ema else " without EMA"

    def _weights(self, model: dict[str, Any], ema: dict[str, Any] | None) -> Iterator[_Entry]:
        for kind, weights in {"model": model, "ema": ema["averages"][0] if ema else {}}.items():
            for name in [name for name, value in weights.items() if isinstance(value, Tensor)]:
                yield f"{kind}/{name}", name, weights, name

    def _optimizer_states(self, optimizer: dict[str, Any]) -> Iterator[_Entry]:
        for names, group in zip(self._groups, optimizer["param_groups"], strict=True):
            for name, index in zip(names, group["params"], strict=True):
                if index in optimizer["state"]:  # a copy, since it is the optimizer's own dict
                    state = optimizer["state"][index] = dict(optimizer["state"][index])
                    yield from ((f"optimizer/{name}/{key}", name, state, key) for key in state)

    def save(self, rest: dict[str, Any]) -> None:
        model, optimizer = state_of(self._strategy.module), state_of(self._optimizer)
        ema = state_of(self._ema) if self._ema else None
        entries = list(self._weights(model, ema))
        for entry in self._optimizer_states(optimizer):
            _, name, state, key = entry
            is_dense = isinstance(state[key], Tensor) and not state[key].is_sparse
            if is_dense and state[key].shape == self._parameters[name].shape:
                entries.append(entry)
        flat: dict[str, Tensor] = {}
        for stored_key, name, holder, key in entries:
            tensor, is_written_here = self._strategy.stored(name, holder[key])
            flat |= {stored_key: tensor} if is_written_here else {}
            holder[key] = _STORED_BY_NAME
        own = {"format": _FORMAT, "layout": self._layout, "groups": self._groups, "rest": rest}
        own |= {"model": model, "optimizer": optimizer, "ema": ema}
        torch.save(storable(own), file := io.BytesIO())
        flat[f"rank/{_ranks.rank()}"] = torch.frombuffer(
            bytearray(file.getbuffer()), dtype=torch.uint8
        )
        self._write(flat)

    def _write(self, flat: dict[str, Tensor]) -> None:
        directory, older = Path(self._directory).expanduser(), existing(self._directory)
        draft = directory / _ranks.gather(f"{_DRAFT}{uuid.uuid4().hex}")[0]
        with _ranks.together():
            for abandoned in directory.glob(_DRAFT + "[0-9a-f]" * 32) if _ranks.rank() == 0 else ():
                shutil.rmtree(abandoned)
        read_or_write(dcp.save, flat, draft)
        folders.write_checksums(draft)
        with _ranks.together():
            if _ranks.rank() == 0:
                number = int(older[-1].name.rpartition("-")[2]) + 1 if older else 1
                draft.rename(draft.with_name(f"checkpoint-{number}"))
                _files.flush_to_disk(draft.parent)
                for path in filter(folders.is_checkpoint, older):
                    folders.remove_checkpoint(path)

    def load(self) -> dict[str, Any] | None:
        """Restores the model, the optimizer and the EMA from the newest checkpoint.

        Returns the dict of other state that was passed to `save`, or None without a checkpoint.
        """
        if not (found := existing(self._directory)):
            return None
        is_verified = folders.verify_checksums(folder := found[-1])
        if not (folder / ".metadata").is_file():
            raise FileNotFoundError(
                f"{folder} has no .metadata: it is damaged, or was not written by fit"
            )
        index: Any = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        saved = self._read_own_part(folder, index, is_verified)

        model = state_to_fill(self._strategy.module, saved["model"])
        ema = state_of(self._ema) if self._ema else None
        entries = list(self._weights(model, ema))
        for entry in self._optimizer_states(saved["optimizer"]):
            stored_key, name, state, key = entry
            if _is_stored_by_name(state[key]):
                dtype = index[stored_key].properties.dtype
                state[key] = torch.empty_like(self._parameters[name], dtype=dtype)
                entries.append(entry)
        stored = self._strategy.stored
        read_or_write(
            dcp.load, {k: stored(name, held[key])[0] for k, name, held, key in entries}, folder
        )

        model.update(_extra_states(saved["model"]))
        load_state(self._strategy.module, model)
        load_state(self._optimizer, saved["optimizer"])
        if self._ema and ema:  # the schedule comes from the current description
            ema["averages"][0].update(_extra_states(saved["ema"]["averages"][0]))
            load_state(self._ema, ema | {n: saved["ema"][n] for n in ("updates", "skipped")})
        return saved["rest"]

    def _read_own_part(self, folder: Path, index: Any, is_verified: bool) -> dict[str, Any]:
        key = f"rank/{_ranks.rank()}" if f"rank/{_ranks.rank()}" in index else "rank/0"
        read_or_write(
            dcp.load, flat := {key: torch.empty(index[key].size, dtype=torch.uint8)}, folder
        )
        saved = torch.load(io.BytesIO(flat[key].numpy().tobytes()), "cpu", weights_only=True)
        if saved["format"] != 1:
            _files.require_format(saved["format"], _FORMAT, str(folder))
            if not is_verified:
                raise ValueError(f"{folder / folders.CHECKSUMS} is missing")
        if saved["layout"] != self._layout:
            raise ValueError(
                f"the checkpoint {folder} is of {saved['layout']}, not {self._layout}; resume with "
                "the settings that it was saved with"
            )
        saved = self._from_format_1(saved) if saved["format"] == 1 else saved
        if saved["groups"] != self._groups:
            raise ValueError(
                f"the checkpoint {folder} is of another model or optimizer: the names or the order "
                "of the parameters in its param_groups differ from this run's"
            )
        return saved

    def _from_format_1(self, old: dict[str, Any]) -> dict[str, Any]:
        """Converts one rank's checkpoint data `old` from file format 1 to the current format.

        Format 1 keys the optimizer's state by parameter name, and does not list each group's
        members.
        """
        if old["states"].keys() != self._parameters.keys() or len(old["groups"]) != len(
            self._groups
        ):
            return {"groups": None}
        numbers = {name: n for n, name in enumerate(name for g in self._groups for name in g)}
        optimizer = {
            "state": {n: old["states"][name] for name, n in numbers.items() if old["states"][name]},
            "param_groups": [
                group | {"params": [numbers[name] for name in names]}
                for group, names in zip(old["groups"], self._groups, strict=True)
            ],
        }
        ema = {"averages": [{}], "updates": old["updates"], "skipped": 0}
        return old | {
            "groups": self._groups,
            "model": old["extra"],
            "optimizer": optimizer,
            "ema": ema,
        }


def _is_stored_by_name(value: Any) -> bool:
    return isinstance(value, str) and value == _STORED_BY_NAME


def _extra_states(weights: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in weights.items() if not _is_stored_by_name(value)}


def read_or_write(action: Any, flat: dict[str, Tensor], folder: Path, **options: Any) -> None:
    try:
        with warnings.catch_warnings():  # torch warns of a single process even with no_dist
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            action(flat, checkpoint_id=folder, no_dist=not _ranks.is_distributed(), **options)
    except dcp.CheckpointException as error:  # which `except Exception` would miss
        cause, _ = next(iter(error.failures.values()))
        raise OSError(f"cannot {action.__name__} {folder}: {_text.brief(cause)}") from cause
