"""`fuse_model(state=...)`."""

import pytest
import torch
from folded_models import INPUT, RECIPES, Branches, branched, conv, plain
from folding import Net
from support import SAVED, randomise_norms, snapshot, unchanged
from torch import nn

from torchfast import fuse_model

RELEASED = torch.load(SAVED / "folded-states.pt", weights_only=True)


@pytest.mark.parametrize(("release", "name"), [(r, n) for r in RELEASED for n in RELEASED[r]])
def test_the_state_of_each_release_computes_what_its_original_did(release, name):
    state, expected = RELEASED[release][name]
    state = {key: torch.tensor(values) for key, values in state.items()}
    loaded, _ = fuse_model(RECIPES[name][0](), INPUT, state=state)
    assert loaded.state_dict().keys() == state.keys()
    torch.testing.assert_close(loaded(INPUT), torch.tensor(expected))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", RECIPES)
def test_a_state_of_this_version_loads_without_its_options(name, inplace):
    make, options = RECIPES[name]
    fused, report = fuse_model(randomise_norms(make()), INPUT, **options)
    before = snapshot(fresh := make())
    loaded, own = fuse_model(fresh, INPUT, state=fused.state_dict(), inplace=inplace)
    assert loaded is fresh if inplace else unchanged(fresh, before)
    assert torch.equal(loaded(other := torch.randn_like(INPUT)), fused(other))
    assert [each.name for each in own.folded] == [each.name for each in report.folded]


def test_a_fold_that_was_left_for_its_values_stays_left():
    def make():
        return nn.Sequential(conv(), nn.BatchNorm2d(2), conv(), nn.BatchNorm2d(2)).half()

    model, x = make(), INPUT.half() / 1e5
    nn.init.constant_(model[0].weight, 1000), nn.init.constant_(model[1].weight, 1000)
    fused, report = fuse_model(model, x, verify=False)
    assert "overflow" in report.skipped[0].reason
    assert torch.equal(fuse_model(make(), x, state=fused.state_dict())[0](x), fused(x))


@pytest.mark.parametrize("exclude", [(), "block"])
def test_a_branch_that_is_also_used_elsewhere(exclude):
    def make():
        return Net(lambda m, x: m.block(x) * m.block.large(x), block=Branches())

    fused, _ = fuse_model(randomise_norms(make()), INPUT, reparameterize=True, exclude=exclude)
    assert torch.equal(fuse_model(make(), INPUT, state=fused.state_dict())[0](INPUT), fused(INPUT))


@pytest.mark.parametrize("level", [True, "all"])
def test_keys_that_fit_two_structures_are_refused_without_the_level(level):
    def make():
        return Net(lambda m, x: m.a(y := x / 255) + m.b(y), a=conv(), b=conv(1))

    fused, _ = fuse_model(make(), INPUT, reparameterize=level)
    with pytest.raises(ValueError, match="pass the reparameterize value"):
        fuse_model(make(), INPUT, state=fused.state_dict())
    loaded, _ = fuse_model(make(), INPUT, state=fused.state_dict(), reparameterize=level)
    assert torch.equal(loaded(INPUT), fused(INPUT))


@pytest.mark.parametrize("between", [nn.ReLU, nn.Identity])
def test_a_missing_batch_norm_that_no_layer_has_taken_is_an_error(between):
    model = nn.Sequential(conv(), between(), nn.BatchNorm2d(2), nn.ReLU(), conv(bias=True))
    state = {key: value for key, value in model.state_dict().items() if key[0] != "2"}
    with pytest.raises(ValueError, match=r"it lacks 2\.weight"):
        fuse_model(model, INPUT, state=state)


def test_tied_weights_load_from_safetensors(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")

    def make():
        model = nn.Sequential(conv(), nn.BatchNorm2d(2), conv(), nn.Tanh(), conv())
        model[4].weight = model[2].weight
        return model

    fused, _ = fuse_model(randomise_norms(make()), INPUT)
    safetensors.save_model(fused, path := tmp_path / "model.safetensors")
    loaded, _ = fuse_model(make(), INPUT, state=safetensors.load_file(path))
    assert torch.equal(loaded(INPUT), fused(INPUT))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop("10.weight"), "it lacks 10.weight"),
        (lambda state: state.update(other=INPUT), "the model lacks other"),
        (lambda state: state.update({"0.bias": torch.ones(3)}), "the shapes differ for 0.bias"),
        (lambda state: state.update(branched().state_dict()), "the model lacks"),
    ],
)
def test_a_state_that_does_not_fit_is_named_and_changes_nothing(edit, message):
    edit(state := fuse_model(plain(), INPUT)[0].state_dict())
    before = snapshot(model := plain())
    with pytest.raises(ValueError, match=message):
        fuse_model(model, INPUT, state=state, inplace=True)
    assert unchanged(model, before) and model.training
