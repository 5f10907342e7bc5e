import io
import pickle

import pytest
import torch
from support import SAVED, conv_net, perturb, snapshot, unchanged
from torch import nn
from torch.optim.swa_utils import AveragedModel

from torchfast import ModelEMA
from torchfast.ema import Constant, PowerFunction, RationalRamp, save_snapshot, synthesize

pytestmark = pytest.mark.filterwarnings("ignore:the state's schedule")


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("dtype", [None, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("stop", [1, 4, 6])
def test_a_resumed_run_equals_an_uninterrupted_one(device, dtype, stop):
    model = conv_net(device)
    ema = ModelEMA(model, [PowerFunction(0.1), RationalRamp()], start=2, every=3, dtype=dtype)
    resumed = ModelEMA(conv_net(device), [0.5, 0.5], dtype=dtype)
    for n in range(12):
        if n == stop:
            resumed.load_state_dict(through_a_file(ema.state_dict()))
        perturb(model)
        for each in (ema, resumed):
            each.update(model)
    assert resumed.updates == 12 and resumed.decays == ema.decays
    assert all(unchanged(a, snapshot(b)) for a, b in zip(ema.emas, resumed.emas, strict=True))


def test_the_states_of_other_emas_load():
    source, ema = conv_net().half(), ModelEMA(conv_net())
    ema.load_state_dict(nn.DataParallel(source).state_dict(), updates=7)
    assert ema.updates == 7 and unchanged(ema.ema, snapshot(source.float()))
    averaged = AveragedModel(source := conv_net())
    averaged.update_parameters(source)
    ema.load_state_dict(averaged.state_dict())
    assert ema.updates == 1 and unchanged(ema.ema, snapshot(source))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state["averages"][0], "holds no update count"),
        (lambda state: state | {"averages": state["averages"] * 2}, "has 2 averages, not 1"),
        (lambda state: state | {"cadence": "{"}, "schedules cannot be restored"),
        (lambda state: ModelEMA(conv_net(), lambda n: 0.5).state_dict(), "schedule of your own"),
        (lambda state: ModelEMA(conv_net().double()).state_dict(), "would lose precision"),
        (lambda state: state | {"updates": -1}, "update count must be at least 0"),
        (lambda state: {"format": 1}, "lacks averages"),
        (lambda state: conv_net(), "must be a dict"),
    ],
)
def test_a_state_that_does_not_fit_raises_and_changes_nothing(spoil, message):
    ema = ModelEMA(conv_net(), Constant(0.5))
    before = snapshot(ema.ema)
    with pytest.raises((ValueError, TypeError), match=message):
        ema.load_state_dict(spoil(ModelEMA(conv_net(), updates=5).state_dict()))
    assert unchanged(ema.ema, before) and (ema.updates, ema.decay) == (0, Constant(0.5))


def test_format_1_of_the_state_and_of_snapshots_opens():
    """Both are of a weight that was 1, 2, 3 and 4 at four updates."""
    ema = ModelEMA(nn.Linear(1, 1, bias=False))
    ema.load_state_dict(torch.load(SAVED / "ema-state-1.pt", weights_only=True))
    weight = 4 - sum((n / 4) ** (PowerFunction(0.2).gamma + 1) for n in (1, 2, 3))
    assert (ema.updates, ema.decay) == (4, PowerFunction(0.2))
    assert ema.ema.weight.item() == pytest.approx(weight)
    assert synthesize(SAVED / "ema-snapshots-1", 0.2)["weight"].item() == pytest.approx(weight)


def test_post_hoc_averages_match_tracked_ones(tmp_path):
    model, widths = conv_net(), [0.03, 0.075, 0.15]
    model.register_buffer("mask", torch.tensor([-torch.inf]))
    ema = ModelEMA(model, [PowerFunction(0.05), PowerFunction(0.10)]).attach(
        optimizer := torch.optim.SGD(model.parameters(), 0.01)
    )
    tracked = ModelEMA(model, [PowerFunction(width) for width in widths]).attach(optimizer)
    for n in range(1, 1001):  # a random walk
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        if n % 50 == 0:
            save_snapshot(ema, tmp_path)
        if n == 800:
            earlier = tracked.emas[1][0].weight.clone()
    for width, average in zip(widths, tracked.emas, strict=True):
        state = synthesize(tmp_path, width)
        nearest = min((kept[0].weight - average[0].weight).norm() for kept in ema.emas)
        assert (state["0.weight"] - average[0].weight).norm() < nearest / 10
        assert state.keys() == model.state_dict().keys() and state["mask"] == -torch.inf
    found = synthesize(tmp_path, widths[1], updates=800)["0.weight"]
    torch.testing.assert_close(found, earlier, atol=1e-3, rtol=0)


def test_snapshots_of_two_runs_are_not_mixed(tmp_path):
    for updates, folder in ((50, "."), (100, "."), (60, "other")):
        save_snapshot(ModelEMA(conv_net(), PowerFunction(), updates=updates), tmp_path / folder)
    for path in (tmp_path / "other").iterdir():
        path.rename(tmp_path / path.name)
    with pytest.raises(ValueError, match=r"100-0\.pt is older than"):
        synthesize(tmp_path, 0.1)


def test_snapshots_that_cannot_serve_are_named(tmp_path):
    with pytest.raises(ValueError, match="holds no snapshots"):
        synthesize(tmp_path, 0.1)
    with pytest.raises(ValueError, match="need power-function averages"):
        save_snapshot(ModelEMA(conv_net(), updates=3), tmp_path)
    save_snapshot(ModelEMA(conv_net(), PowerFunction(), updates=3), tmp_path)
    with pytest.raises(ValueError, match="only after 3"):
        synthesize(tmp_path, 0.1, updates=2)
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{path.name} is truncated"):
        synthesize(tmp_path, 0.1)


@pytest.mark.parametrize("version", [1, 2])
def test_a_pickled_ema_of_each_format_goes_on_where_it_was(version):
    """Both have followed weights of 4 and 8, skipped a NaN, and averaged 8."""
    ema = torch.load(SAVED / f"ema-pickle-{version}.pt", weights_only=False)
    assert (ema.updates, ema.skipped, ema.note) == (3, 1, "mine")
    assert ema.decays == (Constant(0.5), RationalRamp(0.25))
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    for value in (0, torch.nan, 3):
        for parameter in model.parameters():
            nn.init.constant_(parameter, value)
        ema.update(model)
    assert [p.item() for p in ema.ema.parameters()] == [4, 3] and ema.skipped == 2
    assert ema.ema[0].weight.dtype == torch.float64


def test_a_model_that_holds_its_own_ema_is_pickled_with_it():
    model = conv_net()
    model.average = ModelEMA(model, 0, tau=0)
    twin = pickle.loads(pickle.dumps(model))
    perturb(twin)
    twin.average.update(twin)
    average = twin.average
    del twin.average
    assert unchanged(average.ema, snapshot(twin))
