import copy
import dataclasses
import io
import pickle
import re
import weakref
from collections import deque

import pytest
import torch
from folding import IMAGE, Net, chain, conv, fold, norm
from hypothesis import given, settings
from hypothesis import strategies as st
from support import conv_net, randomise_norms, snapshot, unchanged
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from torchfast import fuse_model


def pair(m, x):
    return m.bn(m.conv(x))


class Same(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 1, 1, 1)))


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(
            x, self.weight / self.weight.std((1, 2, 3), keepdim=True), self.bias
        )


class WithChildren(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(4)
        self.drop, self.act = nn.Dropout(), nn.PReLU()

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


class WithCode(nn.BatchNorm2d):
    def forward(self, x):
        return F.hardtanh(super().forward(x), -0.5, 30) * 2


class Residual(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) + x


class LastAxis(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, -1)).transpose(1, -1)


class Frozen(nn.Module):
    """Without an eps attribute."""

    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(4))

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-3).rsqrt()
        return x * scale.view(-1, 1, 1) + (self.bias - self.running_mean * scale).view(-1, 1, 1)


def listed():
    model = Net(lambda m, x: m.steps[1](m.steps[0](x)), conv=conv(), bn=norm())
    model.steps = [model.conv, model.bn]
    return model


def closed():
    model = Net(lambda m, x: m.step(x), conv=conv(), bn=norm())
    model.step = lambda x: model.bn(model.conv(x))
    return model


class Quiet(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)


def tokens(m, x):
    y = m.fc(x)
    return m.bn(y.flatten(0, 1)).reshape_as(y)


def hooked(model, name, kind="forward"):
    getattr(model.get_submodule(name), f"register_{kind}_hook")(lambda *arguments: None)
    return model


FOLDS = {
    "transposed": lambda: chain(nn.ConvTranspose2d(4, 6, 3, groups=2), norm(6)),
    "sync": lambda: chain(conv(bias=False), nn.SyncBatchNorm(4)),
    "linear subclass": lambda: chain(Same(4, 4, 3), norm()),
    "activation as children": lambda: chain(conv(), WithChildren()),
    "activation as code": lambda: chain(conv(), WithCode(4)),
    "frozen": lambda: chain(conv(), Frozen()),
    "last axis": lambda: chain(nn.Linear(6, 4), nn.Flatten(1, 2), LastAxis(4)),
    "identity and dropout": lambda: chain(
        conv(), nn.Identity(), nn.Dropout2d(), norm(), nn.ReLU(True)
    ),
    "flatten": lambda: chain(conv(kernel=6, padding=0), nn.Flatten(), nn.BatchNorm1d(4)),
    "tokens": lambda: Net(
        lambda m, x: tokens(m, x.flatten(1, 2)), fc=nn.Linear(6, 5), bn=nn.BatchNorm1d(5)
    ),
    "permute": lambda: Net(lambda m, x: m.bn(m.fc(x).permute(0, 3, 1, 2)), fc=nn.Linear(6, 4)),
    "shuffle": lambda: chain(conv(4, 8), nn.ChannelShuffle(2), nn.PixelShuffle(2), norm(2)),
    "concat": lambda: Net(lambda m, x: m.bn(torch.cat([m.conv2(x), m.conv(x)], 1)), bn=norm(8)),
    "pair called twice": lambda: Net(lambda m, x: m.bn(m.conv(m.bn(m.conv(x)).relu()))),
    "shared by two layers": lambda: Net(lambda m, x: m.bn(m.conv(x)) * m.bn(m.conv2(x))),
    "called through a list": listed,
    "called through a closure": closed,
    "view of the output": lambda: Net(lambda m, x: m.bn(m.conv(x).mT).relu().view(2, -1)),
    "train returns nothing": lambda: Quiet(conv(), norm()),
    "shape reader": lambda: Net(lambda m, x: m.bn(y := m.conv(x)) + torch.ones_like(y) * len(y)),
    "hook before the layer": lambda: hooked(chain(conv(), norm()), "0", "forward_pre"),
    "hook on the whole": lambda: hooked(chain(conv(), norm()), ""),
    "weight norm": lambda: chain(parametrizations.weight_norm(conv()), norm()),
    "spectral norm": lambda: chain(nn.utils.spectral_norm(conv()), norm()),
    "pruned": lambda: chain(*(prune.l1_unstructured(m, "weight", 1) for m in (conv(), norm()))),
    "compiled part": lambda: chain(torch.compile(chain(conv(), norm()), backend="eager")),
}


@pytest.mark.parametrize("name", FOLDS)
def test_what_folds(device, name):
    _, report = fold(FOLDS[name](), device=device)
    assert report.folded and not report.skipped


FOLDS_THAT_CHANGE_FEATURES = {
    "two after a layer": lambda: chain(conv(), norm(), norm(affine=False)),
    "before linear": lambda: chain(norm(), nn.Flatten(), nn.Dropout(), nn.Linear(144, 3, False)),
    "before grouped conv": lambda: chain(norm(), conv(4, 6, padding=0, groups=2), norm(6)),
    "two before a layer": lambda: chain(norm(affine=False), norm(), conv(kernel=1, padding="same")),
    "before two layers": lambda: Net(
        lambda m, x: m.a(y := m.bn(x)) + m.b(torch.cat([x, y], 1)),
        a=conv(padding=0),
        b=conv(8, padding=0),
    ),
    **{
        f"before {mode}": lambda mode=mode: chain(norm(), conv(padding_mode=mode))
        for mode in ("reflect", "replicate", "circular")
    },
    "before spectral norm": lambda: chain(norm(), nn.utils.spectral_norm(conv(padding=0))),
    "before weight norm": lambda: chain(
        norm(), parametrizations.weight_norm(conv(padding_mode="reflect"))
    ),
    "before pooling": lambda: chain(norm(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)),
    "before upsampling": lambda: chain(norm(), nn.Upsample(None, 2), conv(padding=0)),
}


@pytest.mark.parametrize("name", FOLDS_THAT_CHANGE_FEATURES)
def test_only_all_changes_the_output_of_a_batch_norm(device, name):
    _, report = fold(FOLDS_THAT_CHANGE_FEATURES[name](), device=device, reparameterize=True)
    assert any('only reparameterize="all"' in reason for _, reason in report.skipped)
    _, report = fold(FOLDS_THAT_CHANGE_FEATURES[name](), device=device, reparameterize="all")
    assert report.folded and not report.skipped


def test_a_batch_norm_folds_into_the_one_before_it():
    _, report = fold(chain(norm(affine=False), norm()), reparameterize="all")
    assert report.folded == (("1", ("0",)),) and len(report.skipped) == 1


def tied():
    model = Net(lambda m, x: m.bn(m.conv(x)) + m.conv2(x))
    model.conv2.weight = model.conv.weight
    return model


def changed_through_a_view(m, x):
    y = m.conv(x)
    y[:, 0].add_(1)
    return m.bn(y)


def kept(m, x):
    m.features = m.conv(x)
    return m.bn(m.features)


def input_changed_later(m, x):
    y = m.bn(x)
    return x.relu_().sum() + m.conv(y)


def twice_then_in_place(m, x):
    y = m.conv(x)
    return m.bn(y).relu_() + m.bn(y)


def padded_later():
    model = chain(norm(), conv(padding=0))
    model[1].padding = (1, 1)
    return model


class Clamped(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).clamp(-256, 256)


class Nosy(nn.Conv2d):
    def forward(self, x):
        self.energy = (y := super().forward(x)).abs().mean()
        return y


STAYS = [
    (lambda: Net(lambda m, x: m.bn(y := m.conv(x)) + y), "another reader: add"),
    (lambda: Net(lambda m, x: m.bn(y := m.conv(x)) + y.data), "another reader"),
    (lambda: Net(lambda m, x: {"a": m.bn(y := m.conv(x)), "b": [y[0]]}), "returned"),
    (lambda: Net(kept), "returned or kept"),
    (lambda: Net(lambda m, x: m.bn(m.conv(x).add_(1))), "changed in place"),
    (lambda: Net(changed_through_a_view), "changed in place"),
    (lambda: Net(lambda m, x: m.bn(m.conv(x)) + m.conv(x)), "also called without it"),
    (lambda: Net(lambda m, x: m.bn(m.conv(x)) + m.bn2(m.conv(x))), "with another BatchNorm"),
    (lambda: Net(lambda m, x: m.bn(m.conv(x)) + m.bn(x)), "not computed by a layer"),
    (lambda: Net(lambda m, x: m.bn(m.bn(m.conv(x)))), "its own output"),
    (tied, "tied"),
    (lambda: Net(lambda m, x: m.bn(m.conv(x)) + m.conv.weight.sum()), "conv has .* read directly"),
    (lambda: Net(lambda m, x: m.bn(m.conv(x)) + m.bn.running_var[0]), "it has .* read directly"),
    (lambda: chain(nn.Linear(6, 4), norm()), "not the channel axis"),
    (lambda: chain(nn.AdaptiveAvgPool2d(4), norm(), nn.Linear(4, 4)), "not the channel axis"),
    (lambda: chain(conv(), nn.Flatten(), nn.BatchNorm1d(144)), "not the channel axis"),
    (lambda: Net(lambda m, x: m.bn(torch.cat([m.conv(x), x], 1)), bn=norm(8)), "not computed by"),
    (lambda: chain(conv(), norm(track_running_stats=False)), "no running statistics"),
    (lambda: hooked(chain(conv(), norm()), "1"), "hook"),
    (lambda: hooked(chain(conv(), norm()), "0"), "hook"),
    (lambda: hooked(chain(chain(conv()), norm()), "0"), "hook"),
    (lambda: hooked(chain(conv(), chain(norm())), "1", "forward_pre"), "hook"),
    (lambda: hooked(chain(norm(), conv(padding=0)), "1", "forward_pre"), "hook"),
    (lambda: chain(Standardised(4, 4, 3), norm()), "standardised"),
    (lambda: chain(conv(), Residual(4)), "something other"),
    (lambda: chain(conv(), nn.Tanh(), norm()), "tanh lies between"),
    (lambda: chain(conv(), nn.ZeroPad2d(1), norm()), "pad.* lies between"),
    (lambda: chain(norm(), conv()), "1 pads with zeros"),
    (lambda: chain(norm(), conv(padding="same")), "1 pads with zeros"),
    (lambda: chain(norm(), Same(4, 4, 3)), "may pad with zeros"),
    (lambda: chain(norm(), nn.ConvTranspose2d(4, 4, 3)), "transposed"),
    (lambda: Net(lambda m, x: m.conv(x), bn=norm()), "not called"),
    (lambda: Net(input_changed_later, conv=conv(padding=0)), "input is changed in place"),
    (lambda: Net(twice_then_in_place), "would alias"),
    (padded_later, "pads with zeros"),
    (lambda: chain(Clamped(4, 4, 3), norm()), "not linear"),
    (lambda: Net(lambda m, x: m.bn(m.conv(x)) / m.conv.energy, conv=Nosy(4, 4, 3)), "reader: abs"),
    (lambda: Net(lambda m, x: m.bn(y := m.conv(x)) / y.detach().numpy().std()), "another reader"),
]


@pytest.mark.parametrize(("make", "reason"), STAYS)
def test_what_stays_and_why(make, reason):
    _, report = fold(make())
    assert report.skipped and not report.folded
    assert all(re.search(reason, found) for _, found in report.skipped), report


def test_a_linear_on_three_axes_stays_though_the_sizes_agree():
    _, report = fold(chain(nn.Linear(3, 4), nn.BatchNorm1d(4)), (2, 4, 3))
    assert "channel axis" in report.skipped[0].reason


@pytest.mark.parametrize("layer_first", [True, False])
def test_only_the_fold_that_overflows_is_left(device, layer_first):
    risky = [conv(padding=0), norm()]
    model = chain(chain(conv(), norm()), nn.ReLU(), chain(*risky[:: 1 if layer_first else -1]))
    model.half().to(device)
    nn.init.constant_(risky[0].weight, 1000), nn.init.constant_(risky[1].weight, 1000)
    _, report = fuse_model(
        model,
        torch.zeros(IMAGE, device=device).half(),
        verify=False,
        reparameterize=not layer_first and "all",
    )
    assert len(report.folded) == 1 and "overflow torch.float16" in report.skipped[0].reason


def test_exclusions_by_name_subtree_and_module():
    model = chain(*(chain(conv(), norm(), nn.ReLU()) for _ in range(4)))
    _, report = fold(model, exclude=["0.1", "1", model[2][0]])
    assert [name for name, _ in report.folded] == ["3.1"]
    assert all("excluded" in reason for _, reason in report.skipped)
    with pytest.raises(ValueError, match="exclude has 'head'"):
        fuse_model(model, torch.randn(IMAGE), exclude="head")


def test_further_examples_prove_further_paths():
    def forward(m, x, path=0):
        if path == 2:
            return m.conv(x)
        return m.bn2(m.conv2(x)) if path else m.bn(m.conv(x))

    model, x = randomise_norms(Net(forward)), torch.randn(IMAGE)
    for paths, folded in [([], ["bn"]), ([1], ["bn", "bn2"]), ([1, 2], ["bn2"])]:
        report = fuse_model(model, x, more_examples=[(x, {"path": p}) for p in paths])[1]
        assert [name for name, _ in report.folded] == folded


@dataclasses.dataclass
class Result:
    scores: torch.Tensor


@pytest.mark.parametrize("inplace", [False, True])
def test_a_mismatch_names_the_layer_and_changes_nothing(inplace):
    def forward(m, x):
        y = m.conv(x)
        return Result(m.conv2(m.bn(y) + torch.tensor(y.tolist())))  # a read that no operator makes

    model = randomise_norms(Net(forward))
    before = snapshot(model)
    with pytest.raises(ValueError, match="first layer that differs is conv2"):
        fuse_model(model, torch.randn(IMAGE), inplace=inplace)
    assert unchanged(model, before) and model.training and model.bn.training


def test_plain_numbers_are_verified_too():
    model = randomise_norms(Net(lambda m, x: (m.bn(y := m.conv(x)), y.tolist())))
    with pytest.raises(ValueError, match="folding changes an output"):
        fuse_model(model, torch.randn(IMAGE))


def test_a_copy_that_reaches_the_original_is_refused():
    outside = deque([conv_net()])  # a closure over a list would be pointed at the copy
    model = Net(lambda m, x: outside[0](x), net=outside[0])
    before = snapshot(model)
    with pytest.raises(ValueError, match="weights of the original"):
        fuse_model(model, torch.randn(2, 3, 8, 8))
    assert unchanged(model, before)


def test_a_fold_at_batch_one_holds_at_batch_two():
    parts = {"fc": nn.Linear(3, 4), "bn": nn.BatchNorm1d(4)}
    model = randomise_norms(Net(lambda m, x: m.bn(m.fc(x).mT).view(-1, 5), **parts)).eval()
    fused, report = fuse_model(model, torch.randn(1, 5, 3))
    torch.testing.assert_close(fused(x := torch.randn(2, 5, 3)), model(x))
    assert report.folded and b"torchfast" not in pickle.dumps(fused.bn)


@pytest.mark.filterwarnings("ignore")
def test_scripted_parts_and_global_hooks_are_reasons_to_stay():
    _, report = fold(chain(conv(), norm(), torch.jit.script(chain(conv(), norm()))))
    assert len(report.folded) == 1 and "TorchScript" in report.skipped[0].reason
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y.abs()):
        assert not fold(chain(conv(), norm()))[1].folded


def test_a_model_that_needs_its_batch_norm_gets_advice():
    model = Net(lambda m, x: m.bn(m.conv(x)) * m.bn.momentum)
    with pytest.raises(ValueError, match=r"momentum.*exclude="):
        fuse_model(model, torch.randn(IMAGE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_in_place_keeps_the_objects_and_the_random_state(device, dtype):
    model = Net(lambda m, x: m.net(x.mul_(2)) + torch.rand((), device=x.device), net=conv_net())
    model.to(device, dtype)
    x = torch.randn(2, 3, 8, 8, device=device, dtype=dtype)
    weight, given, state = model.net[0].weight, x.clone(), torch.get_rng_state()
    fused, report = fuse_model(model, x, inplace=True)
    assert fused is model and model.net[0].weight is weight and type(model.net[1]) is nn.Identity
    assert not model.training and 0 < report.max_error < 30 * torch.finfo(dtype).eps
    assert torch.equal(x, given) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_it_works_under_inference_mode_and_autocast(context):
    model = conv_net()
    with context():
        assert len(fuse_model(model, torch.randn(2, 3, 8, 8))[1].folded) == 1


def test_the_result_is_an_ordinary_module():
    def make():
        return chain(conv(bias=False), WithChildren(), conv(), WithCode(4), norm(), conv(padding=0))

    x = torch.randn(IMAGE)
    fused, _ = fuse_model(randomise_norms(make()), x)
    assert type(fused) is nn.Sequential and b"torchfast" not in pickle.dumps(fused)
    assert not any(m._forward_hooks or m._forward_pre_hooks or m.training for m in fused.modules())

    fresh, _ = fuse_model(make(), x, verify=False)
    torch.save(fused.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(fused, (x,)).module()
    for other in (
        fresh,
        copy.deepcopy(fused),
        pickle.loads(pickle.dumps(fused)),
        compiled,
        exported,
    ):
        torch.testing.assert_close(other(x), fused(x))


def test_the_record_keeps_no_activation_alive():
    alive = []

    def forward(m, x):
        first = weakref.ref((y := m.conv(x)).untyped_storage())
        y = m.conv2(m.bn(y).flatten(2).view(IMAGE))
        alive.append(first() is not None)
        return y

    fuse_model(Net(forward), torch.randn(IMAGE), verify=False)
    assert alive == [False]


def test_the_report_prints_names_as_text():
    model = chain(conv(), norm(), nn.ReLU())
    model.add_module("[bold]", norm())
    report = fuse_model(model, torch.randn(IMAGE))[1]
    assert str(report).startswith("1 folded, 1 left") and "[bold]" in str(report)
    assert report.to_dict()["folded"] == {"1": ["0"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"args": [torch.ones(1)]}, r"write \(value,\)"),
        ({"more_examples": [torch.ones(1)]}, r"pair \(args, kwargs\)"),
        ({"model": conv_net("meta")}, "meta device"),
        ({"model": Net(lambda m, x: None)}, "no finite number"),
        ({"args": torch.full((2, 3, 8, 8), torch.nan)}, "no finite number"),
        ({"model": len}, "torch.nn.Module"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fuse_model(**{"model": conv_net(), "args": torch.randn(2, 3, 8, 8)} | arguments)


class RandomGraph(nn.Module):
    """Runs a list of (step, which module, two earlier values). All values are (2, 4, 4, 4)."""

    STEPS = (
        *[lambda m, k, a, b: m.layers[k](a)] * 4,
        *[lambda m, k, a, b: m.norms[k](a)] * 5,
        lambda m, k, a, b: m.wide[k % 2](torch.cat([a, b], 1))[:, 2:6],
        lambda m, k, a, b: a + b,
        lambda m, k, a, b: a.relu_(),
        lambda m, k, a, b: a.transpose(1 + k % 2, 3),
        lambda m, k, a, b: a.flatten(1).view(2, 2, 2, 4, 4).transpose(1, 2).reshape(a.shape),
        lambda m, k, a, b: a.clone(),
        lambda m, k, a, b: a.sub_(b.clone(), alpha=k),
        lambda m, k, a, b: F.avg_pool2d(a, 3, 1, 1, count_include_pad=k > 2),
        lambda m, k, a, b: torch.cat([a[:, k:], b[:, :k]], 1),
    )

    def __init__(self, program, returned):
        super().__init__()
        self.program, self.returned = program, returned
        transposed, reflecting = nn.ConvTranspose2d(4, 4, 1), conv(padding_mode="reflect", groups=2)
        layers = conv(), conv(4, 4, 1, 0, bias=False), nn.Linear(4, 4), transposed, reflecting
        self.layers = nn.ModuleList(layers)
        self.norms = nn.ModuleList([norm(), norm(), norm(affine=False), Frozen(), WithChildren()])
        self.wide = nn.ModuleList([norm(8), norm(8)])

    def forward(self, x):
        values = [x]
        for step, k, a, b in self.program:
            a, b = (values[-1 - i % len(values)] for i in (a, b))
            values.append(self.STEPS[step](self, k, a, b))
        return values[-1], values[-1 - self.returned % len(values)]


recent = st.sampled_from([0, 0, 0, 0, 1, 2, 3])
steps = st.tuples(st.integers(0, len(RandomGraph.STEPS) - 1), st.integers(0, 4), recent, recent)


@settings(max_examples=5 * settings().max_examples)
@given(st.lists(steps, min_size=2, max_size=9), recent, st.booleans())
def test_random_graphs_keep_their_outputs(program, returned, reparameterize):
    _, report = fold(RandomGraph(program, returned), (2, 4, 4, 4), reparameterize=reparameterize)
    assert len(report.folded) + len(report.skipped) == 7
