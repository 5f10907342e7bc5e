"""A run's state, through torch.distributed.checkpoint. A folder is whole once it has its name."""

import io
import re
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from torchfast import ModelEMA, _files, _ranks, _text
from torchfast.loop.checkpoint import storable
from torchfast.train.strategies import Strategy

_FORMAT = 1
_APART = "stored by name"
_NAME = re.compile(r"checkpoint-(\d+)")


def existing(directory: str) -> list[Path]:
    """The oldest first."""
    matches = [
        (_NAME.fullmatch(path.name), path) for path in Path(directory).expanduser().glob("*")
    ]
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]


class Checkpoints:
    """Tensors go by name: model/<name>, ema/<name> and optimizer/<name>/<key>. All else is in one
    file of `torch.save` for each rank, as the bytes rank/<rank>."""

    def __init__(self, directory: str, strategy: Strategy, ema: ModelEMA | None) -> None:
        self._directory, self._strategy, self._ema = directory, strategy, ema
        self._optimizer = strategy.job.optimizer
        self._parameters = dict(strategy.module.named_parameters())
        self._layout = f"{strategy.desc.trainer} on {_ranks.world_size()} workers"
        self._layout += f" by {type(self._optimizer).__name__}"
        self._layout += " with EMA" if ema else " without EMA"

    def _weights(self) -> list[tuple[str, str, Tensor]]:
        modules = {"model": self._strategy.module} | ({"ema": self._ema.ema} if self._ema else {})
        return [
            (f"{kind}/{name}", name, value)
            for kind, module in modules.items()
            for name, value in module.state_dict().items()
            if isinstance(value, Tensor)
        ]

    def save(self, rest: dict[str, Any]) -> None:
        tensors, states = self._weights(), {}
        for name, parameter in self._parameters.items():
            states[name] = dict(self._optimizer.state.get(parameter, {}))
            for key, value in states[name].items():
                if (
                    isinstance(value, Tensor)
                    and value.shape == parameter.shape
                    and not value.is_sparse
                ):
                    tensors.append((f"optimizer/{name}/{key}", name, value))
                    states[name][key] = _APART
        groups = [
            {k: v for k, v in group.items() if k != "params"}
            for group in self._optimizer.param_groups
        ]
        updates = self._ema.updates if self._ema else 0
        own = {
            "format": _FORMAT,
            "layout": self._layout,
            "states": states,
            "groups": groups,
            "updates": updates,
            "extra": {
                k: v
                for k, v in self._strategy.module.state_dict().items()
                if not isinstance(v, Tensor)
            },
            "rest": rest,
        }
        torch.save(storable(own), file := io.BytesIO())
        flat = {
            key: stored
            for key, name, t in tensors
            for stored, writes in [self._strategy.stored(name, t)]
            if writes
        }
        flat[f"rank/{_ranks.rank()}"] = torch.frombuffer(
            bytearray(file.getbuffer()), dtype=torch.uint8
        )

        draft, older = Path(self._directory).expanduser() / "partial", existing(self._directory)
        with _ranks.together():
            if _ranks.rank() == 0 and draft.exists():
                shutil.rmtree(draft)
        _through(dcp.save, flat, draft)
        with _ranks.together():
            if _ranks.rank() == 0:
                number = int(older[-1].name.rpartition("-")[2]) + 1 if older else 1
                draft.rename(draft.with_name(f"checkpoint-{number}"))
                _files.flush_to_disk(draft.parent)
                for path in older:
                    shutil.rmtree(path)

    def load(self) -> dict[str, Any] | None:
        """Restores the newest checkpoint, if there is one, and returns its `rest`."""
        if not (found := existing(self._directory)):
            return None
        entries: Any = dcp.FileSystemReader(found[-1]).read_metadata().state_dict_metadata
        key = f"rank/{_ranks.rank()}" if f"rank/{_ranks.rank()}" in entries else "rank/0"
        _through(
            dcp.load, flat := {key: torch.empty(entries[key].size, dtype=torch.uint8)}, found[-1]
        )
        own = torch.load(io.BytesIO(flat[key].numpy().tobytes()), "cpu", weights_only=True)
        _files.require_format(own["format"], _FORMAT, str(found[-1]))
        if own["layout"] != self._layout:
            raise ValueError(f"{found[-1]} is of {own['layout']}, not {self._layout}")
        if own["states"].keys() != self._parameters.keys() or len(own["groups"]) != len(
            self._optimizer.param_groups
        ):
            raise ValueError(f"{found[-1]} is of another model or optimizer")

        tensors = self._weights()
        for name, parameter in self._parameters.items():
            state = own["states"][name]
            for key in [
                key for key, value in state.items() if isinstance(value, str) and value == _APART
            ]:
                entry = f"optimizer/{name}/{key}"
                state[key] = torch.empty_like(parameter, dtype=entries[entry].properties.dtype)
                tensors.append((entry, name, state[key]))
            self._optimizer.state[parameter] = state
        _through(
            dcp.load,
            {key: self._strategy.stored(name, t)[0] for key, name, t in tensors},
            found[-1],
        )
        for group, saved in zip(self._optimizer.param_groups, own["groups"], strict=True):
            group.update(saved)
        for name, value in own["extra"].items():
            self._strategy.module.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
        if self._ema:
            self._ema.updates = own["updates"]
        return own["rest"]


def _through(action: Any, flat: dict[str, Tensor], folder: Path) -> None:
    try:
        action(flat, checkpoint_id=folder, no_dist=not _ranks.is_distributed())
    except dcp.CheckpointException as error:  # which `except Exception` would miss
        cause, _ = next(iter(error.failures.values()))
        raise OSError(f"cannot {action.__name__} {folder}: {_text.brief(cause)}") from cause
