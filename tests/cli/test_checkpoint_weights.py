"""Which weights `torchfast fold --weights` takes from checkpoints as people save them."""

import argparse
import os
import pickle
import shutil
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from support import conv_net, perturb
from torch.optim.swa_utils import AveragedModel

import torchfast
from torchfast.cli.shipping import reading, weights


class Options(dict):
    pass


def behind(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def taken(path, take=None):
    return weights.choose(conv_net(), reading.read(Path(path)), take).state


def assert_is_of(state, model):
    torch.testing.assert_close(state, dict(model.state_dict()), rtol=0, atol=0)


ONE_MODEL = {
    "ddp and compile": lambda m: behind("module._orig_mod.", m),
    "lightning": lambda m: {
        "state_dict": behind("net.", m) | {"loss.weight": torch.ones(2)},
        "hyper_parameters": Options(lr=0.1, path=Path("a")),
    },
    "with other objects": lambda m: {
        "model_state_dict": m.state_dict(),
        "args": argparse.Namespace(lr=0.1),
        "best": [np.float64(0.5), np.arange(3), defaultdict(list, a=[1])],
        "optimizer": torch.optim.Adam(m.parameters()).state_dict(),
    },
    "an SWA that has not begun": lambda m: {
        "state_dict": m.state_dict(),
        "callbacks": {
            "StochasticWeightAveraging": {"average_model_state": conv_net().state_dict()}
        },
        "swa": AveragedModel(conv_net()).state_dict(),
        "losses": deque([1.0, 2.0], maxlen=3),
    },
    "twice": lambda m: {"model": m.state_dict(), "best": m.state_dict()},
    "a pickled module": lambda m: {"model": m},
    "an EMA's state": lambda m: torchfast.ModelEMA(m).state_dict(),
}
WITH_AVERAGE = {
    "timm": lambda m, a: {"state_dict": m.state_dict(), "state_dict_ema": behind("module.", a)},
    "torchvision": lambda m, a: {
        "model": m.state_dict(),
        "other": behind("module.", a) | {"n_averaged": torch.tensor(3)},
    },
    "negated": lambda m, a: {"model_no_ema": m.state_dict(), "model_ema": a.state_dict()},
    "one dict": lambda m, a: {"state_dict": behind("model.", m) | behind("modelEMA.module.", a)},
    "ema-pytorch": lambda m, a: {"ema": behind("online_model.", m) | behind("ema_model.", a)},
    "WeightAveraging": lambda m, a: {
        "state_dict": behind("net.", a),
        "current_model_state": behind("net.", m),
    },
    "our callback": lambda m, a: {
        "state_dict": behind("net.", a),
        "torchfast_ema": {
            "ema": {"averages": [behind("net.", a)]},
            "live_weights": behind("net.", m),
        },
    },
}


@pytest.mark.parametrize("form", ONE_MODEL)
def test_the_weights_are_found(tmp_path, form):
    torch.save(ONE_MODEL[form](model := conv_net()), tmp_path / "last.pt")
    assert_is_of(taken(tmp_path / "last.pt"), model)


@pytest.mark.parametrize("form", WITH_AVERAGE)
def test_the_average_is_taken_unless_the_others_are_asked_for(tmp_path, form):
    torch.save(WITH_AVERAGE[form](live := conv_net(), average := conv_net()), tmp_path / "last.pt")
    assert_is_of(taken(tmp_path / "last.pt"), average)
    assert_is_of(taken(tmp_path / "last.pt", "live"), live)


@pytest.mark.parametrize("trainable_only", [False, True])
def test_our_checkpoint_with_frozen_weights(tmp_path, trainable_only):
    (model := conv_net())[0].requires_grad_(False)
    ema = torchfast.ModelEMA(model, 0.5, tau=0, trainable_only=trainable_only)
    perturb(model[3])
    torchfast.loop.save_checkpoint(path := tmp_path / "last.pt", model=model, teacher=ema, epoch=3)
    assert_is_of(taken(path), ema.ema)
    assert_is_of(taken(path, "states/model"), model)


def test_shadow_parameters_get_the_buffers_of_the_model(tmp_path):
    live, average = conv_net(), conv_net()
    average[1].running_mean, average[1].running_var = live[1].running_mean, live[1].running_var
    shadow = {"shadow_params": list(average.parameters()), "decay": 0.9}
    torch.save({"model": live.state_dict(), "ema": shadow}, tmp_path / "last.pt")
    assert_is_of(taken(tmp_path / "last.pt"), average)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: {"student": conv_net().state_dict(), "teacher": conv_net().state_dict()},
            "among: student, teacher",
        ),
        (
            lambda: {"averages": [conv_net().state_dict(), conv_net().state_dict()]},
            "averages/0, averages/1",
        ),
        (
            lambda: {"model": conv_net().state_dict(), "ema": conv_net()[:2].state_dict()},
            "ema does not fit the model: it lacks 3.weight",
        ),
        (lambda: conv_net().append(torch.nn.Linear(2, 2)).state_dict(), "the model lacks 4.weight"),
        (
            lambda: behind("model.", conv_net()) | {"model_ema.0weight": torch.ones(2, 2)},
            "seems to belong",
        ),
        (lambda: {"epoch": 3}, "none of the model's keys"),
    ],
)
def test_no_guess_is_made(tmp_path, make, message):
    torch.save(make(), tmp_path / "last.pt")
    with pytest.raises(ValueError, match=message):
        taken(tmp_path / "last.pt")


@pytest.fixture
def run_of_fit(tmp_path):
    model, data = conv_net(), [(torch.randn(2, 3, 5, 5), torch.randn(2, 2, 1, 1))] * 2
    desc = torchfast.train.TrainerDesc(checkpoint_dir=str(tmp_path / "run"), ema={"decay": 0.5})
    optimizer, loss = torch.optim.SGD(model.parameters(), 0.1), torch.nn.MSELoss()
    return torchfast.train.fit(desc, model=model, optimizer=optimizer, loss=loss, data=data)


def test_the_folders_of_fit_and_of_torchfast_train(tmp_path, run_of_fit):
    torch.save(run_of_fit.state_dict, tmp_path / "model.pt")
    torch.save(run_of_fit.ema_state_dict, tmp_path / "ema.pt")
    for folder in (tmp_path, tmp_path / "run", tmp_path / "run/checkpoint-1"):
        torch.testing.assert_close(taken(folder), dict(run_of_fit.ema_state_dict))
        torch.testing.assert_close(taken(folder, "live"), dict(run_of_fit.state_dict))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copytree, (os.path.dirname(__file__), str(self.path))


def test_no_code_of_a_file_runs(tmp_path, run_of_fit):
    trace, model = tmp_path / "trace", conv_net()
    torch.save({"model": model.state_dict(), "note": MakesAFolder(trace)}, tmp_path / "last.pt")
    assert_is_of(taken(tmp_path / "last.pt"), model)
    (tmp_path / "run/checkpoint-1/SHA256SUMS").unlink()
    for path in (tmp_path / "plain.pkl", tmp_path / "run/checkpoint-1/.metadata"):
        path.write_bytes(pickle.dumps([MakesAFolder(trace), "rank/0"], 2))
        with pytest.raises(ValueError, match=f"{path.name} is damaged"):
            taken(path if path.suffix else path.parent)
    assert not trace.exists()


@pytest.mark.parametrize("name", ["last.pt", "last.safetensors"])
@pytest.mark.parametrize("damage", ["empty", "cut", "pointer", "flipped"])
def test_a_damaged_file_gets_one_line_that_names_it(tmp_path, name, damage):
    save = torch.save if name == "last.pt" else pytest.importorskip("safetensors.torch").save_file
    save(conv_net().state_dict(), path := tmp_path / name)
    data = path.read_bytes()
    place = data.index(b"0.weight") - 1
    flipped = data[:place] + b"\xff" + data[place + 1 :]
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    path.write_bytes({"empty": b"", "cut": data[:-99], "pointer": pointer}.get(damage, flipped))
    with pytest.raises(ValueError, match=f"{name} is damaged") as caught:
        taken(path)
    assert "\n" not in str(caught.value)
