import errno
import random
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import SAVED, conv_net, in_ranks, snapshot, unchanged
from torch import nn

from torchfast import ModelEMA
from torchfast.loop import EarlyStopping, load_checkpoint, save_checkpoint


def new_run():
    model = nn.Sequential(conv_net(), nn.Dropout())
    optimizer = torch.optim.AdamW(model.parameters(), np.float64(0.01))
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4]),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "ema": ModelEMA(model, tau=2, dtype=torch.bfloat16).attach(optimizer),
        "stopper": EarlyStopping(2, mode="min"),
        "generator": torch.Generator().manual_seed(random.randrange(1000)),
    }


def train(epochs, model, optimizer, scheduler, scaler, stopper, generator, ema):
    for epoch in epochs:
        x = torch.randn(2, 3, 8, 8, generator=generator) * random.random() + np.random.randn()
        optimizer.zero_grad()
        scaler.scale(loss := model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        stopper(epoch, loss)


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    train(range(3), **(whole := new_run()))
    save_checkpoint(tmp_path / "new/last.pt", **whole, epoch=3)
    train(range(3, 6), **whole)
    start = load_checkpoint(tmp_path / "new/last.pt", **(resumed := new_run()))["epoch"]
    train(range(start, 6), **resumed)
    assert unchanged(resumed["model"], snapshot(whole["model"]))
    assert unchanged(resumed["ema"].ema, snapshot(whole["ema"].ema))
    for name in ("scaler", "stopper", "scheduler"):
        assert resumed[name].state_dict() == whole[name].state_dict()


def test_wrappers_make_no_difference(tmp_path):
    model, other = nn.Sequential(conv_net()), nn.Sequential(conv_net())
    save_checkpoint(tmp_path / "a", model=nn.DataParallel(nn.Sequential(torch.compile(model[0]))))
    load_checkpoint(tmp_path / "a", model=torch.compile(other))
    assert unchanged(other, snapshot(model))


def test_a_part_that_does_not_fit_changes_none(tmp_path):
    train(range(1), **(run := new_run()))
    save_checkpoint(tmp_path / "a", **run)
    run = new_run()
    before, state = snapshot(run["model"]), torch.get_rng_state()
    with pytest.raises(ValueError, match="the saved stopper does not fit"):
        load_checkpoint(tmp_path / "a", **run | {"stopper": EarlyStopping()})
    with pytest.raises(ValueError, match="it is AdamW of 5 parameters"):
        load_checkpoint(tmp_path / "a", optimizer=torch.optim.SGD(run["model"].parameters()))
    with pytest.raises(ValueError, match="has no teacher"):
        load_checkpoint(tmp_path / "a", **run, teacher=run["model"])
    assert unchanged(run["model"], before) and torch.equal(state, torch.get_rng_state())
    assert not run["optimizer"].state and run["ema"].updates == 0


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(TypeError, match=r"options\['data'\] is a \w*Path"):
        save_checkpoint(tmp_path / "a", options={"data": Path()})
    assert not any(tmp_path.iterdir())
    (marked := nn.Parameter(torch.ones(1))).origin = Path()
    save_checkpoint(tmp_path / "a", version=torch.__version__, marked=marked)
    assert load_checkpoint(tmp_path / "a") == {"version": torch.__version__, "marked": 1}


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path):
    save_checkpoint(path := tmp_path / "last.pt", epoch=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            save_checkpoint(path, epoch=2, large=torch.ones(1 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert load_checkpoint(path) == {"epoch": 1} and list(tmp_path.iterdir()) == [path]


def test_a_kill_leaves_the_last_checkpoint(tmp_path):
    save_checkpoint(path := tmp_path / "last.pt", epoch=1)
    code = f"""if True:
        import os, resource, signal, torch, torchfast.loop
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the kernel kills it within the write
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        torchfast.loop.save_checkpoint({str(path)!r}, epoch=2, large=torch.ones(1 << 20))"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGXFSZ
    assert load_checkpoint(path) == {"epoch": 1}


def test_damaged_files_are_named(tmp_path):
    save_checkpoint(path := tmp_path / "last.pt", large=torch.ones(100_000))
    data = path.read_bytes()
    for damaged in (b"", data[:-50], data[:200_000] + b"x" + data[200_001:]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"last\.pt is (truncated|damaged)"):
            load_checkpoint(path)


def save_on_all_ranks(path):
    torch.manual_seed(torch.distributed.get_rank())
    own = torch.Generator().manual_seed(torch.distributed.get_rank())
    save_checkpoint(path, all_ranks=True, own=own)
    expected = torch.rand(3), torch.rand(3, generator=own)
    load_checkpoint(path, own=own)
    torch.testing.assert_close((torch.rand(3), torch.rand(3, generator=own)), expected)
    with pytest.raises((OSError, RuntimeError), match="File exists"):
        save_checkpoint(path / "inside-a-file", all_ranks=True)


def test_each_rank_gets_its_own_random_state_back(tmp_path):
    in_ranks(2, save_on_all_ranks, tmp_path / "last.pt")


def test_format_1_opens():
    model, stopper = nn.Linear(1, 1, bias=False), EarlyStopping()
    assert load_checkpoint(SAVED / "checkpoint-1.pt", model=model, stopper=stopper) == {"epoch": 7}
    assert (model.weight.item(), stopper.best_epoch, stopper.best_fitness) == (2, 5, 0.5)
    assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(3)))
