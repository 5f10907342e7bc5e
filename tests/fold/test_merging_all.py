"""What `reparameterize="all"` merges beyond True, against the unfolded model in float64."""

import pickle

import pytest
import torch
from folding import Net, conv, fold, norm
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from torchfast import count_flops, fuse_model


class Parts(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def fill_border(padded, values):
    padded[:, :, :1] = padded[:, :, -1:] = padded[..., :1] = padded[..., -1:] = values
    return padded


class Causal(Parts):
    def __init__(self):
        super().__init__(convs=nn.ModuleList(nn.Conv1d(4, 4, size) for size in (7, 3, 1)))
        self.pad = nn.ConstantPad1d((6, 0), 0)

    def forward(self, x):
        return self.convs[0](self.pad(x)) + self.convs[1](F.pad(x, (2, 0))) + self.convs[2](x)


class PaddedSeries(Parts):
    """The block of SPAN."""

    def __init__(self):
        series = nn.Sequential(conv(4, 8, 1, 0), conv(8, 8, 3, 0), conv(8, 4, 1, 0))
        super().__init__(series=series, skip=conv(4, 4, 1, 0))

    def forward(self, x):
        return self.series(F.pad(x, (1, 1, 1, 1))) + self.skip(x)


class NormThatPads(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = norm()

    def forward(self, x):
        bn = self.bn
        at_zero = bn.bias.detach() - bn.running_mean * bn.weight / (bn.running_var + bn.eps).sqrt()
        return fill_border(F.pad(bn(x), [1] * 4), at_zero.view(1, -1, 1, 1))


class NearIdentity(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 1, bias=False)
        self.register_buffer("identity", torch.eye(4).view(4, 4, 1, 1), persistent=False)

    def forward(self, x):
        return F.conv2d(x, self.weight + self.identity)


class DiverseBranches(Parts):
    def __init__(self):
        super().__init__(
            wide=nn.Sequential(conv(bias=False), norm()),
            narrow=nn.Sequential(conv(4, 4, 1, 0, bias=False), norm()),
            pooled=nn.Sequential(
                conv(4, 4, 1, 0, bias=False), NormThatPads(), nn.AvgPool2d(3, 1), norm()
            ),
            series=nn.Sequential(NearIdentity(), NormThatPads(), conv(padding=0), norm()),
        )

    def forward(self, x):
        return self.wide(x) + self.narrow(x) + self.pooled(x) + self.series(x)


class EdgeBranch(Parts):
    def __init__(self):
        super().__init__(mix=parameter(4, 4, 1, 1), shift=parameter(4), scale=parameter(4, 1, 1, 1))
        self.mask = nn.Parameter(torch.randn(4, 1, 3, 3), requires_grad=False)

    def forward(self, x):
        y = F.pad(F.conv2d(x, self.mix, self.shift), (1, 1, 1, 1), "constant", 0)
        y = fill_border(y, self.shift.view(1, -1, 1, 1))
        return F.conv2d(y, self.scale * self.mask, groups=4)


class EdgeOriented(Parts):
    def __init__(self):
        super().__init__(wide=conv(), edges=nn.ModuleList(EdgeBranch() for _ in range(4)))

    def forward(self, x):
        return self.wide(x) + sum(edge(x) for edge in self.edges) + x


class Stacked(Parts):
    def __init__(self):
        super().__init__(convs=nn.ModuleList(conv(4, 4, k, k // 2) for k in (1, 3, 5)))

    def forward(self, x):
        return torch.stack([each(x) for each in self.convs]).sum(0)


BLOCKS = [Causal, PaddedSeries, DiverseBranches, EdgeOriented, Stacked]


def shapes_for(kind):
    return {"shape": (2, 4, 9, 8), "other_shape": (3, 4, 5, 11)} | (
        {"shape": (2, 4, 9), "other_shape": (1, 4, 3)} if kind is Causal else {}
    )


def operators_of(model, x):
    with torch.profiler.profile() as profile:
        model(x)
    return [event.name for event in profile.events() if event.cpu_parent is None]


@pytest.mark.parametrize("kind", BLOCKS)
def test_each_block_becomes_one_layer(kind):
    fused, report = fold(kind(), **shapes_for(kind), reparameterize="all")
    x = torch.randn(shapes_for(kind)["shape"], dtype=torch.float64)
    names = operators_of(fused, x)
    assert [name for name in names if name != "aten::pad"] == [f"aten::conv{x.ndim - 2}d"]
    assert len(report.merged) == 1 and not report.unmerged and not report.skipped
    assert b"torchfast.fold" not in (saved := pickle.dumps(fused))
    assert torch.equal(pickle.loads(saved)(x), fused(x))


@pytest.mark.parametrize("kind", BLOCKS)
def test_true_leaves_each_block_and_names_it(kind):
    _, report = fold(kind(), **shapes_for(kind), reparameterize=True)
    assert any('reparameterize="all"' in reason for _, reason in report.unmerged)


sides = st.tuples(st.integers(0, 3), st.integers(0, 3))


@given(
    st.lists(st.tuples(sides, st.booleans(), st.integers(0, 1)), min_size=2, max_size=3),
    st.sampled_from(["constant", "reflect", "replicate"]),
    st.integers(1, 2),
)
def test_random_paddings_are_exact_at_the_borders(branches, mode, stride):
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.before = nn.ModuleList(
                nn.Conv1d(4, 4, 1) if is_series else nn.Identity() for _, is_series, _ in branches
            )
            self.convs = nn.ModuleList(
                nn.Conv1d(4, 4, sum(pad) + 2 * own + 1, stride, own) for pad, _, own in branches
            )

        def forward(self, x):
            parts = zip(self.before, self.convs, branches, strict=True)
            return sum(last(F.pad(first(x), pad, mode)) for first, last, (pad, *_) in parts)

    _, report = fold(Padded(), (2, 4, 9), other_shape=(1, 4, 6), reparameterize="all")
    assert report.merged or report.unmerged


@pytest.mark.parametrize(
    "fill",
    [
        lambda m, y: fill_border(y, 2 * m.first.bias.view(1, -1, 1, 1)),
        lambda m, y: y.__setitem__((..., slice(0, 1)), m.first.bias.view(1, -1, 1, 1)) or y,
        lambda m, y: fill_border(y, m.first.bias.view(1, -1, 1, 1)).__setitem__((..., 3), 0) or y,
    ],
)
def test_a_border_that_is_not_the_bias_everywhere_stays(fill):
    def forward(m, x):
        return m.conv(x) + m.second(fill(m, F.pad(m.first(x), [1] * 4)))

    model = Net(forward, first=conv(4, 8, 1, 0), second=conv(8, 4, 3, 0))
    assert not fold(model, other_shape=(1, 4, 9, 7), reparameterize="all")[1].merged


@pytest.mark.parametrize(("padding", "merges"), [(0, 1), (1, 0)])
def test_an_input_normalisation_folds_where_the_borders_allow(padding, merges):
    model = Net(lambda m, x: m.conv((x - m.mean) / m.std), conv=conv(padding=padding))
    model.register_buffer("mean", torch.randn(1, 4, 1, 1))
    model.register_buffer("std", torch.rand(1, 4, 1, 1) + 0.5)
    fused, _ = fold(model, reparameterize="all")
    x = torch.randn(1, 4, 5, 5, dtype=torch.float64)
    assert operators_of(fused, x) == ["aten::sub"] * (1 - merges) + ["aten::conv2d"]


@pytest.mark.parametrize("shape", [(3, 16), (2, 3, 16)])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.base(x) + 0.5 * (x @ m.down.T @ m.up.T),
        lambda m, x: m.base(x) + F.linear(F.linear(x, m.down), m.up),
        lambda m, x: F.linear(x, m.base.weight + m.up @ m.down, m.base.bias),
    ],
)
def test_a_lora_that_is_written_as_products(forward, shape):
    model = Net(forward, base=nn.Linear(16, 16), down=parameter(2, 16), up=parameter(16, 2))
    fused, _ = fold(model, shape, other_shape=(5, *shape[1:]), reparameterize="all")
    assert sum(p.numel() for p in fused.parameters()) == 16 * 16 + 16


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm_is_computed_once(wrap):
    model = nn.Sequential(wrap(conv()), nn.ReLU(), wrap(nn.ConvTranspose2d(4, 4, 2, 2)))
    fused, report = fold(model, reparameterize="all")
    assert sorted(fused.state_dict()) == ["0.bias", "0.weight", "2.bias", "2.weight"]
    macs = count_flops(fused, torch.randn(2, 4, 6, 6, dtype=torch.float64)).macs
    assert sum(each.macs_after for each in report.merged) == macs


@pytest.mark.slow
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_the_layer_scales_of_dinov2(library):
    package = pytest.importorskip(library)
    if library == "timm":
        sizes = {"depth": 2, "embed_dim": 24, "num_heads": 2, "img_size": 28}
        model = package.create_model("vit_small_patch14_dinov2", **sizes)
    else:
        sizes = {"num_hidden_layers": 2, "hidden_size": 24, "num_attention_heads": 2}
        model = package.Dinov2Model(package.Dinov2Config(image_size=28, **sizes))
    is_scale = lambda name: name.endswith(("gamma", "lambda1"))  # noqa: E731
    for name, values in model.named_parameters():
        if is_scale(name):
            values.data.normal_()
    fused, report = fuse_model(
        model.double(), torch.randn(1, 3, 28, 28).double(), reparameterize="all"
    )
    assert not any(map(is_scale, fused.state_dict())), report
    assert report.max_error < 1e-12


def test_a_product_between_the_users_own_views_keeps_them():
    def forward(m, x):
        return (x.view(-1, 4) @ (m.a + m.b)).view(2, -1, 4).softmax(1)

    model = Net(forward, a=parameter(4, 4), b=parameter(4, 4))
    fold(model, (2, 5, 4), other_shape=(4, 5, 4), reparameterize="all")


def test_a_border_that_is_filled_up_to_a_fixed_index_stays():
    def forward(m, x):
        y, bias = F.pad(m.first(x), [1] * 4), m.first.bias.view(1, -1, 1, 1)
        y[:, :, :1, :14] = y[:, :, -1:] = y[..., :1] = y[..., -1:] = bias
        return m.conv(x) + m.second(y)

    model = Net(forward, first=conv(4, 8, 1, 0), second=conv(8, 4, 3, 0))
    assert not fold(model, other_shape=(1, 4, 20, 20), reparameterize="all")[1].merged


class HalvedConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (2, 0, 2, 0))) * 0.5


def test_weight_norm_on_a_layer_with_its_own_forward():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(HalvedConv(4, 4, 3)))
    assert fold(model, reparameterize="all")[1].merged


class Scale(Parts):
    def forward(self, x):
        return x * self.gamma


def test_a_layer_scale_that_is_called_by_keyword_and_read_by_its_parent():
    def forward(m, x):
        return m.scale(x=m.linear(x)).relu() + m.scale.gamma

    model = Net(forward, scale=Scale(gamma=parameter(6)), linear=nn.Linear(6, 6))
    fused, _ = fold(model, reparameterize="all")
    assert sorted(fused.state_dict()) == ["linear.bias", "linear.weight"]


def test_a_misspelt_all_is_not_taken_for_true():
    with pytest.raises(ValueError, match="must be False, True or"):
        fuse_model(nn.Linear(2, 2), torch.ones(1, 2), reparameterize="ALL")
