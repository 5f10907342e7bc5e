import pytest
import torch
from torch.nn.utils.fusion import fuse_conv_bn_weights
from workloads import build, conv_bn_pairs

import torchfast


def race_pairs(race, work, pairs, **options):
    originals = [conv.weight.detach().clone() for conv, _ in pairs]

    @torch.no_grad()
    def unfold():
        for (conv, _), original in zip(pairs, originals, strict=True):
            conv.weight.copy_(original)
            conv.bias = None

    @torch.no_grad()
    def loop():
        for conv, bn in pairs:
            statistics = bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)

    peers = {"`fuse_conv_bn_weights` loop": loop}
    race(work, lambda: torchfast.fuse_pairs_(pairs), peers, prepare=unfold, **options)


@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet-50"])
def test_fuse_pairs(race, name):
    race_pairs(race, f"`fuse_pairs_`, {name}", conv_bn_pairs(build(name)), must=2, aim=5)


def test_fuse_pairs_grows_linearly(race):
    pairs = [pair for _ in range(10) for pair in conv_bn_pairs(build("ResNet-50"))]
    race_pairs(race, "`fuse_pairs_`, 10 x ResNet-50", pairs, rounds=7)
