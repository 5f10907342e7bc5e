"""Masks, observers, adapters, and tensors that change their shape or have turned infinite."""

import copy
import warnings
from unittest import mock

import pytest
import torch
from support import conv_net, perturb, same_bits, snapshot, unchanged
from torch import nn
from torch.nn.utils import prune

import torchfast
from torchfast import ModelEMA
from torchfast.ema import conform
from torchfast.ops.ema.blend import blend_


def test_a_pruning_mask_stays_a_mask(device):
    model = prune.l1_unstructured(nn.Linear(8, 8, device=device), "weight", 0.25)
    model.register_buffer("soft_mask", torch.zeros(1, device=device))
    ema = ModelEMA(model, 0.5, tau=0)
    prune.l1_unstructured(model, "weight", 0.5)
    model.soft_mask.fill_(1)
    ema.update()
    assert same_bits(ema.ema.weight_mask, model.weight_mask) and ema.ema.soft_mask == 0.5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strict", [True, False])
def test_quantisation_aware_training_from_its_first_step_and_through_a_resume(strict):
    quantization = pytest.importorskip("torch.ao.quantization")

    def prepared():
        model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(2, 4, 3))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    ema = ModelEMA(model := prepared(), 0.5, tau=0)
    resumed = ModelEMA(prepared(), 0.5, tau=0)
    x = torch.randn(2, 2, 5, 5)
    expected = model[1].weight.detach().clone()
    for scale in (1, 3):
        model(scale * x).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        ema.update()
        expected.lerp_(model[1].weight.detach(), 0.5)
    torch.testing.assert_close(ema.ema[1].weight, expected)
    assert all(map(same_bits, ema.ema.buffers(), model.buffers()))
    assert not resumed.load_state_dict(ema.state_dict(), strict=strict)
    ema.copy_to(fresh := prepared())
    assert unchanged(resumed.ema, snapshot(ema.ema)) and unchanged(fresh, snapshot(ema.ema))


def test_a_buffer_that_changes_its_shape_takes_the_new_value_and_is_averaged_from_there(device):
    model = conv_net(device)
    model.register_buffer("bank", torch.zeros(2, device=device))
    ema, resumed = ModelEMA(model, 0.5, tau=0), ModelEMA(model, 0.5, tau=0)
    model.bank = torch.full((3,), 4.0, device=device)
    ema.update()
    model.bank.fill_(8)
    ema.update()
    resumed.load_state_dict(ema.state_dict())
    assert ema.ema.bank.tolist() == resumed.ema.bank.tolist() == [6] * 3


@pytest.mark.parametrize("flip", [torch.conj, torch._neg_view])
def test_a_buffer_with_the_conjugate_or_negative_bit(device, flip):
    model = nn.Linear(1, 1, device=device)
    model.register_buffer("z", flip(torch.tensor([-1j], device=device)))
    ema = ModelEMA(model, 0.5, tau=0)
    plan = ema._engine.cache
    model.z.mul_(3)
    ema.update()
    assert ema.ema.z.item() == 2j and ema._engine.cache is plan
    model.z.data = flip(model.z.data)
    ema.update()
    assert ema.ema.z.item() == -0.5j


@pytest.mark.parametrize("decay", [0.9, 0.5 + 1e-9, 0.1])
@pytest.mark.parametrize("shape", [(5,), (100, 100), (600, 500)])
def test_infinite_weights_give_the_same_finite_values_on_every_backend(device, decay, shape):
    model = nn.ParameterList([torch.ones(shape, device=device)])
    ema, expected = ModelEMA(model, decay, tau=0), model[0].detach().clone()
    for values in ([2, 2, 2], [torch.inf, -torch.inf, 2], [torch.inf, 1, torch.nan], [3, 3, 3]):
        model[0].data.view(-1)[:3] = torch.tensor(values)
        ema.update()
        blend_(expected, model[0].detach(), 1 - decay)
        torch.testing.assert_close(ema.ema[0], expected)
    assert ema.ema[0].isfinite().all()


@pytest.mark.parametrize("is_attached", [False, True])
def test_the_average_survives_nan_weights_and_a_rollback(device, is_attached):
    model = nn.ParameterList([torch.ones(300, device=device)])
    optimizer, ema = torchfast.optim.SGD(model, 1), ModelEMA(model, 0.5, tau=0)
    if is_attached:
        ema.attach(optimizer)
    average = ema.ema[0]
    for gradient in (0, torch.nan, -2):
        model[0].data.fill_(1)
        model[0].grad = torch.full_like(model[0], gradient)
        optimizer.step()
        if not is_attached:
            ema.update()
    assert set(average.tolist()) == {2}


def test_an_average_that_was_given_values_that_are_not_finite_recovers(device):
    model = nn.ParameterList([torch.ones(3, device=device)])
    (ema := ModelEMA(model, 0.5, tau=0)).update()
    ema.ema[0].data.copy_(torch.tensor([torch.nan, torch.inf, 3]))
    ema.update()
    assert ema.ema[0].tolist() == [1, 1, 2]


@pytest.mark.parametrize("decay", [0.9, 0.1])
@pytest.mark.parametrize("scale", [1, 1e30])
def test_large_weights_of_any_layout_are_averaged_whole(device, decay, scale):
    def values():
        return scale * (1 + torch.rand(70, 50, 9, 9, device=device))

    layouts = values(), values().to(memory_format=torch.channels_last), values()[:, ::2]
    model = nn.ParameterList(layouts)
    ema, expected = ModelEMA(model, decay, tau=0), [p.detach().double() for p in model]
    for _ in range(2):
        for parameter, exact in zip(model, expected, strict=True):
            parameter.data.copy_(values()[:, : parameter.size(1)])
            exact.lerp_(parameter.detach().double(), 1 - decay)
        ema.update()
    torch.testing.assert_close(list(ema.ema), [exact.float() for exact in expected])


def test_merging_an_independent_copy_of_a_lora_changes_nothing_else():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    model, x = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), config), torch.randn(2, 4)
    ema = ModelEMA(model, [0.1, 0.5], tau=0, trainable_only=True)
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad
    ema.update()
    live, average = snapshot(model), snapshot(ema.emas[1])
    merged = ema.independent_copy(1).merge_and_unload()
    torch.testing.assert_close(merged(x), ema.emas[1](x))
    assert unchanged(model, live) and unchanged(ema.emas[1], average)


def test_another_head_is_left_out_and_named():
    old, model = conv_net(), conv_net()
    old.append(nn.BatchNorm2d(2)).append(nn.PReLU())
    model[3] = nn.Conv2d(4, 5, 3)
    model.append(nn.BatchNorm2d(5, affine=False))
    state, ema = ModelEMA(old, updates=9).state_dict(), ModelEMA(model)
    report = ema.load_state_dict(state, strict=False)
    assert report.to_dict() == {
        "missing_keys": ["3.bias"],
        "unexpected_keys": ["4.weight", "4.bias", "5.weight"],
        "mismatched_keys": ["3.weight", "4.running_mean", "4.running_var"],
    }
    assert "4.running_var" in str(report) and ema.updates == 9
    assert unchanged(ema.ema[:3], snapshot(old[:3])) and unchanged(ema.ema[3:], snapshot(model[3:]))


def test_a_saved_schedule_that_replaces_another_warns_and_says_how_to_keep_it():
    state = copy.deepcopy(ModelEMA(conv_net(), 0.9, every=2).state_dict())
    ema = ModelEMA(conv_net(), 0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ema.load_state_dict(state | {"cadence": ema.state_dict()["cadence"]})
    assert ema.decay.decay == 0.5
    with pytest.warns(UserWarning, match=r"decay=0\.9.*every=2, replaces.*decay=0\.5"):
        ema.load_state_dict(state)
    assert ema.decay.decay == 0.9


def test_the_average_of_an_rnn_is_made_flat_whenever_its_weights_have_moved(device):
    model = nn.LSTM(4, 4, 2, device=device)
    with mock.patch.object(
        conform, "flatten_rnn_weights", wraps=conform.flatten_rnn_weights
    ) as spy:
        ema = ModelEMA(model, 0, tau=0)
        ema.ema.half()
        perturb(model)
        ema.update()
    assert spy.call_count == 2 and unchanged(ema.ema, snapshot(model))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ema.ema(torch.randn(3, 2, 4, device=device))


def test_a_subclass_with_its_own_update_is_still_called_when_attached():
    class Counting(ModelEMA):
        calls = 0

        def update(self, model=None):
            self.calls += 1
            super().update(model)

    optimizer = torch.optim.SGD((model := conv_net()).parameters())
    ema = Counting(model).attach(optimizer)
    optimizer.step()
    assert (ema.calls, ema.updates) == (1, 1)


def test_applied_keeps_a_loaded_buffer_of_another_shape():
    model, trained = conv_net(), conv_net()
    model.register_buffer("scales", torch.ones(1))
    trained.register_buffer("scales", torch.arange(3.0))
    (ema := ModelEMA(model)).load_state_dict(ModelEMA(trained).state_dict())
    with ema.applied():
        assert model.scales.tolist() == [0, 1, 2]
    assert model.scales.tolist() == [1] and ema.ema.scales.tolist() == [0, 1, 2]


def test_a_nan_in_a_resized_buffer_does_not_outlast_the_skipped_step(device):
    model = nn.Module()
    model.register_buffer("bank", torch.zeros(1, device=device))
    ema = ModelEMA(model, 0.5, tau=0, skip_nonfinite=True)
    for value in (torch.nan, 2):
        model.bank = torch.tensor([2, value], device=device).float()
        ema.update()
    assert ema.ema.bank.tolist() == [2, 2] and ema.skipped == 1


def test_the_mask_of_another_head_is_left_out_with_it():
    old, new = (nn.Sequential(prune.identity(nn.Linear(4, n), "weight")) for n in (5, 3))
    report = ModelEMA(new).load_state_dict(ModelEMA(old).state_dict(), strict=False)
    assert report.mismatched_keys == ("0.bias", "0.weight_orig", "0.weight_mask")


@pytest.mark.parametrize("size", [3, 20_000])
def test_a_weight_that_becomes_infinite_for_a_while_is_right_at_each_read(device, size):
    model = nn.ParameterList([torch.ones(size, device=device)])
    ema = ModelEMA(model, 0.75, tau=0)
    for value, expected in (
        (1, 1),
        (-torch.inf, -torch.inf),
        (2, 2),
        (torch.inf, torch.inf),
        (3, 3),
    ):
        model[0].data[0] = value
        for _ in range(3):
            ema.update()
        assert ema.state_dict()["averages"][0]["0"][:2].tolist() == [expected, 1]
