"""Snapshots that are damaged, or of which a kill has left only a part."""

import shutil

import pytest
import torch
from support import SAVED
from torch import nn

from torchfast import ModelEMA
from torchfast.ema import PowerFunction, save_snapshot, synthesize


@pytest.fixture
def folder(tmp_path):
    model = nn.Linear(2, 1, bias=False)
    ema = ModelEMA(model, [PowerFunction(0.05), PowerFunction(0.1)])
    for _ in range(3):
        model.weight.data += torch.randn(1, 2)
        ema.update()
        save_snapshot(ema, tmp_path)
    return tmp_path


def test_a_second_run_is_refused_and_a_resumed_one_goes_on(folder):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    ema = ModelEMA(model := nn.Linear(2, 1, bias=False), [PowerFunction(0.05), PowerFunction(0.1)])
    ema.update()
    checkpoint = ema.state_dict()
    for _ in range(4):  # also at a count that the first run has not reached
        with pytest.raises(FileExistsError, match="another run"):
            save_snapshot(ema, folder)
        ema.update()
    ema.load_state_dict(checkpoint)
    ema.update()
    save_snapshot(ema, folder)
    save_snapshot(ema, folder)
    [aside] = folder.glob("before-resume-*")
    kept = [*folder.glob("ema-000000001-*"), *aside.iterdir()]
    assert {path.name: path.read_bytes() for path in kept} == before
    assert synthesize(folder, 0.07).keys() == model.state_dict().keys()


def test_a_flipped_bit_anywhere_is_an_error_that_names_the_file(folder):
    path = min(folder.iterdir())
    intact = path.read_bytes()
    assert "weights" in torch.load(path, weights_only=True)  # the checksum is no obstacle to torch
    for position in range(len(intact)):
        damaged = bytearray(intact)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=path.name):
            synthesize(folder, 0.07)


def test_damaged_weights_in_a_file_without_that_checksum_are_found_too(tmp_path):
    path = max(shutil.copytree(SAVED / "ema-snapshots-1", tmp_path / "old").iterdir())
    values = next(iter(torch.load(path, weights_only=True)["weights"].values())).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(values, bytes(len(values)), 1))
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        synthesize(path.parent, 0.07)


def test_half_of_a_snapshot_is_not_used(folder):
    expected = synthesize(folder, 0.07, updates=2)
    max(folder.iterdir()).unlink()
    with pytest.warns(UserWarning, match="ema-000000003-0.pt is part of a snapshot that lacks"):
        torch.testing.assert_close(synthesize(folder, 0.07), expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="lacks some of its 2 files"):
        synthesize(folder, 0.07, updates=3)
