"""Run a job as a TrainerDesc describes, alone or under torchrun."""

import argparse
import dataclasses
import os
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path

import torchfast
from torchfast.common import _files
from torchfast.common._factory import load_factory

_FILES = "model.pt", "ema.pt", "counters.pt"
_RUN = ".run"  # holds the run's random id, in both the output and the checkpoint folder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("desc", help="a TOML or JSON file")
    parser.add_argument(
        "job", help="package.module:job, a function that returns fit's arguments as a dict"
    )
    parser.add_argument("--resume", action="store_true", help="continue from the last checkpoint")
    parser.add_argument(
        "--out", default="weights", metavar="DIR", help="the folder for model.pt and ema.pt"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the weights of another run in that folder"
    )


def run(options: argparse.Namespace) -> None:
    desc = torchfast.train.TrainerDesc.from_file(options.desc)
    desc = dataclasses.replace(desc, resume=desc.resume or options.resume)
    if desc.infer and not desc.dump:
        raise ValueError(
            "with infer, the description needs a dump, which says where the outputs are written"
        )
    job = load_factory(options.job)()
    if not isinstance(job, Mapping):
        raise TypeError(f"{options.job} must return a dict of model, optimizer, loss and data")
    folder = Path(options.out).expanduser()
    earlier = _weights_in(folder)
    if not desc.infer:  # fail before training, not after it
        if earlier and not (options.overwrite or _continues_run(desc, folder)):
            raise FileExistsError(
                f"{folder} holds the weights of another run; choose another --out, or --overwrite"
            )
        folder.mkdir(parents=True, exist_ok=True)
    result = torchfast.train.fit(desc, **job)
    if os.environ.get("RANK", "0") != "0":
        return
    print(result)
    if desc.infer:
        return
    if _weights_in(folder) != earlier:  # another run has finished meanwhile
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=folder))
    states = result.state_dict, result.ema_state_dict, result.counters
    for name, state in zip(_FILES, states, strict=True):
        if state:
            _files.save(state, folder / name)
            print(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
    (folder / _RUN).unlink(missing_ok=True)
    if desc.checkpoint_dir:
        name = uuid.uuid4().hex
        for each in (Path(desc.checkpoint_dir).expanduser(), folder):
            (each / _RUN).write_text(name)


def _weights_in(folder: Path) -> dict[Path, int]:
    """Returns the modification time of each output file that already exists in `folder`."""
    paths = (folder / name for name in _FILES)
    return {path: path.stat().st_mtime_ns for path in paths if path.exists()}


def _continues_run(desc: "torchfast.train.TrainerDesc", folder: Path) -> bool:
    """Whether this run resumes the one that wrote the weights in `folder`."""
    from torchfast.train.checkpoints import existing

    if not (desc.resume and existing(str(desc.checkpoint_dir))):
        return False
    own, theirs = Path(str(desc.checkpoint_dir)).expanduser() / _RUN, folder / _RUN
    return own.exists() and theirs.exists() and own.read_text() == theirs.read_text()
