"""`update_bn` and the cosine schedule."""

import copy
import math

import pytest
import torch
from support import conv_net, snapshot, unchanged
from torch import nn

from torchfast import ModelEMA
from torchfast.ema import CosineRamp


@pytest.mark.parametrize("trainable_only", [False, True])
def test_update_bn_equals_torchs_and_leaves_the_live_model_alone(device, trainable_only):
    model = nn.Sequential(nn.Dropout(), conv_net()).to(device).train()
    ema, batches = ModelEMA(model, trainable_only=trainable_only), torch.randn(3, 4, 3, 8, 8)
    expected, before = copy.deepcopy(ema.ema[1]), snapshot(model)
    torch.optim.swa_utils.update_bn(batches, expected, device)
    ema.update_bn((batch, "a label") for batch in batches)
    for name, buffer in expected.named_buffers():
        if "running" in name:
            torch.testing.assert_close(ema.ema[1].get_buffer(name), buffer)
    assert unchanged(model, before) and not any(module.training for module in ema.ema.modules())
    ema.update()
    assert ema.updates == 1


@pytest.mark.parametrize("batches", [[], [torch.ones(2, 3, 8, 8), torch.ones(2, 5)]])
def test_a_failed_update_bn_changes_nothing(batches):
    before = snapshot((ema := ModelEMA(conv_net())).ema)
    with pytest.raises((ValueError, RuntimeError), match=r"empty|conv2d"):
        ema.update_bn(batches)
    assert unchanged(ema.ema, before)
    assert all(getattr(m, "momentum", 0) is not None and not m.training for m in ema.ema.modules())


@pytest.mark.parametrize("skip_nonfinite", [False, True])
def test_the_cosine_schedule_is_that_of_byol_and_is_saved(device, skip_nonfinite):
    model = nn.Linear(1, 1, bias=False).to(device)
    ema = ModelEMA(model, CosineRamp(4, 0.5), skip_nonfinite=skip_nonfinite)
    expected = model.weight.item()
    for step in range(6):
        nn.init.constant_(model.weight, step)
        ema.update()
        decay = 1 - (1 - 0.5) * (math.cos(math.pi * min(step, 4) / 4) + 1) / 2
        expected = decay * expected + (1 - decay) * step
    assert ema.ema.weight.item() == pytest.approx(expected, rel=1e-6)
    with pytest.warns(UserWarning, match="Cosine"):
        (other := ModelEMA(model)).load_state_dict(ema.state_dict())
    assert other.decay == ema.decay


def test_update_bn_casts_the_batches_of_a_16_bit_model():
    ema, batch = (
        ModelEMA(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).bfloat16()),
        torch.randn(8, 4),
    )
    ema.update_bn([batch.bfloat16()])
    torch.testing.assert_close(
        ema.ema[1].running_mean, ema.ema[0](batch.bfloat16().float()).mean(0)
    )
