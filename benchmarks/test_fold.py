import onnxruntime
import pytest
import timm
import torch
from torch import nn
from torch.fx.experimental.optimization import fuse
from workloads import build, conv_bn_pairs, race_pairs, with_random_statistics

import torchfast


@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet-50"])
def test_fuse_pairs(race, name):
    race_pairs(race, f"`fuse_pairs_`, {name}", conv_bn_pairs(build(name)), must=2, aim=5)


def test_fuse_pairs_grows_linearly(race):
    pairs = [pair for _ in range(10) for pair in conv_bn_pairs(build("ResNet-50"))]
    race_pairs(race, "`fuse_pairs_`, 10 x ResNet-50", pairs, rounds=7)


def race_fuse_model(race, name, model, x, **options):
    def ours():
        return torchfast.fuse_model(model, x)

    race(f"`fuse_model`, {name}", ours, {"torch.fx `fuse`": lambda: fuse(model)}, **options)


@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet-50"])
def test_fuse_model(race, name):
    race_fuse_model(
        race, name, build(name).eval(), torch.randn(1, 3, 64, 64), must=0.7, aim=1, rounds=15
    )


@pytest.mark.parametrize("layers", [200, 2000])
def test_fuse_model_grows_linearly(race, layers):
    blocks = [
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Tanh()) for _ in range(layers)
    ]
    model = nn.Sequential(*blocks).eval()
    race_fuse_model(race, f"{layers:,} pairs", model, torch.randn(1, 4, 4, 4), rounds=3)


@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet-50"])
@torch.inference_mode()
def test_inference_gain(race, name):
    model, x = build(name).eval(), torch.randn(1, 3, 224, 224)
    fused, _ = torchfast.fuse_model(model, x)
    race(f"folded {name}, one image", lambda: fused(x), {"unfolded": lambda: model(x)}, rounds=25)


BRANCHED = ["mobileone_s0", "repvgg_a0", "fastvit_t8", "repvit_m0_9"]


def branched(name):
    """The model, an image, and the merged model."""
    model = with_random_statistics(timm.create_model(name)).eval()
    x = torch.randn(1, *model.default_cfg["input_size"])
    return model, x, torchfast.fuse_model(model, x, reparameterize=True)[0]


@pytest.mark.parametrize("name", BRANCHED)
def test_reparameterized_inference(race, name):
    model, x, merged = branched(name)
    own = timm.utils.reparameterize_model(model)
    baselines = {"timm's `reparameterize_model`": lambda: own(x)}
    with torch.inference_mode():
        race(f"reparameterized {name}, one image", lambda: merged(x), baselines, must=0.91, aim=1)


# A race of its own, since the unfolded model empties the cache for whichever model runs next.
@pytest.mark.parametrize("name", BRANCHED)
def test_gain_of_reparameterizing(race, name):
    model, x, merged = branched(name)
    with torch.inference_mode():
        race(
            f"reparameterized {name}, one image", lambda: merged(x), {"unfolded": lambda: model(x)}
        )


@pytest.mark.parametrize("name", BRANCHED)
def test_reparameterized_inference_in_onnx_runtime(race, name):
    def session_of(model):
        proto = torch.onnx.export(model, (x,), input_names=["x"], verbose=False).model_proto
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Otherwise the idle session's threads would take a core from the one that is timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
        return lambda: session.run(None, {"x": x.numpy()})

    model, x, merged = branched(name)
    work = f"reparameterized {name} in ONNX Runtime"
    race(work, session_of(merged), {"unfolded, in ONNX Runtime": session_of(model)})


@pytest.mark.parametrize("name", BRANCHED[:2])
@torch.no_grad()
def test_reparameterized_inference_under_inductor(race, name):
    model, x, merged = branched(name)
    torch.compiler.reset()
    with torch._inductor.config.patch(freezing=True):  # without it, Inductor folds nothing
        ours, baseline = (torch.compile(each) for each in (merged, model))
        work = f"reparameterized {name} under `torch.compile`"
        race(work, lambda: ours(x), {"unfolded, compiled with freezing": lambda: baseline(x)})
