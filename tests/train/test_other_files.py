"""A run deletes and replaces no file of the user's or of another run."""

import dataclasses

import jobs
import pytest
import torch

from torchfast.cli import main
from torchfast.train import TrainerDesc, fit


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def train(*options, **settings):
    TrainerDesc(**settings).to_file("desc.toml")
    return main(["train", "desc.toml", "jobs:sequential", *options])


def test_fit_deletes_only_its_own_checkpoints_and_drafts(tmp_path):
    fit(desc := TrainerDesc(checkpoint_dir="."), **jobs.sequential())
    names = "partial/notes", "checkpoint-0/.metadata", "checkpoint-1/notes", ".torchfast-draft-a/b"
    abandoned = tmp_path / f".torchfast-draft-{'0' * 32}/__0_0.distcp"
    for path in (*map(tmp_path.joinpath, names), abandoned):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    fit(dataclasses.replace(desc, epochs=3, resume=True), **jobs.sequential())
    left = {path for path in contents(tmp_path) if path.parent.name != "checkpoint-3"}
    assert left == set(map(tmp_path.joinpath, names))


def test_an_empty_checkpoint_dir_is_refused():
    with pytest.raises(ValueError, match="checkpoint_dir is empty"):
        fit(TrainerDesc(checkpoint_dir=""), **jobs.sequential())


def test_a_second_dump_keeps_the_first(tmp_path):
    fit(desc := TrainerDesc(dump={"directory": ".", "fields": ["loss"]}), **jobs.sequential())
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="part-0-0 exists"):
        fit(desc, **jobs.sequential())
    assert contents(tmp_path) == before


def test_only_the_same_run_or_overwrite_replaces_the_weights(tmp_path, capsys):
    first = {"ema": jobs.EMA, "checkpoint_dir": "first"}
    assert train(**first) == train("--out", "other", checkpoint_dir="second") == 0
    before = contents(tmp_path / "weights")
    assert train() == train("--resume", checkpoint_dir="second", epochs=2) == 1
    assert "weights of another run" in capsys.readouterr().err
    assert contents(tmp_path / "weights") == before
    assert train("--resume", **first, epochs=2) == 0 and contents(tmp_path / "weights") != before
    (tmp_path / "first").rename("moved"), (tmp_path / "second").rename("first")
    assert train("--resume", checkpoint_dir="first", epochs=3) == 1
    assert train("--overwrite") == 0
    assert [path.name for path in contents(tmp_path / "weights")] == ["model.pt"]


def test_the_weights_of_a_run_that_ended_meanwhile_stay(tmp_path, monkeypatch):
    def overtaken(*args, **kwargs):
        (tmp_path / "weights/model.pt").write_text("theirs")
        return fit(*args, **kwargs)

    monkeypatch.setattr("torchfast.train.fit", overtaken)
    assert train() == 0 and (tmp_path / "weights/model.pt").read_text() == "theirs"
    [own] = tmp_path.glob("weights/run-*/model.pt")
    assert torch.load(own, weights_only=True)
