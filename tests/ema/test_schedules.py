import copy
import math

import pytest
import torch
from emulation import graph_on
from hypothesis import given
from hypothesis import strategies as st
from support import conv_net, perturb, snapshot, unchanged
from torch import nn
from torch.optim import swa_utils

from torchfast import ModelEMA
from torchfast import ema as schedules
from torchfast.ema import (
    Constant,
    EqualAverage,
    ExponentialRamp,
    HalfLife,
    PowerFunction,
    PowerWarmup,
    RationalRamp,
)

ALL = [
    Constant(0.9),
    ExponentialRamp(0.9, 3),
    RationalRamp(0.6),
    PowerWarmup(0.8, 2, 0.75),
    HalfLife(4),
    EqualAverage(),
    PowerFunction(0.1),
]


def test_the_formulas_give_known_values():
    assert [schedule(4) for schedule in ALL[:-1]] == pytest.approx(
        [0.9, 0.9 * (1 - math.exp(-4 / 3)), 5 / 14, 1 - 3**-0.75, 0.5**0.25, 0.75]
    )
    assert RationalRamp(0.6)(100) == 0.6 and PowerWarmup(0.8)(100) == 0.8
    assert [round(PowerFunction(width).gamma, 2) for width in (0.05, 0.10)] == [16.97, 6.94]
    assert PowerFunction(0.1)(4) == pytest.approx(0.75**7.94, rel=1e-3)


def timm_peer(model, **options):
    peer = pytest.importorskip("timm.utils").ModelEmaV3(model, **options)
    return peer.module, lambda n: peer.update(model, step=n)


def ema_pytorch_peer(model, **options):
    peer = pytest.importorskip("ema_pytorch").EMA(model, update_every=1, **options)
    return peer.ema_model, lambda n: peer.update()


def torch_ema_peer(model, **options):
    peer = pytest.importorskip("torch_ema").ExponentialMovingAverage(model.parameters(), **options)
    average = copy.deepcopy(model)
    return average, lambda n: (peer.update(), peer.copy_to(average.parameters()))


def averaged_model_peer(model, **options):
    peer = swa_utils.AveragedModel(model, **options)
    return peer.module, lambda n: peer.update_parameters(model)


@pytest.mark.parametrize(
    ("peer", "theirs", "ours"),
    [
        (timm_peer, {"decay": 0.9}, {"decay": Constant(0.9), "start": 1}),
        (
            timm_peer,
            {"decay": 0.8, "use_warmup": True, "warmup_gamma": 2, "update_after_step": 3},
            {"decay": PowerWarmup(0.8, gamma=2), "start": 4},
        ),
        (
            ema_pytorch_peer,
            {"beta": 0.8, "update_after_step": 3, "inv_gamma": 2, "power": 0.75},
            {"decay": PowerWarmup(0.8, 2, 0.75), "start": 4},
        ),
        (torch_ema_peer, {"decay": 0.7}, {"decay": RationalRamp(0.7)}),
        (torch_ema_peer, {"decay": 0.7, "use_num_updates": False}, {"decay": Constant(0.7)}),
        (averaged_model_peer, {}, {"decay": EqualAverage()}),
        (
            averaged_model_peer,
            {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)},
            {"decay": Constant(0.9), "start": 1},
        ),
    ],
)
def test_the_documented_settings_reproduce_each_peer(device, peer, theirs, ours):
    model = conv_net(device)
    ema, (average, update) = ModelEMA(model, **ours), peer(model, **theirs)
    for n in range(1, 31):
        perturb(model)
        ema.update()
        update(n)
        torch.testing.assert_close(list(ema.ema.parameters()), list(average.parameters()))


@given(schedule=st.sampled_from(ALL), start=st.integers(0, 5), every=st.integers(1, 4))
def test_start_follows_the_model_and_every_compounds_the_decays(device, schedule, start, every):
    model = nn.Linear(3, 2, bias=False, device=device)
    ema = ModelEMA(model, schedule, start=start, every=every)
    expected, owed = model.weight.detach().double(), 1.0
    for n in range(1, 15):
        perturb(model)
        ema.update()
        owed *= schedule(n - start) if n > start else 0
        if n <= start or (n - start) % every == 0:
            expected, owed = owed * expected + (1 - owed) * model.weight.detach(), 1.0
        torch.testing.assert_close(ema.ema.weight, expected.float())


def test_every_keeps_the_horizon(device):
    model = nn.Linear(1, 1, bias=False, device=device)
    nn.init.zeros_(model.weight)
    ema = ModelEMA(model, HalfLife(12), every=4)
    nn.init.ones_(model.weight)
    for _ in range(12):
        ema.update()
    assert ema.ema.weight.item() == pytest.approx(0.5)


def test_several_averages_equal_separate_ones(device):
    model = nn.Sequential(conv_net(), nn.Linear(300, 300)).to(device)
    together, apart = ModelEMA(model, ALL), [ModelEMA(model, each) for each in ALL]
    for _ in range(4):
        perturb(model)
        for ema in (together, *apart):
            ema.update()
    assert together.ema is together.emas[0] and together.decays == tuple(ALL)
    assert all(unchanged(a, snapshot(b.ema)) for a, b in zip(together.emas, apart, strict=True))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_captured_update_follows_schedules_start_and_every(device, dtype):
    model = nn.Linear(40, 3, device=device)
    eager, captured = (ModelEMA(model, ALL, start=2, every=2, dtype=dtype) for _ in range(2))
    graph, capture = graph_on(device)
    with capture:
        captured.update()
    for _ in range(9):
        perturb(model)
        eager.update()
        graph.replay()
        for a, b in zip(eager.emas, captured.emas, strict=True):
            torch.testing.assert_close(a.state_dict(), b.state_dict())
    assert captured.updates == 9


@pytest.mark.parametrize("use_buffers", [False, True])
def test_averaged_model_can_use_the_kernels(device, use_buffers):
    model = conv_net(device)
    ours, theirs = (
        swa_utils.AveragedModel(model, multi_avg_fn=function, use_buffers=use_buffers)
        for function in (schedules.multi_avg_fn(0.9), swa_utils.get_ema_multi_avg_fn(0.9))
    )
    equal = swa_utils.AveragedModel(model, multi_avg_fn=schedules.multi_avg_fn(EqualAverage()))
    seen = []
    for _ in range(5):
        perturb(model)
        seen.append(model[0].weight.detach().clone())
        for averaged in (ours, theirs, equal):
            averaged.update_parameters(model)
    theirs.module[1].num_batches_tracked.fill_(5)  # torch averages this count, and truncates it
    torch.testing.assert_close(copy.deepcopy(ours).state_dict(), theirs.state_dict())
    torch.testing.assert_close(equal.module[0].weight, torch.stack(seen).mean(0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Constant(2), "decay must be between 0 and 1"),
        (lambda: HalfLife(0), "steps must be greater than 0"),
        (lambda: PowerFunction(0.3), "width must be between"),
        (lambda: ModelEMA(conv_net(), EqualAverage), r"write EqualAverage\(\.\.\.\)"),
        (lambda: ModelEMA(conv_net(), [0.9] * 9), "1 to 8 averages"),
        (lambda: ModelEMA(conv_net(), every=0), "every must be at least 1"),
        (lambda: ModelEMA(conv_net(), lambda n: 1.5).update(), "decay must be between 0 and 1"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
