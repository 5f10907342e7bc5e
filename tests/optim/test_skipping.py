"""GradScaler, skip_nonfinite and CUDA graphs. None of them waits for the GPU."""

import gc
import weakref

import emulation
import pytest
import torch
from optimizers import CONFIGURATIONS, Pair, everything_in, parameters, widened
from support import same_bits
from torch import nn

import torchfast
from torchfast import ModelEMA


@pytest.mark.parametrize("name", CONFIGURATIONS)
@pytest.mark.parametrize("how", ["scaler", "scaler after unscale_", "skip_nonfinite"])
def test_a_skipped_step_changes_nothing(device, name, how):
    pair = Pair(name, parameters(device), 10, skip_nonfinite=how == "skip_nonfinite", fused=True)
    optimizer = pair.optimizer
    scaler = torch.amp.GradScaler(device.type, 64, enabled="scaler" in how)
    ema = ModelEMA(nn.ParameterList(pair.ours), tau=2).attach(optimizer)
    for step, bad in enumerate([torch.inf, None, None, torch.nan, None]):
        pair.draw(scale=scaler.scale(torch.ones((), device=device)).item())
        if bad:
            pair.ours[-1].grad[-1] = bad
        else:
            pair.step_reference(unscale=1 / scaler.get_scale())
        if how == "scaler after unscale_":
            scaler.unscale_(optimizer)
        before, gradient = everything_in(optimizer, ema), pair.ours[2].grad.clone()
        with emulation.no_waits(device) if step else torch.no_grad():
            scaler.step(optimizer)
            norm = optimizer.grad_norm
        scaler.update()
        assert same_bits(pair.ours[2].grad, gradient)
        if not bad:
            torch.testing.assert_close(widened(norm), pair.norm, rtol=1e-5, atol=0)
        elif step:
            assert all(map(same_bits, everything_in(optimizer, ema), before))
    pair.check()
    assert (ema.updates, ema.skipped) == (3, 0)


def test_without_a_guard_a_nan_spreads_as_it_does_in_torch(device):
    pair = Pair("SGD", parameters(device), 1)
    pair.draw()
    pair.ours[-1].grad[0] = torch.nan
    pair.step_with_these_gradients()
    assert pair.ours[2].isnan().all() and pair.theirs[2].isnan().all()


@pytest.mark.parametrize("name", ["AdamW", "AdamW, amsgrad", "SGD, dampened"])
def test_a_whole_step_replays_from_a_graph(device, name):
    lr = torch.tensor(0.02, device=device)
    pair = Pair(name, parameters(device), 10, skip_nonfinite=True)
    pair.optimizer.param_groups[0]["lr"] = lr
    model = nn.ParameterList(pair.ours)
    ema, eager = ModelEMA(model, 0.9, tau=3).attach(pair.optimizer), ModelEMA(model, 0.9, tau=3)
    graph, capture = emulation.graph_on(device)
    for step in range(7):
        for parameter in pair.ours:
            parameter.grad = (parameter.grad if step else torch.empty_like(parameter)).normal_()
        pair.reference.param_groups[0]["lr"] = lr.mul_(0.75).item()
        if step == 1:
            with capture:
                pair.optimizer.step()
        if step == 3:
            pair.ours[-1].grad[0] = torch.inf
        graph.replay() if step else pair.optimizer.step()
        if step != 3:
            pair.step_reference()
            eager.update()
    pair.check()
    assert ema.updates == 6
    torch.testing.assert_close(widened(pair.optimizer.grad_norm), pair.norm, rtol=1e-5, atol=0)
    torch.testing.assert_close(ema.ema.state_dict(), eager.ema.state_dict())


def test_the_first_step_cannot_be_captured(device):
    (pair := Pair("AdamW", parameters(device))).draw()
    with pytest.raises(RuntimeError, match="before the capture"), emulation.graph_on(device)[1]:
        pair.optimizer.step()


def test_a_clipped_step_with_its_ema_takes_four_launches(emulated):
    pair = Pair("AdamW", parameters(emulated), 1)
    torchfast.ModelEMA(nn.ParameterList(pair.ours)).attach(pair.optimizer)
    pair.step()
    before = emulation.count_launches()
    pair.step()
    assert emulation.count_launches() == before + 4


@pytest.mark.parametrize("name", ["AdamW", "AdamW, amsgrad"])
def test_a_loss_scale_whose_squares_overflow_float32(device, name):
    pair = Pair(name, parameters(device), 1, fused=True)
    scaler = torch.amp.GradScaler(device.type, 2.0**66)
    pair.draw(scale=scaler.scale(torch.ones((), device=device)).item())
    pair.step_reference(unscale=2.0**-66)
    scaler.step(pair.optimizer)
    pair.check()


def test_a_refused_step_does_not_make_the_next_one_unscale_twice():
    pair, scaler = Pair("SGD", parameters("cpu"), 1e9, fused=True), torch.amp.GradScaler("cpu", 64)
    ema = ModelEMA(nn.ParameterList(pair.ours)).attach(pair.optimizer)
    pair.draw(scale=scaler.scale(torch.ones(())).item())
    with ema.applied(), pytest.raises(RuntimeError, match="holds the average"):
        scaler.step(pair.optimizer)
    pair.step_reference(unscale=1 / 64)
    scaler.step(pair.optimizer)
    pair.check()


def test_the_tables_of_a_captured_step_outlive_detach(emulated):
    (pair := Pair("AdamW", parameters(emulated))).step()
    ema = ModelEMA(nn.ParameterList(pair.ours)).attach(pair.optimizer)
    pair.step()
    with emulation.graph_on(emulated)[1]:
        pair.optimizer.step()
    table = weakref.ref(ema._engine.cache.division.tables[0])
    ema.detach()
    ema.attach(other := torchfast.optim.SGD(pair.ours))
    other.step()
    gc.collect()
    assert table() is not None
