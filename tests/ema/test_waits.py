"""In a steady state the host never waits for the GPU, and the device counts as the host would."""

import copy
import math

import emulation
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import conv_net, perturb, snapshot, unchanged
from torch import nn

import torchfast
from torchfast import ModelEMA
from torchfast import ema as schedules

SCHEDULES = [
    schedules.Constant(0.7),
    schedules.ExponentialRamp(0.9, 3),
    schedules.ExponentialRamp(0.9, 0),
    schedules.RationalRamp(0.4),
    schedules.PowerWarmup(0.8, 2, 0.75),
    schedules.HalfLife(3),
    schedules.EqualAverage(),
    schedules.PowerFunction(0.2),
    lambda n: 0.9 - 0.5 / n,
    lambda n: 0.6,
]


class Scaled(torch.optim.SGD):
    """Is told of a step to skip as a fused optimizer is, and leaves the weights to the test."""

    def step(self):
        pass

    def step_with(self, is_skipped):
        self.found_inf = is_skipped
        self.step()


@pytest.mark.parametrize(
    "wait",
    [
        lambda t: t.item(),
        lambda t: bool(t),
        lambda t: t.tolist(),
        lambda t: torch.zeros(3).add_(torch.ones(3), alpha=t),
        lambda t: ModelEMA(nn.Linear(1, 1)),
    ],
)
def test_the_emulation_fails_on_a_wait(emulated, wait):
    with pytest.raises(emulation.Wait), emulation.no_waits(emulated):
        wait(torch.ones(()))


@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": True}, {"dtype": torch.bfloat16}])
@pytest.mark.waits
def test_updates_do_not_wait_even_if_a_buffer_is_reassigned(device, options):
    model = conv_net(device)
    ema = ModelEMA(model, 0, tau=0, **options)
    ema.update()
    with emulation.no_waits(device):
        for _ in range(3):
            model[1].running_mean = (
                torch.full_like(model[1].running_mean, 2) * model[1].running_mean
            )
            ema.update()
    assert ema.updates == 4
    assert torch.equal(ema.ema[1].running_mean, model[1].running_mean.to(ema.ema[0].weight.dtype))


@pytest.mark.waits
def test_new_lists_do_not_wait(device):
    pairs = [(torch.zeros(n, device=device), torch.ones(n, device=device)) for n in range(300)]
    torchfast.backend(device)
    with emulation.no_waits(device):
        torchfast.ema_update_(*zip(*pairs, strict=True), 0.75)
    assert all((average == 0.25).all() for average, _ in pairs)


@pytest.mark.waits
def test_a_scaler_and_a_fused_optimizer_do_not_wait(device):
    model, x = nn.Linear(3, 3, device=device), torch.randn(2, 3, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    scaler, ema = torch.amp.GradScaler(device.type, 4), ModelEMA(model, tau=2).attach(optimizer)
    for step, factor in enumerate((1, torch.inf, 1, torch.nan, 1)):
        optimizer.zero_grad()
        scaler.scale(factor * model(x).sum()).backward()
        with emulation.no_waits(device) if step else torch.no_grad():
            scaler.step(optimizer)
        scaler.update()
    assert (ema.updates, ema.skipped) == (3, 0)


@given(
    decays=st.lists(st.sampled_from(SCHEDULES), min_size=1, max_size=2),
    start=st.integers(0, 2),
    every=st.integers(1, 3),
    dtype=st.sampled_from([None, torch.bfloat16]),
    events=st.lists(st.sampled_from(["step", "step", "overflow", "nan", "set"]), max_size=9),
)
def test_the_device_counts_and_skips_as_the_host_does(device, decays, start, every, dtype, events):
    model = conv_net(device)
    options = {"start": start, "every": every, "dtype": dtype, "skip_nonfinite": True}
    optimizer = Scaled(model.parameters())
    ema = ModelEMA(model, decays, **options).attach(optimizer)
    on_host = ModelEMA(model, decays, **options)
    for event in events:
        perturb(model)
        model[0].bias.data[0] = torch.nan if event == "nan" else 0
        if event == "set":
            ema.updates = on_host.updates = 5
        flag = torch.tensor(float(event == "overflow"), device=device)
        with emulation.no_waits(device):
            optimizer.step_with(flag)
        if event != "overflow":
            with torchfast.use_backend("torch"):
                on_host.update()
    assert (ema.updates, ema.skipped) == (on_host.updates, on_host.skipped)
    for found, expected in zip(ema.emas, on_host.emas, strict=True):
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=1e-6, atol=1e-6)


def test_a_schedule_that_takes_no_tensor_still_follows_the_real_steps(device):
    model, seen = conv_net(device), []

    def schedule(n):
        seen.append(math.floor(n))
        return 0.5

    ema = ModelEMA(model, schedule).attach(optimizer := Scaled(model.parameters()))
    for flag in (0.0, 1.0, 0.0):
        optimizer.step_with(torch.tensor(flag, device=device))
    assert seen == [1, 2] and ema.updates == 2


def test_a_decay_out_of_range_on_the_device_is_reported_and_not_applied(emulated):
    ema = ModelEMA(model := conv_net(), lambda n: n / 1.5, skip_nonfinite=True)
    ema.update()
    before = snapshot(ema.ema)
    perturb(model)
    ema.update()
    with pytest.raises(ValueError, match=r"between 0 and 1.*after update 1"):
        ema.state_dict()
    assert unchanged(ema.ema, before) and ema.updates == 1


def test_counts_on_the_device_are_saved_and_copied(device):
    ema = ModelEMA(model := conv_net(device), updates=4, skip_nonfinite=True)
    ema.update()
    model[0].bias.data[0] = torch.inf
    ema.update()
    state, twin = ema.state_dict(), copy.deepcopy(ema)
    assert (state["updates"], state["skipped"]) == (twin.updates, twin.skipped) == (5, 1)


@pytest.mark.parametrize("guard", [False, True])
def test_a_graph_leaves_copied_tensors_alone_until_the_averages_move(device, guard):
    model = conv_net(device)
    options = {"every": 4, "policy": {"*.running_*": "copy"}, "skip_nonfinite": guard}
    captured, eager = (ModelEMA(model, 0.9, tau=3, **options) for _ in range(2))
    graph, capture = emulation.graph_on(device)
    with capture:
        captured.update()
    for n in range(10):
        perturb(model)
        model[0].bias.data[0] = torch.nan if guard and n == 3 else 0
        graph.replay()
        eager.update()
        torch.testing.assert_close(captured.ema.state_dict(), eager.ema.state_dict())
    assert (captured.updates, captured.skipped) == (10 - guard, guard)


def test_parameters_and_buffers_of_both_kinds_take_one_launch(emulated):
    ema = ModelEMA(conv_net().bfloat16())
    before = emulation.count_launches()
    ema.update()
    assert emulation.count_launches() == before + 1
