import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchfast.optim import Muon, muon_groups


def groups_by_name(model, *example, **options):
    groups = Muon(muon_groups(model, *example, **options)).param_groups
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
        "attention.in_proj_weight",
        "attention.out_proj.weight",
        conv,
    }
    assert groups["norm.weight"]["weight_decay"] == groups["experts_bias"]["weight_decay"] == 0
    assert groups["words.weight"]["weight_decay"] == 0.1 and groups["words.weight"]["eps"] == 1e-8
    rows = [" ".join(line.split()) for line in str(muon_groups(model)).splitlines()]
    assert "head.weight 9x8 adamw an output layer" in rows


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
    with pytest.raises(ValueError, match="not known which of its axes"):
        muon_groups(Model(), split={"experts": 2})


def test_the_optimizers_options_reach_the_groups_or_are_refused():
    groups = lambda: muon_groups(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))  # noqa: E731
    options = {"adjust_lr_fn": "original", "adamw_betas": (0.8, 0.9), "adamw_lr": 3e-4}
    muon, *others = Muon(groups(), 0.02, **options).param_groups
    assert (muon["lr"], muon["adjust_lr_fn"]) == (0.02, "original")
    assert {(group["lr"], group["betas"]) for group in others} == {(3e-4, (0.8, 0.9))}
    assert type(Muon(groups()).param_groups[0]["adjust_lr_fn"]) is str
    for betas in ((0.9, 1.0), (1.5, 0.9), (0.9, -0.5), (0.9,)):
        with pytest.raises(ValueError, match="adamw_betas"):
            Muon(groups(), adamw_betas=betas)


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


class Product(nn.Module):
    """One weight of any layout, between two layers."""

    def __init__(self, shape, product):
        super().__init__()
        self.first, self.product = nn.Linear(6, 6), product
        self.w, self.last = nn.Parameter(torch.randn(shape)), nn.LazyLinear(2)
        self(torch.ones(3, 6))

    def forward(self, x):
        return self.last(self.product(self.first(x), self.w).flatten(1))


STACK, COLUMNS = {"stacked": True}, {"transposed": True}


@pytest.mark.parametrize(
    ("shape", "product", "layout"),
    [
        ((8, 6), lambda x, w: x @ w.T, {}),
        ((8, 6), lambda x, w: (w @ x.T).T, {}),
        ((6, 8), lambda x, w: x @ (w / w.norm(dim=0)).half().float(), COLUMNS),
        ((6, 8), lambda x, w: checkpoint(torch.mm, x, w, use_reentrant=True), COLUMNS),
        ((6, 2, 4), lambda x, w: torch.einsum("bi,ihd->bhd", x, w), COLUMNS),
        ((8, 2, 3), lambda x, w: torch.einsum("bhd,ohd->bo", x.view(3, 2, 3), w), {}),
        (
            (2, 3, 8),
            lambda x, w: torch.einsum("bhd,hdo->bo", x.view(3, 2, 3), w),
            COLUMNS | {"row_axes": 2},
        ),
        ((4, 6, 8), lambda x, w: (x @ w).sum(0), STACK | COLUMNS),
        ((4, 8, 6), lambda x, w: sum(x @ w[i].T for i in range(2)), STACK),
        ((4, 8, 6), lambda x, w: w[x[:, :4].argmax(1)] @ x.unsqueeze(2), STACK),
        ((3, 6), lambda x, w: x + w, None),
        ((2, 3), lambda x, w: x.view(3, 2, 3) * w, None),
        ((9, 6), lambda x, w: x @ w[torch.arange(4)].T, None),
    ],
)
def test_an_example_shows_which_axes_form_the_matrix(shape, product, layout):
    groups = groups_by_name(Product(shape, product), torch.ones(3, 6))
    assert with_muon(groups) == {"first.weight"} | (set() if layout is None else {"w"})
    keys = "stacked", "transposed", "row_axes"
    assert {key: groups["w"][key] for key in keys if key in groups["w"]} == (layout or {})


def test_an_example_shows_the_output_layers_and_the_conv_that_reads_the_image():
    class Job(nn.Module):
        def __init__(self):
            super().__init__()
            self.boxes, self.refiner, self.unused = (nn.Conv2d(8, 8, 1) for _ in range(3))
            self.net = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1))
            self.vae = nn.Conv2d(8, 3, 1).requires_grad_(False)

        def loss(self, x):
            features = self.net[1](self.net[0](x))
            boxes = self.boxes(features)
            return self.vae(self.net[2](features)).sum() + self.refiner(boxes.detach()).sum()

    with torch.device("meta"):
        assert with_muon(groups_by_name(Job().loss, torch.ones(1, 3, 4, 4))) == {"net.1.weight"}


def test_a_split_follows_the_outputs_also_where_they_take_turns():
    def gated(x, w):
        both = x @ w + 1
        return both[..., ::2] * both[..., 1::2]

    group = groups_by_name(Product((6, 8), gated), torch.ones(3, 6), split={"w": 2})["w"]
    assert (group["split"], group["split_dim"], group["interleaved"]) == (2, 1, True)
    model = Product((12, 6), nn.functional.linear)
    group = groups_by_name(model, torch.ones(3, 6), interleaved={"w": [2, 2, 2]})["w"]
    assert (group["split"], group["interleaved"]) == ((2, 2, 2), True)


def test_without_an_example_frozen_layers_play_no_part():
    student = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4))
    both = nn.ModuleDict({"student": student, "vae": nn.Linear(4, 4).requires_grad_(False)})
    assert with_muon(groups_by_name(both)) == {"student.0.weight"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_with_names_brings_its_own_groups(dtype):
    def scheduled(optimizer):
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)

    def train(model, optimizer, scheduler):
        for seed in range(2):
            torch.manual_seed(seed)
            model.zero_grad()
            model(torch.randn(3, 6).to(dtype)).square().sum().backward()
            optimizer.step(), scheduler.step()

    model = Product((4, 6, 8), lambda x, w: (x @ w).sum(0)).to(dtype)
    named = dict(model.named_parameters())
    earlier = [
        {"params": [("w", named.pop("w"))], "rule": "muon", "stacked": True, "split": 2},
        {"params": [("last.weight", named.pop("last.weight"))], "rule": "muon", "lr": 0.1},
        *({"params": [each], "rule": "adamw"} for each in named.items()),
    ]
    train(model, *(run := scheduled(Muon(earlier, 0.01))))
    resumed = copy.deepcopy(model)
    new_run = scheduled(Muon(muon_groups(resumed, torch.ones(3, 6, dtype=dtype)), 0.01))
    for part, source in zip(new_run, run, strict=True):
        part.load_state_dict(copy.deepcopy(source.state_dict()))
    train(model, *run), train(resumed, *new_run)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
