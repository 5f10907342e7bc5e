"""`reparameterize=True`. Each result is compared in float64, at another size than the example's."""

import copy
import io
import pickle
import re

import pytest
import torch
from folding import IMAGE, Net, chain, conv, fold, norm
from hypothesis import given, settings
from hypothesis import strategies as st
from support import randomise_norms, snapshot, unchanged
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from torchfast import count_flops, fuse_model

OTHER = (3, 4, 9, 7)


def merge(model, shape=IMAGE, other_shape=OTHER, **options):
    return fold(model, shape, other_shape=other_shape, reparameterize=True, **options)


def layers_of(model):
    return [m for m in model.modules() if isinstance(m, nn.modules.conv._ConvNd | nn.Linear)]


def gamma(*shape):
    return nn.Parameter(torch.randn(shape or (4, 1, 1)))


class Branches(nn.Module):
    def __init__(self, *branches):
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return sum(branch(x) for branch in self.branches).relu()


def normed(*args, **options):
    return chain(conv(*args, **{"bias": False} | options), norm())


def in_place(m, x):
    y = m.conv(x)
    y += m.bn(x)
    y.mul_(m.gamma)
    y.sub_(m.conv2(x), alpha=0.5)
    return y


def checked(m, x):
    assert x.shape[1] == 4
    if x.dim() != 4:
        raise ValueError("an image, please")
    return m.conv(x) + m.conv2(x)


class OwnNorm(nn.Conv2d):
    """As detectron2's layer, which calls its norm and activation."""

    def __init__(self, activation):
        super().__init__(4, 4, 3, padding=1, bias=False)
        self.norm, self.activation = norm(), activation

    def forward(self, x):
        if x.numel() == 0 and self.training:
            raise NotImplementedError
        x = self.norm(F.conv2d(x, self.weight, self.bias, self.stride, self.padding))
        return self.activation(x) if self.activation else x


ONE_LAYER = {
    "RepVGG": lambda: Branches(normed(), normed(kernel=1, padding=0), norm()),
    "strided": lambda: Branches(normed(stride=2), normed(kernel=1, padding=0, stride=2)),
    "asymmetric": lambda: Branches(conv(4, 4, (3, 1), (1, 0)), conv(4, 4, (1, 3), (0, 1))),
    "cropping": lambda: Branches(conv(4, 4, 5, 1), conv(4, 4, 3, 0)),
    "dilated": lambda: Branches(conv(), conv(padding=2, dilation=2), nn.Identity()),
    "same": lambda: Branches(conv(4, 4, 5, "same"), conv(4, 4, 1, "valid")),
    "groups": lambda: Branches(conv(groups=2), conv(groups=4), conv(4, 4, 1, 0)),
    "channel multiplier": lambda: Branches(conv(4, 8, groups=4), conv(4, 8, 1, 0, groups=2)),
    "pooling": lambda: Branches(conv(), chain(nn.AvgPool2d(3, 1, 1), norm())),
    "reflecting": lambda: Branches(conv(padding_mode="reflect"), normed(kernel=1, padding=0)),
    "weight norm": lambda: Branches(parametrizations.weight_norm(conv()), norm()),
    "dropout": lambda: Branches(chain(conv(), nn.Dropout()), nn.Identity()),
    "scales and signs": lambda: Net(
        lambda m, x: x + m.gamma.exp().view(-1, 1, 1) * (m.conv(x) / 3 - m.bn(x)) - (1 - -x),
        gamma=gamma(4),
    ),
    "in place": lambda: Net(in_place, gamma=gamma(), conv=conv(), conv2=conv(), bn=norm()),
    "checks": lambda: Net(checked),
    "norm after the sum": lambda: Net(lambda m, x: m.bn(m.conv(x) + m.conv2(x))),
    "layer scale": lambda: Net(lambda m, x: m.conv(x) * m.gamma.to(x.dtype), gamma=gamma()),
    "series": lambda: chain(conv(4, 16), nn.BatchNorm2d(16), conv(16, 4, 1, 0, stride=2)),
    "series in a branch": lambda: Branches(conv(), chain(conv(4, 4, 1, 0, bias=False), normed())),
    "series padded first": lambda: Branches(conv(), chain(normed(4, 4, 1, 1), normed(padding=0))),
    "separated kernel": lambda: Branches(
        conv(), chain(conv(4, 4, (1, 3), (0, 1), bias=False), conv(4, 4, (3, 1), (1, 0)))
    ),
    "beside a nonlinear term": lambda: Net(lambda m, x: m.conv(x) - x.tanh() + m.conv2(x)),
    "own norm": lambda: chain(OwnNorm(F.relu)),
    "own norm alone": lambda: OwnNorm(None),
    "functional": lambda: Net(
        lambda m, x: F.conv2d(x, m.weight * 2, padding=1) + x, weight=gamma(4, 4, 3, 3)
    ),
}


@pytest.mark.parametrize("name", ONE_LAYER)
def test_what_becomes_one_layer(device, name):
    fused, report = merge(ONE_LAYER[name](), device=device)
    [merged] = report.merged
    layer = fused.get_submodule(merged.name)
    assert set(fused.parameters()) == set(layer.parameters()) and not report.skipped
    assert not report.unmerged


@pytest.mark.parametrize("spatial", [0, 1, 3])
def test_linear_layers_and_other_ranks(spatial):
    if spatial:
        kind = getattr(nn, f"Conv{spatial}d")
        parts = kind(4, 4, 3, padding=1), kind(4, 4, 1), getattr(nn, f"BatchNorm{spatial}d")(4)
    else:  # the second is a LoRA
        parts = nn.Linear(4, 4), chain(nn.Linear(4, 1), nn.Linear(1, 4)), nn.BatchNorm1d(4)
    fused, _ = merge(Branches(*parts), (2, 4, *[5] * spatial), (3, 4, *[6] * spatial))
    assert len(layers_of(fused)) == 1


def kept(m, x):
    m.features = m.conv(x)
    return m.features + m.conv2(x)


def kept_elsewhere(m, x):
    m.features = x.relu()
    return m.conv(x) + m.conv2(x)


def changed_between(m, x):
    y = m.conv(x := x.relu())
    x[:, 0].mul_(2)
    return y + m.conv2(x)


def hooked_branch():
    model = Branches(normed(), normed())
    model.branches[0].register_forward_pre_hook(lambda *arguments: None)
    return model


UNMERGED = [
    (lambda: Branches(conv(), chain(normed(4, 4, 1, 0), conv())), "differ at the borders"),
    (lambda: Branches(conv(), nn.AvgPool2d(3, 1, 1, count_include_pad=False)), "fewer elements"),
    (lambda: Branches(conv(), conv(padding_mode="circular")), "pads with zeros, another with circ"),
    (lambda: Branches(conv(), conv(padding=7, dilation=7)), "12.5 times the MACs"),
    (lambda: Branches(chain(conv(4, 1, 1, 0), conv(1, 4, 1, 0)), norm()), "no fewer MACs"),
    (lambda: Net(lambda m, x: ((y := m.conv(x)) + m.conv2(x)) * y), "another reader: mul"),
    (lambda: Net(kept), "returned or kept"),
    (lambda: Net(kept_elsewhere), "Net.features, which is assigned"),
    (lambda: Net(changed_between), "changed in place between"),
    (lambda: Net(lambda m, x: x.add_(m.conv(x))), "in place to a tensor from outside"),
    (lambda: Net(lambda m, x: m.conv(x) + x / x.size(2)), "only for the size"),
    (lambda: Net(lambda m, x: m.conv(x) + x if x.size(2) < 8 else x), "depends on the values or"),
    (lambda: Net(lambda m, x: (m.conv(x) + x) * len(x)), "cannot be traced .*len"),
    (lambda: Net(lambda m, x: ((y := m.conv(x)) + x).view(y.shape)), "size of a branch's result"),
    (hooked_branch, "branches.0 has a hook"),
]


@pytest.mark.parametrize(("make", "reason"), UNMERGED)
def test_what_stays_apart_and_why(make, reason):
    _, report = merge(make())
    assert not report.merged and re.search(reason, report.unmerged[0].reason), report
    assert re.search(reason, " ".join(str(report).split()))


def test_the_branches_that_fit_are_merged_without_the_others():
    uneven = nn.AvgPool2d(3, 1, 1, count_include_pad=False)
    fused, report = merge(Branches(uneven, conv(), conv(padding=7, dilation=7), normed()))
    assert len(layers_of(fused)) == 2 and len(report.unmerged) == 1


def test_a_series_does_not_undo_the_gain_of_a_merge_inside_it():
    summed = Net(lambda m, x: sum(c(x) for c in m.all), all=nn.ModuleList(conv() for _ in range(4)))
    fused, _ = merge(chain(summed, conv(4, 16, 1, 0)))
    assert sorted(layer.weight.numel() for layer in layers_of(fused)) == [64, 144]


def test_a_block_inside_a_forward_that_cannot_be_traced_is_still_merged():
    inner = Net(lambda m, x: m.conv(x) + m.conv2(x))
    _, report = merge(Net(lambda m, x: (m.inner(x) + x) * len(x), inner=inner))
    assert [each.name for each in report.merged] == ["inner.merged"]


def test_a_random_number_is_not_frozen():
    model = Net(lambda m, x: m.conv(x) + x * torch.rand(()))
    fused, report = fuse_model(model, x := torch.randn(IMAGE), reparameterize=True)
    assert not report.merged and not torch.equal(fused(x), fused(x))


def test_shared_layers_and_excluded_ones_stay_whole():
    block = Branches(normed(), normed())
    _, report = merge(Net(lambda m, x: m.block(x) * m.block.branches[0](x), block=block))
    assert dict(report.folded) == {
        "block.branches.0.1": ("block.branches.0.0",),
        "block.branches.1.1": ("block.merged",),
    }
    _, report = merge(Branches(normed(), normed(), conv()), exclude="branches.0.0")
    assert report.merged[0].parts == ("branches.1.0", "branches.1.1", "branches.2")
    assert "excluded" in report.unmerged[0].reason


def test_a_path_that_was_not_traced_raises():
    class Block(Branches):
        def forward(self, x, doubled=False, offset=0):
            return self.features(x) * (2 if doubled else 1) + offset

        def features(self, x):
            return super().forward(x)

    fused, _ = merge(Block(conv(), conv()))
    x = torch.randn(IMAGE, dtype=torch.float64)
    torch.testing.assert_close(fused(x, offset=2), fused(x=x, doubled=False) + 2)
    with pytest.raises(AssertionError, match="reparameterized for calls where doubled is False"):
        fused(x, doubled=True)
    with pytest.raises(NotImplementedError):
        fused.features(x)


def split(m, x):
    q, v = m.conv(x).split(2, 1)
    return m.q(q).relu_().view(len(x), -1) * m.v(v).flatten(1)


def sum_of_two_inputs(m, x):
    y = m.conv(x)
    y -= m.conv2(x.tanh())
    return m.bn(y)


FURTHER_FOLDS = {
    "sum": lambda: Net(sum_of_two_inputs),
    "sum of a concat": lambda: Net(
        lambda m, x: m.bn(m.conv(x) + torch.cat([m.a(x.sin()), m.b(x.cos())], 1)),
        a=conv(4, 1),
        b=conv(4, 3),
    ),
    "after pooling": lambda: chain(conv(), nn.AvgPool2d(2, ceil_mode=True), norm()),
    "after upsampling": lambda: chain(conv(), nn.Upsample(None, 1.5, "bicubic"), norm()),
    "split": lambda: Net(split, q=norm(2), v=norm(2)),
    "one slice": lambda: Net(lambda m, x: m.q((y := m.conv(x))[:, 1:]) * y[:, :1], q=norm(3)),
}


@pytest.mark.parametrize("name", FURTHER_FOLDS)
def test_further_folds_are_made_on_request_and_announced_without(device, name):
    _, default = fold(FURTHER_FOLDS[name]())
    assert not default.folded and default.further_folds == len(default.skipped)
    assert "reparameterize=True would" in str(default)
    _, report = merge(FURTHER_FOLDS[name](), (1, 4, 6, 6), device=device)
    assert report.folded and not report.skipped


STAYS = [
    (lambda: chain(conv(), nn.AvgPool2d(3, 2, 1), norm()), "avg_pool2d lies between"),
    (lambda: chain(conv(), nn.MaxPool2d(2), norm()), "max_pool2d.* lies between"),
    (lambda: Net(lambda m, x: m.bn(m.conv(x).mean(1, True)), bn=norm(1)), "over its channels"),
    (lambda: Net(lambda m, x: m.q((y := m.conv(x))[:, 1:]) * y[:, :3], q=norm(3)), "reader: mul"),
    (lambda: Net(lambda m, x: m.bn(m.conv(x) + x.relu())), "relu lies between"),
    (lambda: Net(lambda m, x: m.bn(m.conv(x.sin()) + m.conv(x.cos()))), "added more than once"),
    (lambda: Net(lambda m, x: m.bn(y := x.relu_()) * m.conv(y)), "a branch without a layer"),
]


@pytest.mark.parametrize(("make", "reason"), STAYS)
def test_batch_norms_that_still_stay(make, reason):
    [(_, found)] = merge(make())[1].skipped
    assert re.search(reason, found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nested_merges_and_the_fold_after_them_round_once(dtype):
    inner = Net(lambda m, x: m.conv(x) + m.bn(x))
    model = randomise_norms(chain(Net(lambda m, x: m.inner(x) + m.conv(x), inner=inner), norm()))
    x = torch.randn(IMAGE)
    narrow, report = fuse_model(model.to(dtype), x.to(dtype), reparameterize=True)
    wide, _ = fuse_model(model.double(), x.double(), reparameterize=True)
    assert len(report.merged) == 1 and len(report.folded) == 2
    for found, exact in zip(narrow.parameters(), wide.parameters(), strict=True):
        assert torch.equal(found, exact.to(dtype))


def test_the_report_has_the_macs_and_parameters_that_count_flops_finds():
    model, x = ONE_LAYER["RepVGG"]().eval(), torch.randn(IMAGE)
    fused, report = fuse_model(model, x, reparameterize=True)
    before, after = count_flops(model, x), count_flops(fused, x)
    assert report.merged[0][2:] == (before.macs, after.macs, before.params, after.params)
    assert f"{before.macs:,}" in str(report) and report.to_dict()["merged"][0]["name"] == "merged"
    default = fuse_model(model, x)[1]
    assert (default.further_merges, default.further_folds, default.merged) == (1, 1, ())


def deployable():
    return chain(
        ONE_LAYER["RepVGG"](), Net(in_place, gamma=gamma(), conv=conv(), conv2=conv(), bn=norm())
    )


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("make", [deployable, ONE_LAYER["RepVGG"]])
def test_the_result_is_an_ordinary_module(make, inplace):
    model, x = randomise_norms(make()), torch.randn(IMAGE)
    model.to(memory_format=torch.channels_last)
    expected, state = model.eval()(x), torch.get_rng_state()
    fused, _ = fuse_model(model, x, reparameterize=True, inplace=inplace)
    assert type(fused) is type(model) and (fused is model) == inplace
    assert b"torchfast" not in pickle.dumps(fused) and torch.equal(state, torch.get_rng_state())
    assert layers_of(fused)[0].weight.is_contiguous(memory_format=torch.channels_last)

    fresh, _ = fuse_model(make(), x, verify=False, reparameterize=True)
    torch.save(fused.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies = [
        fresh,
        copy.deepcopy(fused),
        pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(fused)))),
    ]
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    for other in (*copies, compiled, torch.export.export(fused, (x,)).module()):
        torch.testing.assert_close(other(x), expected, rtol=1e-4, atol=1e-4)
    nn.init.zeros_(layers_of(fused)[0].weight)
    torch.testing.assert_close(
        copies[1].double()(x.double()).float(), expected, rtol=1e-4, atol=1e-4
    )


def test_a_failure_in_place_leaves_the_model_as_it_was(monkeypatch):
    model, x = randomise_norms(deployable()).eval(), torch.randn(IMAGE)
    before, expected, text = snapshot(model), model(x), str(model)

    def interrupt(plan, exact):
        if exact.keys() & set(model.modules()):
            raise KeyboardInterrupt

    monkeypatch.setattr("torchfast.fold.folding.rewrite_", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fuse_model(model, x, reparameterize=True, inplace=True)
    assert unchanged(model, before) and str(model) == text and torch.equal(model(x), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program(decomposed):
    head = (
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
        *[nn.BatchNorm1d(3)] * (not decomposed),
    )
    model = chain(nn.ConvTranspose2d(4, 4, 2, 2), norm(), nn.ReLU(), ONE_LAYER["RepVGG"](), *head)
    model, x = randomise_norms(model).double().eval(), torch.randn(IMAGE, dtype=torch.float64)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    module = (program.run_decompositions() if decomposed else program).module()
    default = fuse_model(module, x)[1]
    assert "exported program" in default.skipped[0].reason
    assert default.further_folds == len(default.skipped) == 5 - decomposed
    fused, report = fuse_model(module, x, reparameterize=True)
    assert "batch_norm" not in fused.code and len(report.merged) == 1 and not report.skipped
    for each in (fused, torch.export.export(fused, (x,)).module(), module):
        torch.testing.assert_close(each(x), model(x))
    torch.testing.assert_close(fused(larger := x.repeat(3, 1, 1, 1)), model(larger))


def test_tied_scores_may_change_places_but_wrong_ones_may_not():
    def forward(m, x):
        y = m.conv(x)
        scores = 1 + m.bn(y) - m.unfolded(x) + m.leak * torch.tensor(y.tolist())
        return scores.flatten().topk(5)

    model, x = randomise_norms(Net(forward, leak=0)), torch.randn(IMAGE)
    model.unfolded = copy.deepcopy(chain(model.conv, model.bn))
    fused, report = fuse_model(model, x, exclude="unfolded")
    assert not torch.equal(fused(x).indices, model.eval()(x).indices) and report.max_error < 1e-5
    model.leak = 1
    with pytest.raises(ValueError, match="folding changes an output"):
        fuse_model(model, x, exclude="unfolded")


@st.composite
def random_layers(draw):
    """Each keeps the size of its input, or with a stride halves it."""
    sizes = draw(st.tuples(*[st.sampled_from([1, 1, 3])] * 2))
    dilation, kind = draw(st.sampled_from([1, 1, 2])), draw(st.integers(0, 9))
    padding = [size // 2 * dilation for size in sizes]
    options = {"groups": draw(st.sampled_from([1, 1, 2, 4])), "bias": draw(st.booleans())}
    options["padding_mode"] = draw(st.sampled_from(["zeros", "zeros", "zeros", "replicate"]))
    if kind == 0:
        return lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=options["bias"])
    if kind == 1:
        return lambda: chain(
            conv(4, 4, 1, padding, **options), conv(4, 4, sizes, 0, dilation=dilation)
        )
    if kind == 2:
        return lambda: Net(lambda m, x: -x * m.gamma, gamma=gamma())
    return norm if kind == 3 else lambda: conv(4, 4, sizes, padding, dilation=dilation, **options)


@settings(max_examples=3 * settings().max_examples)
@given(
    st.lists(st.lists(random_layers(), max_size=3), min_size=2, max_size=4),
    st.sampled_from([None, 0, 9]),
)
def test_random_branches_are_exact_at_the_borders(branches, strided_at):
    modules = [[make() for make in branch] for branch in branches]
    for branch in modules if strided_at is not None else ():
        size = 1 + 2 * (len(branch) % 2)
        branch.insert(strided_at, conv(4, 4, size, size // 2, stride=2, bias=False))
    _, report = merge(Branches(*(chain(*branch) for branch in modules)))
    assert all(each.macs_after <= 3 * each.macs_before for each in report.merged)
