"""A checkpoint is whole and intact, or it is refused."""

import dataclasses
import os
from functools import partial

import jobs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import in_ranks

import torchfast
from torchfast.common import _ranks
from torchfast.train import Hook, TrainerDesc, fit, folders


def test_a_flipped_bit_in_any_file_is_an_error_that_names_it(tmp_path):
    desc = TrainerDesc(checkpoint_dir=tmp_path, resume=True, ema=jobs.EMA)
    expected = fit(desc, **jobs.bag()).state_dict
    files = sorted(tmp_path.glob("*/*"))
    assert len(files) == 3
    for path in files:
        intact = path.read_bytes()
        for position in (0, 64, len(intact) // 2, len(intact) - 1):
            damaged = bytearray(intact)
            damaged[position] ^= 4
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=path.name):
                fit(desc, **jobs.bag())
        path.unlink()
        with pytest.raises(ValueError, match=f"{path.name} is missing"):
            fit(desc, **jobs.bag())
        path.write_bytes(intact)
    torch.testing.assert_close(fit(desc, **jobs.bag()).state_dict, expected)


class Crash(Hook):
    def after_step(self, step):
        if step.number == 3:
            raise ZeroDivisionError


OPTIMIZERS = [partial(torch.optim.AdamW, fused=True), torch.optim.Adafactor, torch.optim.NAdam]


def assert_resumes_within_an_epoch(optimizer, folder, device, trainer="data_parallel"):
    job = jobs.sequential(optimizer=optimizer)
    job["model"].float()
    job["data"] = [(x, y.float()) for x, y in job["data"]]
    desc = TrainerDesc(trainer=trainer, epochs=2, device=device)
    expected = fit(desc, **job)
    desc = dataclasses.replace(desc, checkpoint_dir=folder, checkpoint_period=2, resume=True)
    with pytest.raises(ZeroDivisionError):
        fit(desc, **job, hooks=[lambda model: Crash()])
    found = fit(desc, **job)
    assert found.losses == expected.losses
    torch.testing.assert_close(found.state_dict, expected.state_dict, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_state_goes_through_the_optimizers_own_loading(optimizer, tmp_path):
    def hooked(*args, **kwargs):
        made = optimizer(*args, **kwargs)
        made.register_load_state_dict_post_hook(lambda _: loads.append(1))
        return made

    loads = []
    assert_resumes_within_an_epoch(hooked, tmp_path, "cpu")
    assert loads == [1]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_run_on_cuda_resumes_within_an_epoch(optimizer, tmp_path, gpu):
    assert_resumes_within_an_epoch(optimizer, tmp_path, gpu)


def with_a_disk_each(folder):
    (own := folder / str(_ranks.rank())).mkdir()
    os.chdir(own)
    folders._VISIBLE_WITHIN_SECONDS = 0.2
    with pytest.raises(ValueError, match=r"rank 1 does not see .* disk that all workers share"):
        fit(TrainerDesc(checkpoint_dir="run"), **jobs.bag())
    assert not list(own.glob("run/*"))


@pytest.mark.slow
def test_workers_without_a_shared_disk_are_refused_at_the_start(tmp_path):
    in_ranks(2, with_a_disk_each, tmp_path)


def packed_runs_resume(folder):
    optimizer = partial(torchfast.optim.AdamW, moments="packed", max_grad_norm=1)
    for trainer in ("data_parallel", "fully_sharded", "pipeline"):
        assert_resumes_within_an_epoch(optimizer, folder / trainer, "cpu", trainer)
        index = dcp.FileSystemReader(next(folder.glob(f"{trainer}/check*"))).read_metadata()
        assert "optimizer/2.weight/packed_moments_v1" in index.state_dict_metadata


def test_runs_with_packed_moments_resume_on_two_ranks(tmp_path):
    in_ranks(2, packed_runs_resume, tmp_path)
