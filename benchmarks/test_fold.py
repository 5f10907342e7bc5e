import pytest
import torch
from torch import nn
from torch.fx.experimental.optimization import fuse
from workloads import build, conv_bn_pairs, race_pairs

import torchfast


@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet-50"])
def test_fuse_pairs(race, name):
    race_pairs(race, f"`fuse_pairs_`, {name}", conv_bn_pairs(build(name)), must=2, aim=5)


def test_fuse_pairs_grows_linearly(race):
    pairs = [pair for _ in range(10) for pair in conv_bn_pairs(build("ResNet-50"))]
    race_pairs(race, "`fuse_pairs_`, 10 x ResNet-50", pairs, rounds=7)


def race_fuse_model(race, name, model, x, **options):
    def ours():
        return torchfast.fuse_model(model, x, verify=False)

    race(f"`fuse_model`, {name}", ours, {"torch.fx `fuse`": lambda: fuse(model)}, **options)


@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet-50"])
def test_fuse_model(race, name):
    race_fuse_model(
        race, name, build(name).eval(), torch.randn(1, 3, 64, 64), must=1, aim=2, rounds=11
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
