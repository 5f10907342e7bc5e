"""attach, applied and copy_to."""

import copy
import pickle

import pytest
import torch
from support import conv_net, perturb, snapshot, unchanged
from torch import nn

from torchfast import ModelEMA


def trained(model, **options):
    ema = ModelEMA(model, 0.5, tau=0, **options)
    perturb(model)
    ema.update()
    return ema


@pytest.mark.parametrize("fused", [False, True])
def test_attach_counts_real_steps_only(device, fused):
    model = nn.Linear(3, 3, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=fused)
    scaler = torch.amp.GradScaler(device.type, init_scale=4)
    ema, by_hand = ModelEMA(model, 0.5, tau=0).attach(optimizer), ModelEMA(model, 0.5, tau=0)
    for factor in (1, torch.inf, 1, torch.nan, 1):
        optimizer.zero_grad()
        for _micro_batch in range(2):
            scaler.scale(factor * model(torch.randn(2, 3, device=device)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor == 1:
            by_hand.update()
    assert ema.updates == 3 and unchanged(ema.ema, snapshot(by_hand.ema))
    with pytest.raises(ValueError, match="attached already"):
        ema.attach(optimizer)
    ema.detach()
    optimizer.step()
    assert ema.updates == 3


def test_an_optimizer_that_calls_its_base_class_counts_once():
    class Clipped(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model = nn.Linear(2, 2)
    torch.optim.SGD(model.parameters())  # makes torch wrap the base class's step too
    ema = ModelEMA(model).attach(optimizer := Clipped(model.parameters()))
    optimizer.step()
    assert ema.updates == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_applied_lends_the_average_and_restores_the_weights(device, dtype):
    model = conv_net(device).to(dtype)
    ema = trained(model)
    live, average = snapshot(model), snapshot(ema.ema)
    with pytest.raises(ZeroDivisionError), ema.applied() as lent:
        assert lent is model and torch.equal(model[0].weight, ema.ema[0].weight.to(dtype))
        model(torch.randn(2, 3, 8, 8, device=device, dtype=dtype))  # moves the statistics
        raise ZeroDivisionError
    assert unchanged(model, live) and unchanged(ema.ema, average)
    ema.update()
    assert ema.updates == 2


def test_applied_undoes_a_conversion_inside_it():
    ema = trained(model := conv_net())
    live, weight = snapshot(model), model[0].weight
    with ema.applied():
        model.half()
    assert unchanged(model, live) and model[0].weight is weight


def test_nothing_can_confuse_the_two_inside_applied():
    ema = trained(model := conv_net())
    ema.attach(optimizer := torch.optim.SGD(model.parameters()))
    with ema.applied():
        for refused in (ema.update, ema.state_dict, optimizer.step, lambda: pickle.dumps(ema)):
            with pytest.raises(RuntimeError, match="holds the average"):
                refused()
        with pytest.raises(RuntimeError, match="holds the average"), ema.applied():
            pass
        saved, twin = model.state_dict(), copy.deepcopy(model)
    assert unchanged(ema.ema, saved) and unchanged(twin, saved) and ema.updates == 1


def test_applied_is_seen_under_autocast():
    ema, x = trained(model := nn.Linear(8, 8)), torch.randn(2, 8)
    with torch.autocast("cpu"):
        before = model(x)
        with ema.applied():
            assert torch.equal(model(x), ema.ema(x))
        assert torch.equal(model(x), before)


def test_copy_to_is_one_way_and_chooses_an_average(device):
    model, other = conv_net(device), conv_net(device)
    ema = ModelEMA(model, [0.1, 0.9], tau=0)
    perturb(model)
    ema.update()
    ema.copy_to(other, 1)
    assert unchanged(other, average := snapshot(ema.emas[1]))
    perturb(other)
    assert unchanged(ema.emas[1], average)
    with pytest.raises(ValueError, match="does not match"):
        ema.copy_to(nn.Linear(2, 2))


def test_an_optimizer_without_hooks_is_heard_too():
    model = nn.Linear(2, 2)
    optimizer = pytest.importorskip("timm.optim").create_optimizer_v2(model, "lookahead_adam")
    ema = ModelEMA(model).attach(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    ema.detach()
    optimizer.step()
    assert ema.updates == 1


def test_applied_restores_the_buffers_that_trainable_only_shares():
    ema = trained(model := conv_net(), trainable_only=True)
    live = snapshot(model)
    with ema.applied():
        model(torch.randn(2, 3, 8, 8))
    assert unchanged(model, live)


@pytest.mark.parametrize("wrap", [torch.enable_grad(), torch.compile(backend="eager")])
def test_a_wrapped_forward_runs_on_the_average(wrap):
    model, x = nn.Linear(2, 2), torch.randn(1, 2)
    model.forward = wrap(model.forward)
    average = trained(model).ema
    assert torch.equal(average(x), nn.functional.linear(x, average.weight, average.bias))
