"""policy, trainable_only, skip_nonfinite, dtype and device."""

import pytest
import torch
from support import conv_net, perturb, same_bits, snapshot, unchanged
from torch import nn
from torch.nn.utils import parametrizations

import torchfast
from torchfast import ModelEMA
from torchfast.ops.ema import staging


def towards(start, target, steps, size=1, device="cpu", **options):
    model = nn.Linear(size, 1, bias=False, device=device, dtype=torch.float64)
    model = model if options.get("dtype") is torch.float64 else model.float()
    nn.init.constant_(model.weight, start)
    ema = ModelEMA(model, tau=0, **options)
    nn.init.constant_(model.weight, target)
    for _ in range(steps):
        ema.update()
    return ema.ema.weight


@pytest.mark.parametrize(
    "policy",
    [
        {"*.running_*": "copy", "3": "ignore"},
        lambda name, tensor: "copy" if "running" in name else "ignore" if name[0] == "3" else None,
    ],
)
def test_a_policy_averages_copies_or_ignores(device, policy):
    model = conv_net(device)
    ema, first = ModelEMA(model, 0.5, tau=0, policy=policy), snapshot(model)
    perturb(model)
    ema.update()
    torch.testing.assert_close(ema.ema[0].weight, (first["0.weight"] + model[0].weight) / 2)
    assert same_bits(ema.ema[1].running_var, model[1].running_var)
    assert same_bits(ema.ema[3].weight, first["3.weight"])
    live = model[3].weight.clone()
    with ema.applied():
        assert same_bits(model[3].weight, live)


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_vectors_stay_unit_vectors(device, wrap):
    model = wrap(nn.Linear(6, 6, device=device))
    ema = ModelEMA(model, 0.5, tau=0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_()
    model(torch.randn(2, 6, device=device))
    ema.update()
    assert [round(vector.norm().item(), 5) for vector in ema.ema.buffers()] == [1, 1]


def test_trainable_only_holds_no_second_copy_of_the_base(device):
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))
    model.to(device, torch.bfloat16)
    ema, first = ModelEMA(model, 0.5, tau=0, trainable_only=True), model[1].weight.float()
    perturb(model[1])
    ema.update()
    assert ema.ema[0].weight.data_ptr() == model[0].weight.data_ptr()
    assert list(ema.state_dict()["averages"][0]) == ["1.weight", "1.bias"]
    torch.testing.assert_close(ema.ema[1].weight, (first + model[1].weight) / 2)
    ema.ema.half()
    assert model[0].weight.dtype == torch.bfloat16
    model[0].requires_grad_(True)
    with pytest.raises(ValueError, match=r"0\.weight has become trainable"):
        ema.update()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_guard_leaves_the_whole_average_untouched(device, bad, dtype):
    model = nn.Sequential(conv_net(), nn.Linear(300, 300)).to(device, dtype)
    model.register_buffer("mask", torch.tensor([0, -torch.inf], device=device))
    ema = ModelEMA(model, 0.5, tau=0, skip_nonfinite=True)
    perturb(model)
    before, model[1].weight.data[-1, -1] = snapshot(ema.ema), bad
    ema.update()
    assert unchanged(ema.ema, before) and (ema.updates, ema.skipped) == (0, 1)
    model[1].weight.data.fill_(6e4)  # their sum overflows float16
    ema.update()
    assert not unchanged(ema.ema, before) and (ema.updates, ema.skipped) == (1, 1)


def test_float64_moves_where_float32_stalls(device):
    assert towards(1, 1.0005, 100, device=device).item() == 1
    moved = towards(1, 1.0005, 100, device=device, dtype=torch.float64).item()
    assert moved == pytest.approx(1.0005 - 0.0005 * 0.9999**100, abs=1e-12)


@pytest.mark.parametrize("sign", [1, -1])
def test_stochastic_rounding_is_unbiased(device, sign):
    average = towards(sign, sign * 1.5, 200, 20_000, device, decay=0.999, dtype=torch.bfloat16)
    error = average.double() - sign * (1.5 - 0.5 * 0.999**200)
    assert average.dtype == torch.bfloat16
    assert error.mean().abs() < 4 * error.std() / 20_000**0.5 < 1e-3


def test_stochastic_rounding_depends_on_nothing_but_the_count(device):
    model = nn.Sequential(nn.Conv2d(64, 200, 3), nn.Linear(7, 5))
    model.to(device, memory_format=torch.channels_last)
    emas = [ModelEMA(model, 0.9, tau=0, dtype=torch.bfloat16) for _ in range(3)]
    perturb(model)
    random, threads = torch.get_rng_state(), torch.get_num_threads()
    for _ in range(3):
        torch.set_num_threads(1)
        emas[0].update()
        torch.set_num_threads(3)
        emas[1].update()
        with torchfast.use_backend("torch"):
            emas[2].update()
    torch.set_num_threads(threads)
    assert all(unchanged(ema.ema, snapshot(emas[0].ema)) for ema in emas)
    assert torch.equal(random, torch.get_rng_state())


def test_an_average_can_live_on_another_device(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(staging, "is_elsewhere", lambda source, average: True)
    model = conv_net(device)
    ema, first = ModelEMA(model, 0.5, tau=0, device="cpu"), model[0].weight.cpu().clone()
    perturb(model)
    ema.update()
    torch.testing.assert_close(ema.ema[0].weight, (first + model[0].weight.cpu()) / 2)
    assert {tensor.device.type for tensor in ema.ema.state_dict().values()} == {"cpu"}
    with ema.applied():
        assert same_bits(model[0].weight, ema.ema[0].weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": {"haed.*": "copy"}}, "matches none"),
        ({"policy": {"0": "skip"}}, "not one of average, copy, ignore"),
        ({"policy": "copy"}, "must be a dict or a function"),
        ({"dtype": torch.float16}, "dtype must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ModelEMA(conv_net(), **options)
