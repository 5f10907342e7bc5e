"""What the average takes besides averaged weights: statistics, extra state and attributes."""

import copy
import math

import pytest
import torch
from support import conv_net, perturb, snapshot, unchanged
from torch import nn

import torchfast
from torchfast import ModelEMA


def with_frozen_layers(device="cpu"):
    model = conv_net(device).requires_grad_(False)
    model[3].requires_grad_(True)
    return model


def test_trainable_only_averages_running_statistics_and_shares_the_rest(device):
    model, x = with_frozen_layers(device).train(), torch.randn(4, 3, 8, 8, device=device) + 3
    ema, whole = (ModelEMA(model, 0.5, tau=0, trainable_only=only) for only in (True, False))
    model(x)
    ema.update(), whole.update()
    assert unchanged(ema.ema, snapshot(whole.ema))
    assert ema.ema[0].weight.data_ptr() == model[0].weight.data_ptr()
    before = snapshot(model)
    torch.optim.swa_utils.update_bn([x + 1], ema.ema)
    assert unchanged(model, before)


def test_a_state_whose_statistics_were_shared_takes_those_of_the_model():
    ema = ModelEMA(model := with_frozen_layers(), 0.5, tau=0, trainable_only=True)
    state = copy.deepcopy(ema.state_dict())
    state["averages"] = [{k: v for k, v in state["averages"][0].items() if k.startswith("3.")}]
    ema.load_state_dict(state)
    for read in (lambda: None, ema.update):
        model[1].running_mean += 1  # the model's own state may be loaded later
        read()
        assert torch.equal(ema.ema[1].running_mean, model[1].running_mean)
    model[1].running_mean += 1
    ema.update()
    torch.testing.assert_close(ema.ema[1].running_mean, model[1].running_mean - 0.5)


class Calibrated(nn.Linear):
    thresholds = None

    def get_extra_state(self):
        return {"thresholds": self.thresholds}

    def set_extra_state(self, state):
        self.thresholds = state["thresholds"]


def test_extra_state_is_that_of_the_model_after_an_update():
    ema = ModelEMA(model := nn.Sequential(Calibrated(2, 2)))
    model[0].thresholds = [1]
    ema.update()
    state = ema.state_dict()
    assert state["averages"][0]["0._extra_state"] == {"thresholds": [1]}
    model[0].thresholds.append(2)
    ema.copy_to(other := nn.Sequential(Calibrated(2, 2)))
    assert ema.ema[0].thresholds == other[0].thresholds == [1]
    ema.update()
    assert ema.ema[0].thresholds == [1, 2]
    ema.load_state_dict(state)
    assert ema.ema[0].thresholds == [1]


def test_copy_to_leaves_the_live_models_newer_extra_state():
    ema = ModelEMA(model := Calibrated(2, 2))
    model.thresholds = [1]
    ema.copy_to(model)
    assert model.thresholds == [1]


class Gate(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.temperature, self.length, self.related = 30.0, 1, [self.weight]
        self.register_buffer("table", torch.zeros(1), persistent=False)


def test_update_attr_reaches_submodules_but_links_nothing_to_the_model():
    ema = ModelEMA(model := nn.Sequential(nn.Sequential(Gate())))
    live = model[0][0]
    live.temperature, live.length, live.table = 1.0, 3, torch.ones(3)
    ema.update_attr(model, exclude=["temperature"])
    assert (own := ema.ema[0][0]).temperature == 30
    ema.update_attr(torch.compile(model, backend="eager"))
    assert own.temperature == 1 and len(own.table) == own.length == 3 and not own.training
    assert own.related[0] is own.weight and own.table is not live.table


def test_a_schedule_may_return_a_tensor(device):
    def cosine(n):
        return 1 - 0.1 * (1 + torch.cos(torch.as_tensor(n) * math.pi / 100)) / 2

    ema = ModelEMA(model := nn.Linear(2, 2, device=device), cosine)
    expected = model.weight.detach() + (1 - cosine(1))
    model.weight.data += 1
    ema.update()
    torch.testing.assert_close(ema.ema.weight, expected)


@pytest.mark.parametrize("is_frozen_first", [False, True])
def test_timm_freezes_and_unfreezes_a_stage_during_the_run(is_frozen_first):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet")
    changes = [timm.utils.unfreeze, timm.utils.freeze][:: -1 if is_frozen_first else 1]
    changes[0](model, ["layer1"])
    optimizer = torchfast.optim.AdamW(model.parameters())
    ema = ModelEMA(model, 0, tau=0).attach(optimizer)
    for change in changes[::-1]:
        change(model, ["layer1"])
        perturb(model)
        optimizer.step()
        ModelEMA(model, 0, tau=0).load_state_dict(ema.state_dict())
        with ema.applied():
            assert torch.equal(ema.ema.layer1[0].bn1.running_var, model.layer1[0].bn1.running_var)
    assert ema.updates == 2
