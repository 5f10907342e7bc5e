"""A folded model is right for other inputs than its example, or says that it is not."""

import copy
import gc
import pickle
import threading

import pytest
import torch
from folding import IMAGE, Net, chain, conv, norm
from hypothesis import given, settings
from hypothesis import strategies as st
from support import randomise_norms
from torch import nn
from torch.nn import functional as F

from torchfast import fuse_model


class Stream(nn.Module):
    """Runs a list of steps on (batch, 4, frames). Each may differ between example and use."""

    STEPS = (
        *[lambda m, k, y, left, mask: m.convs[k](y)] * 2,
        *[lambda m, k, y, left, mask: m.norms[k](y)] * 3,
        lambda m, k, y, left, mask: m.convs[k](y) + m.convs[k - 1](y),
        lambda m, k, y, left, mask: torch.cat([left, y], -1),
        lambda m, k, y, left, mask: y * mask if torch.is_tensor(mask) else y,
        lambda m, k, y, left, mask: y + left.sum() if isinstance(left, torch.Tensor) else y,
        lambda m, k, y, left, mask: m.linear(y.transpose(1, 2)).reshape(len(y), 4, -1),
        lambda m, k, y, left, mask: m.linear(y.reshape(y.size(0), -1, 4)).transpose(1, 2),
        lambda m, k, y, left, mask: y.relu(),
    )

    def __init__(self, program):
        super().__init__()
        self.program, self.linear = program, nn.Linear(4, 4)
        self.convs = nn.ModuleList(nn.Conv1d(4, 4, k, padding=k // 2) for k in (1, 1, 3))
        self.norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(3))

    def forward(self, y, left, mask):
        for step, k in self.program:
            y = self.STEPS[step](self, k, y, left, mask)
        return y


def stream_and_inputs(program):
    def noise(*shape):
        return torch.randn(shape, dtype=torch.float64)

    example = noise(1, 4, 1), noise(1, 4, 0), torch.ones(1, 1, 1, dtype=torch.float64)
    other = noise(2, 4, 5), noise(2, 4, 3), noise(2, 1, 1)
    return randomise_norms(Stream(program)).double().eval(), example, other


@settings(max_examples=3 * settings().max_examples)
@given(
    st.lists(st.tuples(st.integers(0, len(Stream.STEPS) - 1), st.integers(0, 2)), max_size=5),
    st.sampled_from([False, True, "all"]),
)
def test_random_graphs_with_masks_empty_tensors_and_single_frames(program, reparameterize):
    model, example, other = stream_and_inputs(program)
    fused, _ = fuse_model(model, example, verify=False, reparameterize=reparameterize)
    torch.testing.assert_close(fused(*other), model(*other), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "program",
    [[(2, 0), (6, 0), (0, 0)], [(9, 0), (2, 0)], [(5, 2), (11, 0), (7, 0)]],
    ids=["empty", "one frame", "mask"],
)
def test_a_fold_that_is_right_for_the_example_alone_is_left(program):
    model, example, _ = stream_and_inputs(program)
    model.STEPS = (*Stream.STEPS[:9], lambda m, k, y, *_: m.linear(y.mT).view(1, 4, -1))
    model.STEPS += Stream.STEPS[10:]
    _, report = fuse_model(model, example, reparameterize="all", verify=False)
    assert not (report.folded or report.merged) and (report.skipped or report.unmerged)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.bn(m.conv(x.mean((2, 3), keepdim=True)).view(-1, 4)),
        lambda m, x: m.bn(m.conv(F.adaptive_avg_pool2d(x, 1)).view(-1, 4)),
        lambda m, x: m.bn(m.conv(x[:, :, :1, :1]).view(len(x), -1)),
    ],
)
def test_an_axis_that_is_always_of_length_one_does_not_stop_a_fold(forward):
    model = randomise_norms(Net(forward, bn=nn.BatchNorm1d(4), conv=conv(4, 4, 1, 0)))
    assert fuse_model(model, torch.randn(1, 4, 6, 6))[1].folded


@pytest.mark.parametrize("asks", [torch.compiler.is_exporting, torch.onnx.is_in_onnx_export])
def test_a_forward_that_asks_about_export_is_left(asks):
    def forward(m, x):
        y = m.conv(x) + m.conv2(x)
        return y.softmax(1) if asks() else y

    _, report = fuse_model(Net(forward), torch.randn(IMAGE), reparameterize=True)
    assert not report.merged and asks.__name__ in report.unmerged[0].reason


@pytest.mark.parametrize("inplace", [False, True])
def test_a_fold_that_fails_at_another_size_is_left_and_the_rest_is_made(inplace):
    def forward(m, x):
        y = m.conv(x)
        return m.bn2(m.conv2(m.bn(y).relu())) + (y if x.size(-1) < 6 else 0)

    model = randomise_norms(Net(forward)).eval()
    expected = model(small := torch.randn(1, 4, 4, 4))
    fused, report = fuse_model(model, torch.randn(IMAGE), inplace=inplace)
    assert [each.name for each in report.folded] == ["bn2"]
    assert "wrong for other values at the size 2x4x3x3" in report.skipped[0].reason
    assert report.verified_on == ("the example", "other values at the size 2x4x3x3")
    torch.testing.assert_close(fused(small), expected)


def test_a_model_of_one_size_is_verified_with_other_values():
    model = chain(conv(), norm(), nn.Flatten(), nn.Linear(144, 2))
    assert fuse_model(model, torch.randn(IMAGE))[1].verified_on[1] == "other values"


def test_float32s_own_rounding_is_no_reason_to_refuse():
    model = randomise_norms(Net(lambda m, x: (m.bn(m.conv(x)) * 1e4).sin()))
    _, report = fuse_model(model, torch.randn(IMAGE))
    assert report.folded and report.max_error > 3.5e-4


@pytest.mark.parametrize("reparameterize", [False, True])
@pytest.mark.parametrize("last", [nn.ReLU, nn.Identity], ids=["before the head", "after a norm"])
def test_the_features_after_a_batch_norm_stay(reparameterize, last):
    class Retriever(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = chain(nn.Linear(9, 4), nn.BatchNorm1d(4), last())
            self.neck, self.head = nn.BatchNorm1d(4), nn.Linear(4, 9)

        def forward(self, x, return_features=False):
            features = self.neck(self.backbone(x))
            return features if return_features else self.head(features)

    model, x = randomise_norms(Retriever()).eval(), torch.randn(3, 9)
    fused, report = fuse_model(model, x, reparameterize=reparameterize)
    assert [each.name for each in report.folded] == ["backbone.1"]
    torch.testing.assert_close(fused.backbone(x), model.backbone(x))
    torch.testing.assert_close(fused(x, return_features=True), model(x, return_features=True))


class DropPath(nn.Module):
    def forward(self, x):
        return x * torch.empty(len(x), 1, 1, 1).bernoulli_(0.5) * 2 if self.training else x


@pytest.mark.parametrize("reparameterize", [False, True, "all"])
@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout2d, DropPath])
def test_monte_carlo_dropout_samples_the_same(kind, reparameterize):
    def forward(m, x):
        return m.bn(m.drop(m.conv(x))) + m.drop(m.conv2(x)) + m.bn2(m.last(x))

    def sample(model):
        torch.manual_seed(1)
        model.drop.train()
        return model(x)

    model, x = randomise_norms(Net(forward, drop=kind(), last=conv())).eval(), torch.randn(IMAGE)
    assert not fuse_model(model, x)[1].skipped
    expected = sample(model)
    fused, report = fuse_model(model, x, reparameterize=reparameterize)
    assert "a dropout that is switched on" in dict(report.skipped)["bn"]
    assert not fused.drop._forward_hooks
    torch.testing.assert_close(sample(fused), expected)


def test_monte_carlo_dropout_without_batch_norms_is_not_merged():
    model = Net(lambda m, x: m.conv(x) + m.drop(m.conv2(x)), drop=nn.Dropout()).eval()
    model.drop.train()
    assert not fuse_model(model, torch.randn(IMAGE), reparameterize=True)[1].merged


def test_the_default_call_installs_no_profiler(monkeypatch):
    class WithMethods(nn.Sequential):
        def forward(self, x):
            return self.embed(x)

        def embed(self, x):
            return self[1](self[0](x))

    monkeypatch.delattr("sys.setprofile")
    assert fuse_model(WithMethods(conv(), norm()), torch.randn(IMAGE))[1].folded


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.training_head = conv(), conv(), conv()

    def forward(self, x, **kwargs):
        return (self.a(x) + self.b(x)).relu()

    def fuse(self, verbose=True):
        self.training_head = None
        return self


def test_a_merged_forward_takes_the_keywords_that_the_old_one_ignored():
    model, x = Branches(), torch.randn(IMAGE)
    fused, _ = fuse_model(model, x, reparameterize=True)
    for each in (fused, pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused)):
        torch.testing.assert_close(each(x, output_attentions=False), model(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(fused))(x), model(x))


def test_the_models_own_fuse_still_drops_its_training_head():
    fused, _ = fuse_model(Branches(), torch.randn(IMAGE), reparameterize=True)
    fused = pickle.loads(pickle.dumps(fused))
    assert fused.training_head is not None and fused.fuse().training_head is None


@pytest.mark.slow
def test_a_lora_of_peft_gets_its_own_reason():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0"], r=2, init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8)), config)
    _, report = fuse_model(model, torch.randn(2, 8), reparameterize=True)
    assert "merge_and_unload" in report.unmerged[0].reason


def test_merging_patches_nothing_and_collects_no_old_objects():
    setters, collections = set(), []

    def forward(m, x):
        looking = threading.Thread(target=lambda: setters.add(nn.Module.__setattr__))
        looking.start(), looking.join()
        return m.conv(x) + m.conv2(x)

    gc.callbacks.append(lambda phase, info: collections.append(info["generation"]))
    try:
        assert fuse_model(Net(forward), torch.randn(IMAGE), reparameterize=True)[1].merged
    finally:
        gc.callbacks.pop()
    assert setters == {nn.Module.__setattr__} and collections.count(2) <= 2


@pytest.mark.parametrize("matters", [False, True])
@pytest.mark.parametrize(
    "asks", [torch.jit.is_tracing, torch._C._get_tracing_state, torch.compiler.is_compiling]
)
def test_a_question_about_export_is_harmless_if_both_answers_give_the_same(asks, matters):
    def forward(m, x):
        y = m.conv(x) + m.conv2(x)
        return y.clamp(min=int(matters)) if asks() else y.relu()

    _, report = fuse_model(Net(forward), torch.randn(IMAGE), reparameterize=True)
    assert bool(report.merged) != matters


def test_a_size_test_behind_a_type_test_is_not_lost():
    def forward(m, x):
        y = m.conv(x) + m.conv2(x)
        return y.relu() if isinstance(x, torch.Tensor) and x.size(-1) > 10 else y

    _, report = fuse_model(Net(forward), torch.randn(IMAGE), reparameterize=True)
    assert not report.merged and "tests the type" in report.unmerged[0].reason


@pytest.mark.parametrize("is_sliced", [False, True])
def test_a_squeeze_is_crossed_only_if_its_axis_cannot_grow(is_sliced):
    def forward(m, x):
        return m.bn(m.linear(x[:, :1] if is_sliced else x).squeeze(1))

    model = Net(forward, bn=nn.BatchNorm1d(4), linear=nn.Linear(4, 4))
    x = torch.randn(2, 3 if is_sliced else 1, 4)
    assert bool(fuse_model(model, x, verify=False)[1].folded) == is_sliced
