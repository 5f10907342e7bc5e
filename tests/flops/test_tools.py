"""profile, model_info and FlopMeter."""

from unittest import mock

import pytest
import torch
from support import conv_net, snapshot, unchanged
from torch import nn

from torchfast import FlopMeter, Flops, count_flops, model_info, profile
from torchfast.common import _clock


def test_profile_gives_a_row_for_each_input_and_op():
    inputs = [torch.ones(100, 10), torch.ones(5, 3)]
    rows = profile(inputs, [nn.Linear(10, 1000), torch.argmax], n=2)
    linear, argmax, failed, _ = rows
    assert (linear.name, linear.params, linear.gflops) == ("Linear", 11_000, 0.002)
    assert (linear.input_shapes, linear.output_shapes) == (((100, 10),), ((100, 1000),))
    assert linear.forward_ms > 0 and linear.backward_ms > 0 and argmax.backward_ms is None
    # The output and its gradient, and at most those of the input and the weights.
    assert 800_000 < linear.peak_bytes <= 800_000 + 2 * 4 * (1000 + 11_000)
    assert "cannot be multiplied" in failed.error and "cannot be multiplied" in str(rows)
    assert len(rows.to_dict()["rows"]) == 4


def test_profile_changes_nothing():
    model, x = conv_net(), torch.ones(2, 3, 8, 8)
    before, state = snapshot(model), torch.get_rng_state()
    ops = [model, lambda x: model(x), nn.Dropout(inplace=True)]
    assert [row.error for row in profile(x, ops, n=1)] == [None] * 3
    assert profile(x.bfloat16(), model, n=1)[0].error is None
    assert unchanged(model, before) and torch.equal(torch.get_rng_state(), state)
    assert all(p.grad is None for p in model.parameters())
    assert (x == 1).all() and not x.requires_grad


def test_model_info():
    model = conv_net()
    model[3].requires_grad_(False)
    info = model_info(nn.DataParallel(model), verbose=True, imgsz=(10, 20))
    assert (info.layers, info.params, info.trainable) == (4, 192, 120)
    assert info.gflops == 2 * (8 * 18 * 108 + 6 * 16 * 72) / 1e9
    first = info.parameters[0]
    assert (first.name, first.shape) == ("0.weight", (4, 3, 3, 3))
    assert first.std == pytest.approx(model[0].weight.numpy(force=True).std())
    assert model.training and "192 parameters" in str(info) and "3.weight" in str(info)
    assert model_info(model).parameters == ()


def test_model_info_says_why_it_has_no_gflops():
    info = model_info(nn.Linear(3, 3))
    assert info.gflops is None and "cannot be multiplied" in str(info)
    with pytest.raises(ValueError, match="imgsz"):
        model_info(conv_net(), imgsz=0)


def test_the_meter_divides_work_by_time(monkeypatch):
    monkeypatch.setattr(_clock, "now", mock.Mock(side_effect=[10.0, 12.0, 20.0, 21.0]))
    meter = FlopMeter(count_flops(nn.Linear(10, 10), torch.ones(1, 10), backward=True), peak=1000)
    meter.step()
    meter.step(100)
    assert meter.read().to_dict() == {
        "steps": 2,
        "seconds": 2,
        "flops_per_second": 250,
        "utilisation": 0.25,
        "mfu": 0.25,
        "hfu": 0.25,
        "tokens_per_second": None,
        "samples_per_second": None,
    }
    meter.reset()
    assert str(meter.read()).split()[-1] == "0.0%"
    with pytest.raises(ValueError, match="peak"):
        FlopMeter(1, peak=0)


def test_the_meter_tells_mfu_from_hfu_and_leaves_out_a_pause(monkeypatch):
    monkeypatch.setattr(_clock, "now", mock.Mock(side_effect=[10.0, 11.0, 15.0, 16.0]))
    meter = FlopMeter(Flops(100, 0, 300, 0, recomputed_macs=100), 1000, tokens=8, samples=2)
    meter.step()
    with meter.paused():
        pass
    meter.step(tokens=4)
    found = meter.read()
    assert (found.seconds, found.mfu, found.hfu) == (2, 0.6, 0.8)
    assert (found.tokens_per_second, found.samples_per_second) == (6, 2) and "60.0%" in str(found)


@pytest.mark.parametrize(
    ("name", "dtype", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", torch.bfloat16, 312),
        ("NVIDIA A100 80GB PCIe", torch.float32, 19.5),
        ("NVIDIA H100 80GB HBM3", torch.float8_e4m3fn, 1978.9),
        ("NVIDIA H100 PCIe", torch.bfloat16, 756),
        ("NVIDIA H200", torch.float16, 989.4),
        ("Tesla V100-SXM2-16GB", torch.float16, 125),
        ("Tesla T4", torch.bfloat16, None),
        ("NVIDIA A16", torch.bfloat16, None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", torch.bfloat16, None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", torch.bfloat16, None),
    ],
)
def test_the_peak_is_looked_up_by_the_whole_name(name, dtype, teraflops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(_clock, "now", mock.Mock(side_effect=[0.0, 1.0]))
    if teraflops is None:
        with pytest.raises(ValueError, match=f"{name} .* is not known; give"):
            FlopMeter(1, "auto", dtype=dtype)
    else:
        (meter := FlopMeter(1e12, "auto", dtype=dtype)).step()
        assert meter.read().mfu == pytest.approx(1 / teraflops)
