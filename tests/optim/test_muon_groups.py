import pytest
import torch
from torch import nn

from torchfast.optim import Muon, muon_groups


def groups_by_name(model, **options):
    groups = Muon(muon_groups(model, **options)).param_groups
    return {name: group for group in groups for name in group["param_names"]}


def with_muon(groups):
    return {name for name, group in groups.items() if group["rule"] == "muon"}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 9)  # registered first
        self.words, self.tied = nn.Embedding(9, 8), nn.Linear(8, 9, bias=False)
        self.tied.weight = self.words.weight
        self.pos_embed = nn.Parameter(torch.ones(1, 4, 8))
        self.experts = nn.Parameter(torch.ones(3, 8, 8))
        self.experts_bias = nn.Parameter(torch.ones(3, 8))
        self.attention, self.norm = nn.MultiheadAttention(8, 2), nn.LayerNorm((4, 8))
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3))
        self.depthwise, self.frozen = nn.Conv2d(8, 8, 3, groups=8), nn.Linear(8, 8)
        self.frozen.requires_grad_(False)


def test_what_goes_where():
    groups = groups_by_name(torch.compile(model := Model()))
    assert groups.keys() == {name for name, p in model.named_parameters() if p.requires_grad}
    conv = "conv.parametrizations.weight.original1"
    assert with_muon(groups) == {
        "experts",
        "attention.in_proj_weight",
        "attention.out_proj.weight",
        conv,
    }
    assert [name for name, group in groups.items() if group.get("stacked")] == ["experts"]
    assert groups["norm.weight"]["weight_decay"] == groups["experts_bias"]["weight_decay"] == 0
    assert groups["words.weight"]["weight_decay"] == 0.1 and groups["words.weight"]["eps"] == 1e-8
    rows = [" ".join(line.split()) for line in str(muon_groups(model)).splitlines()]
    assert "head.weight 9x8 adamw the output layer" in rows


def test_names_override_the_choice():
    options = {
        "adamw": ["attention.out*"],
        "muon": ["head", "tied"],
        "split": {"*.in_proj_weight": 3},
    }
    groups = groups_by_name(Model(), **options)
    assert {"head.weight", "words.weight"} < with_muon(groups)
    assert with_muon(groups).isdisjoint(["head.bias", "attention.out_proj.weight"])
    assert groups["attention.in_proj_weight"]["split"] == 3
    with pytest.raises(ValueError, match="'haed' matches no parameter"):
        muon_groups(Model(), adamw=["haed"])


def test_each_head_has_an_output_layer_and_options_without_effect_are_not_silent():
    heads = {
        name: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for name in ("policy_head", "head_2")
    }
    model = nn.ModuleDict(heads | {"lora_embedding_A": nn.ParameterDict({"own": torch.ones(2, 4)})})
    assert with_muon(groups_by_name(model)) == {"policy_head.0.weight", "head_2.0.weight"}
    with pytest.raises(ValueError, match="is to be split, but goes to AdamW"):
        muon_groups(model, split={"head_2.1": 2})
    with pytest.warns(UserWarning, match="does not apply"):
        optimizer = Muon(muon_groups(model), adjust_lr_fn="original", adamw_betas=(0.8, 0.9))
    assert {g["betas"] for g in optimizer.param_groups if g["rule"] == "adamw"} == {(0.8, 0.9)}


def test_both_rules_make_updates_of_one_size():
    model = nn.Sequential(nn.Linear(64, 256, bias=False), nn.Linear(256, 64, bias=False))
    optimizer, sizes = Muon(muon_groups(model), 1, weight_decay=0), []
    for _ in range(50):
        for weight in model.parameters():
            weight.data.zero_()
            weight.grad = torch.randn_like(weight)
        optimizer.step()
        sizes = [weight.std().item() for weight in model.parameters()]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.3)


@pytest.mark.slow
def test_models_of_transformers_and_timm():
    transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
    with torch.device("meta"):
        gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1))
        mixtral = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_hidden_layers=1))
        swin = timm.create_model("swin_tiny_patch4_window7_224")
    groups = groups_by_name(gpt2, split={"*.c_attn.weight": 3})
    assert len(with_muon(groups)) == 4 and all(".h." in name for name in with_muon(groups))
    assert groups["transformer.h.0.attn.c_attn.weight"]["split_dim"] == 1
    groups = groups_by_name(mixtral)
    assert all(".layers." in name for name in with_muon(groups))
    assert all(group.get("stacked") for name, group in groups.items() if "experts" in name)
    assert not [
        name for name in with_muon(groups_by_name(swin)) if "head" in name or "bias" in name
    ]
