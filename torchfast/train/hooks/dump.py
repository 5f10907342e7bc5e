"""Writes values as JSON Lines. It writes in the loop's thread, so a slow disk needs no buffer."""

import hashlib
import json
import math
import random
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from torch import Tensor, nn

from torchfast.common import _ranks
from torchfast.train.hooks.base import ReadingHook, Step
from torchfast.train.options import Dump


class DumpHook(ReadingHook):
    """A training hook that writes named values, such as outputs or gradients, to JSON Lines files.

    Each sample gets a line with the values named in `fields`, and each batch one with those in
    `parameters`. The options are those of a TrainerDesc's `dump`, and `seed` decides which samples
    are written if they are chosen at random.
    """

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        self._options = dump = Dump(**options)
        if dump.converter and not shutil.which(dump.converter[0]):
            raise FileNotFoundError(
                f"the converter {dump.converter[0]!r} was not found; install it, or give its path"
            )
        super().__init__(model, [*dump.fields, *dump.parameters])
        self._seed, self._written = seed, 0
        self._files: list[IO[bytes]] = []
        self._folder = Path(dump.directory).expanduser()
        self._stem = "-".join(filter(None, ["part", dump.tag]))
        if dump.mode == "create" and (earlier := self._earlier_files()):
            raise FileExistsError(
                f'{earlier[0]} exists; choose another directory or tag, or the mode "append" or '
                '"overwrite"'
            )

    def _earlier_files(self) -> list[Path]:
        """Returns the existing dump files that this rank is responsible for.

        They have this rank's number, or that of a rank beyond this run's world size.
        """
        found = []
        for path in sorted(self._folder.glob("part-*")):
            match = re.fullmatch(rf"{re.escape(self._stem)}-(\d+)-\d+", path.name)
            if match and (int(match[1]) == _ranks.rank() or int(match[1]) >= _ranks.world_size()):
                found.append(path)
        return found

    def _open(self) -> None:
        """Opens the files, at the first batch, so that a failed start overwrites nothing."""
        dump = self._options
        self._folder.mkdir(parents=True, exist_ok=True)
        for old in self._earlier_files() if dump.mode == "overwrite" else ():
            old.unlink(missing_ok=True)
        for index in range(dump.files):
            path = self._folder / f"{self._stem}-{_ranks.rank()}-{index}"
            file: Any = self._stack.enter_context(path.open("ab"))
            if dump.converter:
                process = subprocess.Popen(
                    dump.converter, stdin=subprocess.PIPE, stdout=file, start_new_session=True
                )
                self._stack.callback(_finish, process)
                file = process.stdin
            self._files.append(file)

    def after_step(self, step: Step) -> None:
        dump, found = self._options, self._read(step)
        lines = self._sample_lines(
            step, {name: found[name] for name in dump.fields if name in found}
        )
        if parameters := {name: found[name] for name in dump.parameters if name in found}:
            lines.append(({"batch": step.number}, parameters))
        if not self._files:
            self._open()
        for header, values in lines:
            plain = _plain(values, dump.decimals)
            line = list(plain.values()) if dump.values_only else _plain(header, None) | plain
            self._files[self._written % len(self._files)].write(f"{json.dumps(line)}\n".encode())
            self._written += 1
        for file in self._files:
            file.flush()

    def after_accumulation(self, step: Step) -> None:
        self.after_step(step)

    def _sample_lines(self, step: Step, fields: dict[str, Any]) -> list[tuple[Any, Any]]:
        dump, ids = self._options, _plain(step.values.get("id"), None)
        if not fields or not step.size:
            return []
        if dump.sampling == "hash":
            if ids is None:
                raise ValueError("sampling by hash needs the key 'id' in each batch")
            draws = [int(hashlib.sha256(str(id).encode()).hexdigest(), 16) for id in ids]
        else:
            generator = random.Random(f"{self._seed} {_ranks.rank()} {step.number}")
            draws = [generator.randrange(dump.interval) for _ in range(step.size)]
        return [
            (
                {"batch": step.number} | ({} if ids is None else {"id": ids[row]}),
                {name: _row(name, value, row, step.size) for name, value in fields.items()},
            )
            for row, draw in enumerate(draws)
            if draw % dump.interval == 0
        ]


def _finish(process: "subprocess.Popen[bytes]") -> None:
    process.communicate()
    if process.returncode:
        raise OSError(f"the converter {process.args!r} ended with status {process.returncode}")


def _row(name: str, value: Any, row: int, size: int) -> Any:
    if isinstance(value, Mapping):
        return {key: _row(name, item, row, size) for key, item in value.items()}
    if isinstance(value, list | tuple) and isinstance(value[0], Tensor):
        return [_row(name, item, row, size) for item in value]
    if not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        return value  # one value for the batch, such as its mean loss
    if len(value) != size:
        raise ValueError(f"the field {name} has {len(value)} rows for {size} samples")
    return value[row]


def _plain(value: Any, decimals: int | None) -> Any:
    if hasattr(value, "tolist"):
        value = (value.to_dense() if isinstance(value, Tensor) else value).tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item, decimals) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, decimals) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such numbers
    return round(value, decimals) if isinstance(value, float) and decimals is not None else value
