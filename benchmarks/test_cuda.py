import pytest
import torch
from torch import nn
from workloads import build, conv_bn_pairs, floats, foreach_peer, race_pairs, race_update

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def billion():
    return nn.ModuleList(nn.Linear(4096, 4096, device="cuda") for _ in range(60))


@pytest.mark.parametrize("name", ["ViT-B/16", "1B parameters"])
def test_update_reaches_the_copy_bandwidth(race, name):
    model = billion() if name == "1B parameters" else build(name).cuda()
    source = torch.ones(sum(tensor.numel() for tensor in floats(model)) * 3 // 2, device="cuda")
    target = source.clone()
    peers = {"`copy_` of as many bytes": lambda: target.copy_(source), **foreach_peer(model)}
    race_update(race, f"EMA, {name}", model, peers, must=0.9)


@pytest.mark.parametrize(("name", "must"), [("MobileNetV3-small", 3), ("ResNet-50", 1.5)])
def test_update(race, name, must):
    model = build(name).cuda()
    race_update(race, f"EMA, {name}", model, foreach_peer(model), must=must, rounds=300)


def test_fuse_pairs(race):
    race_pairs(race, "`fuse_pairs_`, ResNet-50", conv_bn_pairs(build("ResNet-50").cuda()), must=10)
