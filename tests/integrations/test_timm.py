"""torchfast.compat.timm beside timm's own classes."""

import copy

import pytest
import torch
from support import conv_net

import torchfast
from torchfast.compat.timm import ModelEmaV3, register_optimizers

timm = pytest.importorskip("timm")


def train_step(model, optimizer, seed):
    torch.manual_seed(seed)
    optimizer.zero_grad()
    model(torch.randn(4, 3, 8, 8).to(next(model.parameters()))).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "options",
    [
        {"decay": 0.9},
        {"use_warmup": True, "update_after_step": 1, "min_decay": 0.4, "decay": 0.6},
        {"exclude_buffers": True, "decay": 0.5},
    ],
)
def test_the_ema_equals_timms_and_checkpoints_load_both_ways(device, options):
    model, kinds = conv_net().to(device).train(), (ModelEmaV3, timm.utils.ModelEmaV3)
    ours, theirs = (kind(model, **options) for kind in kinds)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in (*range(7), None):
        train_step(model, optimizer, step or 0)
        ours.update(model, step=step), theirs.update(model, step=step)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
        if step == 4:
            states = theirs.state_dict(), ours.state_dict()
            ours, theirs = (copy.deepcopy(kind(model, **options)) for kind in kinds)
            ours.load_state_dict(states[0]), theirs.load_state_dict(states[1])
    torch.testing.assert_close(ours(x := torch.randn(2, 3, 8, 8, device=device)), theirs(x))
    assert timm.utils.get_state_dict(ours).keys() == model.state_dict().keys()
    ours.set(model)
    torch.testing.assert_close(ours.module.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_ema_of_a_16_bit_model_takes_its_inputs(dtype):
    model, x = conv_net().to(dtype).eval(), torch.randn(2, 3, 8, 8).to(dtype)
    (ema := ModelEmaV3(model)).update(model)
    torch.testing.assert_close(ema(x).float(), model(x).float(), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "lion"])
def test_a_registered_optimizer_steps_as_timms_of_that_name(name):
    register_optimizers(), register_optimizers()
    models = (first := conv_net().double()), copy.deepcopy(first)
    for model, key in zip(models, (name, f"torchfast-{name}"), strict=True):
        optimizer = timm.optim.create_optimizer_v2(model, key, 0.01, weight_decay=0.1, eps=1e-4)
        for seed in range(3):
            train_step(model.eval(), optimizer, seed)
    assert type(optimizer).__module__.startswith("torchfast")
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())


def test_muon_takes_its_groups_from_a_function():
    register_optimizers()
    options = {"param_group_fn": torchfast.optim.muon_groups}
    model = timm.create_model("test_resnet")
    optimizer = timm.optim.create_optimizer_v2(model, "torchfast-muon", **options)
    assert {group["rule"] for group in optimizer.param_groups} == {"muon", "adamw"}


@pytest.mark.parametrize("wrap", [torch.compile, torch.nn.DataParallel])
def test_the_checkpoints_of_a_wrapped_model_load_both_ways(wrap):
    ours, theirs = ModelEmaV3(wrap(conv_net())), timm.utils.ModelEmaV3(wrap(conv_net()))
    saved = copy.deepcopy(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    theirs.load_state_dict(saved)
