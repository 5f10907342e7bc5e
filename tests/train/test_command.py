"""`torchfast train`, and how a run ends."""

import dataclasses
import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jobs
import pytest
import torch
from support import ROOT, TORCHRUN

from torchfast.train import TrainerDesc, fit

DESC = TrainerDesc(workers=2, epochs=2, ema=jobs.EMA, checkpoint_dir="run", checkpoint_period=2)


def train(folder, desc, *options, launcher=(sys.executable,), trouble=""):
    desc.to_file(folder / "desc.toml")
    command = [*launcher, "-m", "torchfast", "train", "desc.toml", "jobs:troubled", *options]
    path = os.pathsep.join(
        filter(None, [str(ROOT / "tests/helpers"), os.environ.get("PYTHONPATH")])
    )
    environment = os.environ | {"PYTHONPATH": path, "TROUBLE": trouble}
    # A shell ignores Ctrl-C in its background jobs, and their children inherit that.
    listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.run(
        command,
        preexec_fn=listen,
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("trainer", "trouble", "status", "message"),
    [
        ("data_parallel", "raise", 1, "train: a bad sample\non worker 1"),
        pytest.param("pipeline", "kill", 1, "worker 1 was killed", marks=slow),
        pytest.param("hogwild", "kill", 1, "worker 1 was killed", marks=slow),
        pytest.param("sharded_tables", "interrupt", 130, "", marks=slow),
        pytest.param("data_parallel", "orphan", -9, "", marks=slow),
    ],
)
@pytest.mark.slow
def test_trouble_ends_the_run_with_its_cause_and_no_process(
    tmp_path, trainer, trouble, status, message
):
    desc = TrainerDesc(
        trainer=trainer, workers=2, epochs=10**6, dump={"directory": ".", "fields": ["0"]}
    )
    done = train(tmp_path, desc, trouble=trouble)
    assert done.returncode == status and message in done.stderr, done.stderr
    marks = list(tmp_path.glob("pid-*"))
    assert time.time() - min(mark.stat().st_mtime for mark in marks) < 30
    time.sleep(trouble == "orphan")
    assert len(marks) == 2 and not any(is_running(mark.name[4:]) for mark in marks)
    assert (tmp_path / "part-0-0").read_text().count('"batch": 2') >= 4


@slow
def test_a_killed_run_resumes_to_what_torchrun_gives_without_a_break(tmp_path):
    assert train(tmp_path, DESC, trouble="kill").returncode == 1
    assert train(tmp_path, DESC, "--resume", "--out", "resumed").returncode == 0
    whole = dataclasses.replace(DESC, workers=None, checkpoint_dir="other")
    done = train(tmp_path, whole, launcher=TORCHRUN)
    assert done.returncode == 0 and done.stdout.count("samples/s") == 1, done.stderr
    for name in ("model.pt", "ema.pt"):
        found, expected = (
            torch.load(tmp_path / folder / name) for folder in ("resumed", "weights")
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": iter([])}, "can be read again"),
        ({"data": []}, "no batches"),
        ({"data": [(1, 2, 3)]}, "a batch must be"),
        ({"data": torch.utils.data.DataLoader([1], collate_fn=print)}, "a batch must be"),
        ({"loss": torch.nn.MSELoss(reduction="sum")}, "must be a mean"),
        ({"optimizer": None}, "needs a torch optimizer"),
        ({"model": torch.nn.Linear(1, 1)}, "not the model's"),
        ({"loss": lambda output, target: 1.0}, "not a tensor"),
    ],
)
def test_a_bad_job_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(TrainerDesc(), **jobs.sequential() | change)
