"""`fuse_for_training_` gives the plain model's numbers, in less memory."""

import copy
import json
from functools import partial

import emulation
import pytest
import torch
from allocator import steady_peak
from conv_nets import Pair, images, loss_of, net, one_pass, results
from support import snapshot, unchanged
from torch import nn

import torchfast

LAYOUTS = torch.contiguous_format, torch.channels_last
ACTIVATIONS = {
    "ReLU": nn.ReLU,
    "ReLU in place": partial(nn.ReLU, inplace=True),
    "ReLU6": partial(nn.ReLU6, inplace=True),
    "LeakyReLU": partial(nn.LeakyReLU, 0.2),
    "LeakyReLU in place": partial(nn.LeakyReLU, 0.2, inplace=True),
    "SiLU": partial(nn.SiLU, inplace=True),
    "Hardswish": nn.Hardswish,
    "GELU": nn.GELU,
    "GELU by tanh": partial(nn.GELU, "tanh"),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation(device, name, training):
    pair = Pair(net(ACTIVATIONS[name]).train(training), images(device=device)).check().check()
    assert pair.methods[:2] == (["kernel", "covariance"] if training else ["fold", "fold"])
    is_left = not training and name.split()[0] == "ReLU"
    assert pair.report.layers[0].activation == (None if is_left else name.split()[0])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"axes": 1},
        {"axes": 3},
        {"bias": True},
        {"momentum": None},
        {"affine": False},
        {"track_running_stats": False},
    ],
)
def test_options_of_the_layers(device, options, training):
    x = images(options.get("axes", 2), device)
    pair = Pair(net(nn.SiLU, **options).train(training), x).check().check()
    assert None not in pair.methods


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("frozen", ["", "first", "last", "narrow", "widen", "0."])
def test_zero_gammas_dead_channels_large_means_and_frozen_weights(device, frozen, training):
    pair = Pair(net(nn.SiLU, bias=True).train(training), images(device=device) + 1000)
    for model in (pair.plain, pair.fused):
        for name, parameter in model.to(memory_format=torch.channels_last).named_parameters():
            parameter.data[1] *= not name.endswith(("first.weight", "widen.weight"))
            parameter.data[2] *= not name.endswith(("last.weight", "narrow.weight"))
            parameter.requires_grad_(not (frozen and frozen in name))
    pair.check()


def frozen_class(name):
    if name == "torchvision":
        return pytest.importorskip("torchvision").ops.FrozenBatchNorm2d
    if name == "DETR":
        return pytest.importorskip("transformers.models.detr.modeling_detr").DetrFrozenBatchNorm2d
    return partial(getattr(pytest.importorskip("timm.layers.norm_act"), name), act_layer=nn.SiLU)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("torchvision", "fold"),
        pytest.param("DETR", "fold", marks=pytest.mark.slow),
        ("FrozenBatchNormAct2d", "fold"),
        ("BatchNormAct2d", "kernel"),
    ],
)
def test_the_classes_of_other_libraries(name, method, bias):
    model = nn.Sequential(nn.Conv2d(8, 4, 3, bias=bias), frozen_class(name)(4), nn.Conv2d(4, 4, 1))
    for tensor in model[1].state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    pair = Pair(model, images()).check()
    assert pair.methods == [method]
    with torch.profiler.profile() as profile:
        pair.fused(pair.x)
    sizes = [event.name for event in profile.events()]
    assert sizes.count("aten::convolution") == 2 and "aten::silu_" not in sizes


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mean", [0, 30])
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [
        (torch.float32, None),
        (torch.bfloat16, None),
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float16),
    ],
)
def test_lower_precision_is_within_twice_the_plain_models_error(
    device, dtype, autocast, mean, training
):
    def errors(seed):
        torch.manual_seed(seed)
        pair = Pair(net(nn.SiLU).train(training), images(2, device, dtype) + mean)

        def run(model):
            x = pair.x.to(next(model.parameters()).dtype, memory_format=LAYOUTS[seed % 2])
            with torch.autocast(device.type, autocast, enabled=autocast is not None):
                out = model(x)
            (loss_of(out.double()) * 16).backward()
            return out

        exact, plain, fused = (
            [
                torch.cat([t.detach().double().flatten() for t in kind])
                for kind in results(each, run)
            ]
            for each in (copy.deepcopy(pair.plain).double(), pair.plain, pair.fused)
        )
        return [
            [(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in zip(each, exact, strict=True)]
            for each in (plain, fused)
        ]

    plain, fused = torch.tensor([errors(seed) for seed in range(4)]).mean(0)
    assert (fused <= 2 * plain).all(), fused / plain


def test_a_large_batch_in_bfloat16_keeps_the_small_terms_of_the_gradient():
    """Each is below the last bit of an element. The input's gradient must still sum to 0."""
    pair = Pair(nn.Sequential(nn.Conv2d(2, 8, 1), nn.BatchNorm2d(8)), torch.randn(2, 2, 8, 8))
    x, gradient = torch.randn(16, 2, 256, 256).requires_grad_(), torch.randn(16, 8, 256, 256)
    with torch.autocast("cpu"):
        [found] = torch.autograd.grad(pair.fused(x), x, gradient.bfloat16())
    assert found.sum((0, 2, 3)).norm() < 0.01 * found.norm()


def saved_bytes(model, x):
    """What a forward pass leaves allocated."""
    with torch.profiler.profile(profile_memory=True) as profile:
        out = model(x)
    del out
    events = profile.profiler.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]")


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_reported_bytes_are_the_saved_ones(name, training, backend):
    with torchfast.use_backend(backend):
        pair = Pair(net(ACTIVATIONS[name]).train(training), torch.randn(8, 8, 32, 32))
        saved = saved_bytes(pair.plain, pair.x) - saved_bytes(pair.fused, pair.x)
    assert pair.report.bytes_saved == pytest.approx(saved, rel=0.02) and saved > 0


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(("name", "least"), [("mobilenet_v2", 2.3), ("resnet18", 1.15)])
def test_the_peak_falls_and_the_memory_count_follows(name, least, backend):
    plain = pytest.importorskip("torchvision").models.get_model(name, num_classes=2)
    fused, x = copy.deepcopy(plain), torch.randn(8, 3, 224, 224)
    torchfast.fuse_for_training_(fused, x[:2])

    def peaks(model):
        optimizer = torch.optim.SGD(model.parameters())
        count = torchfast.count_memory(model, x, optimizer=optimizer).peak
        real = steady_peak(lambda: lambda: (model(x).sum().backward(), optimizer.zero_grad()))
        return count - x.nbytes - sum(t.nbytes for t in model.state_dict().values()), real

    with torchfast.use_backend(backend):
        (_, before), (counted, after) = peaks(plain), peaks(fused)
    assert before / after > least and counted == pytest.approx(after, rel=0.1)


def test_the_flop_count_follows():
    pair = Pair(net(nn.SiLU), images(dtype=torch.float32))
    plain, fused = (
        torchfast.count_flops(each, pair.x, backward=True) for each in (pair.plain, pair.fused)
    )
    covariances = 2 * 2 * 4 * 7 * 6 * 4 * 4  # in two blocks, forward and backward
    assert covariances <= (fused.model_flops - plain.model_flops) / 2 <= 1.3 * covariances
    assert not fused.uncounted and fused.elementwise > 0


@pytest.mark.waits
@pytest.mark.parametrize("training", [True, False])
def test_nothing_synchronizes(device, training):
    pair = Pair(net(nn.SiLU).train(training), images(2, device, torch.float32))
    one_pass(pair.fused, pair.x)
    with emulation.no_waits(device):
        assert one_pass(pair.fused, pair.x)[1].shape == pair.x.shape


def test_it_changes_nothing_that_is_saved_and_remove_restores_the_model():
    model, x = net(), images(dtype=torch.float32)
    before, attributes = snapshot(model), [set(vars(module)) for module in model.modules()]
    random_state = torch.get_rng_state()
    torchfast.fuse_for_training_(model, x)
    report = torchfast.fuse_for_training_(model, x)
    assert unchanged(model, before) and torch.equal(torch.get_rng_state(), random_state)
    assert json.loads(json.dumps(report.to_dict()))["layers"][1]["method"] == "covariance"
    assert "4 of 4 BatchNorms are fused" in str(report)
    report.remove()
    assert attributes == [set(vars(module)) for module in model.modules()]


@pytest.mark.slow
def test_a_short_training_reaches_the_same_accuracy():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    x, y = torch.tensor(digits.images).float().unsqueeze(1) / 16, torch.tensor(digits.target)

    def train(is_fused):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1), net(nn.SiLU), nn.Flatten(), nn.Linear(512, 10)
        )
        if is_fused:
            torchfast.fuse_for_training_(model, x[:2])
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for batch in torch.randint(1400, (200, 64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        return (model.eval()(x[1400:]).argmax(1) == y[1400:]).float().mean().item()

    assert (plain := train(False)) > 0.9 and train(True) == pytest.approx(plain, abs=0.01)
