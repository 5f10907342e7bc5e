"""An EMA that is an attribute of a module is saved, loaded and moved with it."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import conv_net, perturb, snapshot, unchanged
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import torchfast
from torchfast import ModelEMA

IMAGES = torch.linspace(-1, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8)


class Holder(nn.Module):
    def __init__(self, updates=0, **options):
        super().__init__()
        self.net = conv_net()
        self.ema = ModelEMA(self.net, [0.5, 0.9], tau=0, **options)
        for _ in range(updates):
            perturb(self.net)
            self.ema.update()

    def forward(self, x):
        return self.net(x)


def through_torch(state, template, folder):
    torch.save(state, folder / "state.pt")
    template.load_state_dict(torch.load(folder / "state.pt", weights_only=True))


def through_safetensors(state, template, folder):
    safetensors = pytest.importorskip("safetensors.torch")
    template.load_state_dict(safetensors.load(safetensors.save(state)))


def through_distributed_checkpoint(state, template, folder):
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    dcp.load(loaded := get_model_state_dict(template), checkpoint_id=folder, no_dist=True)
    set_model_state_dict(template, loaded)


@pytest.mark.parametrize(
    "way", [through_torch, through_safetensors, through_distributed_checkpoint]
)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_averages_and_the_count_are_restored(way, tmp_path):
    saved, loaded = Holder(updates=3), Holder()
    way(saved.state_dict(), loaded, tmp_path)
    assert loaded.ema.updates == 3
    assert all(map(unchanged, loaded.ema.emas, map(snapshot, saved.ema.emas)))


def test_version_1_of_these_keys_loads():
    holder = nn.ModuleDict({"net": (net := nn.Linear(2, 1)), "ema": ModelEMA(net, [0.5, 0.9])})
    holder.load_state_dict(torch.load(Path(__file__).parents[1] / "saved" / "held-ema-1.pt"))
    assert [each.bias.item() for each in holder.ema.emas] == [2, 3] and holder.ema.updates == 7


def test_a_checkpoint_without_it_loads_and_one_that_does_not_fit_is_named():
    holder, state = Holder(updates=2), Holder(updates=1).state_dict()
    before = snapshot(holder.ema.ema)
    holder.load_state_dict({k: v for k, v in state.items() if k.startswith("net.")})
    assert unchanged(holder.ema.ema, before) and holder.ema.updates == 2
    del state["ema.ema.0.weight"]
    with pytest.raises(RuntimeError, match=r"Missing key.*ema\.ema\.0\.weight"):
        holder.load_state_dict(state)


def test_it_adds_no_parameter_and_keeps_its_mode_and_dtype():
    holder = Holder(updates=1).train().bfloat16().requires_grad_()
    assert set(holder.parameters()) == set(holder.net.parameters())
    assert set(holder.buffers()) == set(holder.net.buffers())
    weight = holder.ema.ema[0].weight
    assert not (holder.ema.ema.training or weight.requires_grad) and weight.dtype == torch.float32


@pytest.mark.parametrize("chosen", [None, "cpu"])
def test_it_moves_with_the_module_unless_its_device_was_chosen(device, chosen):
    holder = Holder(device=chosen).to(device)
    holder.ema.update()
    assert holder.ema.ema[0].weight.device.type == (chosen or device.type)


def test_before_its_first_update_it_takes_the_weights_of_a_checkpoint_without_it():
    state = {k: v for k, v in Holder(updates=1).state_dict().items() if k.startswith("net.")}
    (holder := Holder()).load_state_dict(state)
    assert unchanged(holder.ema.ema, snapshot(holder.net))


def test_a_sequential_may_hold_it():
    model = conv_net().eval()
    expected, model.ema = model(IMAGES), ModelEMA(model)
    assert torch.equal(model(IMAGES), expected)
    with pytest.raises(TypeError, match=r"ema\.ema\(inputs\)"):
        model.ema(IMAGES)


def test_a_model_that_holds_its_own():
    model = nn.ModuleDict({"net": conv_net()})
    model.ema = ModelEMA(model, 0.5, tau=0)
    second = ModelEMA(model, 0.9, tau=0)
    perturb(model.net)
    model.ema.update(), second.update()
    assert all(key.startswith("net.") for key in second.state_dict()["averages"][0])
    with model.ema.applied():
        state = model.state_dict()
    assert torch.equal(state["net.0.weight"], state["ema.ema.net.0.weight"])
    second.load_state_dict(model.state_dict(), updates=1)
    assert unchanged(second.ema.net, snapshot(model.net))


@pytest.mark.parametrize(
    "use",
    [
        lambda holder: copy.deepcopy(holder)(IMAGES),
        lambda holder: torchfast.fuse_model(holder, IMAGES)[0](IMAGES),
        lambda holder: torch.export.export(holder, (IMAGES,)).module()(IMAGES),
        lambda holder: torch.jit.script(holder)(IMAGES),
        lambda holder: torch.jit.trace(holder, IMAGES)(IMAGES),
        lambda holder: torchfast.count_flops(holder, IMAGES) and holder(IMAGES),
        lambda holder: torchfast.count_memory(holder, IMAGES, ema=holder.ema) and holder(IMAGES),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_module_is_still_an_ordinary_one(use):
    holder = Holder(updates=2).eval()
    before = snapshot(holder)
    torch.testing.assert_close(use(holder), holder.net(IMAGES), atol=1e-4, rtol=1e-4)
    assert unchanged(holder, before)
    holder.ema.update()


def test_save_checkpoint_takes_it_as_a_part_and_inside_the_model(tmp_path):
    saved = Holder(updates=3)
    for parts in (lambda h: {"model": h}, lambda h: {"model": h.net, "ema": h.ema}):
        torchfast.loop.save_checkpoint(tmp_path / "last.pt", **parts(saved))
        torchfast.loop.load_checkpoint(tmp_path / "last.pt", **parts(loaded := Holder()))
        assert unchanged(loaded, snapshot(saved))


def test_states_from_before_it_was_saved_still_load(tmp_path):
    bare = Holder().eval()
    del bare.ema
    fused = torchfast.fuse_model(bare, IMAGES)[0]
    loaded = torchfast.fuse_model(Holder().eval(), IMAGES, state=fused.state_dict())[0]
    assert torch.equal(loaded(IMAGES), fused(IMAGES))
    torchfast.loop.save_checkpoint(tmp_path / "last.pt", model=bare)
    torchfast.loop.load_checkpoint(tmp_path / "last.pt", model=(holder := Holder()))
    assert unchanged(holder.net, snapshot(bare.net))
