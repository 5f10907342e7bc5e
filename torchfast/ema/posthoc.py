"""Post-hoc EMA (Karras et al. 2024, arXiv:2312.02696): choose the width after training.

A power-function average gives step t of T the share (gamma + 1) t^gamma / T^(gamma + 1). Any other
such profile is fitted by least squares to those of the snapshots.
"""

import re
import tempfile
import time
import warnings
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchfast.common import _checks, _files, _ranks, _sharding, _text
from torchfast.ema.model_ema import ModelEMA
from torchfast.ema.rules import AVERAGE
from torchfast.ema.schedules import PowerFunction
from torchfast.ema.slots import require_match

_KIND, _FORMAT = "EMA snapshot", 1
_NAME = re.compile(r"ema-(\d+)-\d+\.pt")
_folders_in_use = WeakKeyDictionary[ModelEMA, set[Path]]()


class _Profile(NamedTuple):
    length: int
    gamma: float


class _Header(NamedTuple):
    path: Path
    profile: _Profile
    time: float
    files: int | None  # the number of files in its snapshot


def save_snapshot(ema: ModelEMA, directory: _files.PathLike) -> None:
    """Saves the averages for `synthesize`, each as `ema-<updates>-<index>.pt`.

        ema = ModelEMA(model, [PowerFunction(0.05), PowerFunction(0.10)])
        ema.update(model)
        save_snapshot(ema, "snapshots")

    Args:
        ema: An EMA whose schedules are all `PowerFunction`. If it is sharded, all ranks must call.
        directory: Where the files are written. A new run refuses a folder with snapshots. A resumed
            run moves the snapshots at or after its current update count into a subfolder.
    """
    state = ema._state()
    timing = state.timing
    length = (state.updates - timing.start) // timing.every * timing.every
    gammas = [decay.gamma for decay in timing.decays if isinstance(decay, PowerFunction)]
    if len(gammas) != len(timing.decays):
        raise ValueError(
            "snapshots need power-function averages, "
            "as in ModelEMA(model, [PowerFunction(0.05), PowerFunction(0.10)])"
        )
    if length < 1:
        raise ValueError(
            f"after {state.updates} updates the averaging has not begun (start={timing.start}, "
            f"every={timing.every}); save the snapshot later"
        )
    is_sharded = any(map(_sharding.is_sharded, state.averages[0].values()))
    folder, is_writing = Path(directory).expanduser().resolve(), not is_sharded or not _ranks.rank()
    if folder not in (folders := _folders_in_use.setdefault(ema, set())):
        with _ranks.together() if is_sharded else nullcontext():
            if is_writing:
                _prepare_folder(folder, state.updates, ema._is_resumed)
        folders.add(folder)
    for index, (gamma, weights) in enumerate(zip(gammas, state.averages, strict=True)):
        whole = {
            k: _sharding.whole(v).cpu() if is_sharded and isinstance(v, Tensor) else v
            for k, v in weights.items()
        }
        averaged = [name for name in weights if ema._engine.rules.of(name) == AVERAGE]
        snapshot = {"kind": _KIND, "format": _FORMAT, "length": length, "gamma": gamma}
        snapshot |= {"time": time.time(), "files": len(gammas), "rank": _ranks.rank()}
        path = folder / f"ema-{state.updates:09}-{index}.pt"
        # Under DDP all ranks may write to one folder. The file of rank 0 is kept.
        if is_writing and not (_ranks.rank() and path.exists() and _is_of_another_rank(path)):
            _files.save(snapshot | {"averaged": averaged, "weights": whole}, path)


def _files_by_count(folder: Path) -> dict[int, list[Path]]:
    paths: dict[int, list[Path]] = {}
    for path in sorted(folder.glob("ema-*.pt")):
        if match := _NAME.fullmatch(path.name):
            paths.setdefault(int(match[1]), []).append(path)
    return paths


def _is_of_another_rank(path: Path) -> bool:
    others = set(range(_ranks.world_size())) - {_ranks.rank()}
    return bool(others) and _open(path).get("rank", 0) in others


def _prepare_folder(folder: Path, updates: int, is_resumed: bool) -> None:
    """Makes `folder` ready for a run's first EMA snapshot, taken after `updates` updates.

    A new run raises if the folder has snapshots. A resumed run moves those at or after `updates`
    into a subfolder.
    """
    in_the_way = [
        path
        for count, paths in _files_by_count(folder).items()
        for path in paths
        if (count >= updates or not is_resumed) and not _is_of_another_rank(path)
    ]
    if not in_the_way:
        return
    if not is_resumed:
        raise FileExistsError(
            f"{in_the_way[0]} is a snapshot of another run. Give each run its own folder; to "
            "resume a run, first load the EMA's state"
        )
    aside = Path(tempfile.mkdtemp(prefix="before-resume-", dir=folder))
    for path in in_the_way:
        path.rename(aside / path.name)


def synthesize(
    directory: _files.PathLike, width: float, *, updates: int | None = None
) -> dict[str, Any]:
    """Reconstructs from snapshots the average that `PowerFunction(width)` would have given.

        model.load_state_dict(synthesize("snapshots", width=0.07))

    Args:
        directory: Where `save_snapshot` wrote the snapshots of one run.
        width: The relative width of the average, as in `PowerFunction`.
        updates: The update count of the last snapshot to use. The default is the latest.

    Returns:
        A state_dict for the model.
    """
    gamma = PowerFunction(width).gamma
    headers = _snapshots_up_to(Path(directory).expanduser(), updates)
    paths, profiles, times, _ = zip(*headers, strict=True)
    for (before, first), (after, second) in pairwise(zip(times, paths, strict=True)):
        if after < before:
            raise ValueError(f"{second} is older than {first.name}, and so from another run")
    shares = _fit(list(profiles), _Profile(profiles[-1].length, gamma))

    totals: dict[str, Tensor] = {}
    for path, share in zip(paths[:-1], shares, strict=False):
        _add(totals, _open(path), share, path)
    last = _open(paths[-1])
    _add(totals, last, shares[-1], paths[-1])
    weights = last["weights"]
    for name, value in weights.items():
        if name in totals:  # a mask of -inf stays
            weights[name] = totals.pop(name).to(value.dtype).where(~value.isinf(), value)
        elif isinstance(value, Tensor):
            weights[name] = value.clone()
    return weights


def _open(path: Path) -> dict[str, Any]:
    """Loads a snapshot file without verifying its checksum, which `_header_of` does."""
    return _files.load(path, _KIND, _FORMAT, mmap=True, verify=False)


def _header_of(path: Path) -> _Header:
    snapshot = _files.load(path, _KIND, _FORMAT, mmap=True)
    profile = _Profile(snapshot["length"], snapshot["gamma"])
    return _Header(path, profile, snapshot["time"], snapshot.get("files"))


def _snapshots_up_to(directory: Path, updates: int | None) -> list[_Header]:
    """Returns the headers of the EMA snapshot files in `directory`, up to update count `updates`.

    None means all. A snapshot that lacks some of its files, as a killed process can leave, is
    skipped with a warning, or raises if it is the one at `updates`.
    """
    paths = _files_by_count(directory)
    if updates is not None and paths and _checks.integer("updates", updates) not in paths:
        known = _text.some([str(count) for count in sorted(paths)])
        raise ValueError(f"there is no snapshot after {updates} updates, only after {known}")

    found: list[_Header] = []
    expected = 1  # older files lack the file count; they use the previous snapshot's
    for count in sorted(count for count in paths if updates is None or count <= updates):
        headers = list(map(_header_of, paths[count]))
        expected = headers[0].files or max(expected, len(headers))
        if len(headers) >= expected:
            found += headers
            continue
        problem = f"{headers[0].path} is part of a snapshot that lacks some of its {expected} files"
        if count == updates:
            raise ValueError(problem)
        warnings.warn(f"{problem}, so that snapshot is left out", stacklevel=3)
    if not found:
        raise ValueError(f"{directory} holds no snapshots; save_snapshot writes them")
    return found


def _fit(profiles: list[_Profile], target: _Profile) -> list[float]:
    def overlap(a: _Profile, b: _Profile) -> float:
        short, long = sorted((a, b))
        scale = (a.gamma + 1) * (b.gamma + 1) / ((a.gamma + b.gamma + 1) * long.length)
        return scale * (short.length / long.length) ** long.gamma

    rows = [[overlap(a, b) for b in (*profiles, target)] for a in profiles]
    system = torch.tensor(rows, dtype=torch.float64, device="cpu")
    shares = torch.linalg.lstsq(system[:, :-1], system[:, -1:], driver="gelsd").solution
    return (shares / shares.sum()).flatten().tolist()


def _add(totals: dict[str, Tensor], snapshot: dict[str, Any], share: float, path: Path) -> None:
    named = {name: snapshot["weights"][name] for name in snapshot["averaged"]}
    weights = {
        name: value
        for name, value in named.items()
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    }
    if not totals:  # the shares have both signs and cancel, so the sum is float64
        for name, value in weights.items():
            totals[name] = torch.zeros_like(
                value, dtype=torch.promote_types(value.dtype, torch.float64)
            )
    require_match(totals, weights, str(path))
    for name, value in weights.items():
        totals[name].add_(value.to(totals[name].dtype), alpha=share)
