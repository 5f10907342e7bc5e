import conv_training
import muon_steps
import pytest
import torch
from steps import race_16_bit_step, race_step
from torch import nn
from workloads import DECAY, build, conv_bn_pairs, floats, foreach_baseline, race_pairs, race_update

import torchfast

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def billion():
    return nn.ModuleList(nn.Linear(4096, 4096, device="cuda") for _ in range(60))


@pytest.mark.parametrize("name", ["ViT-B/16", "1B parameters"])
def test_update_reaches_the_copy_bandwidth(race, name):
    model = billion() if name == "1B parameters" else build(name).cuda()
    source = torch.ones(sum(tensor.numel() for tensor in floats(model)) * 3 // 2, device="cuda")
    target = source.clone()
    baselines = {
        "`copy_` of as many bytes": lambda: target.copy_(source),
        **foreach_baseline(model),
    }
    race_update(race, f"EMA, {name}", model, baselines, must=0.9)


@pytest.mark.parametrize(("name", "must"), [("MobileNetV3-small", 3), ("ResNet-50", 1.5)])
def test_update(race, name, must):
    model = build(name).cuda()
    race_update(race, f"EMA, {name}", model, foreach_baseline(model), must=must, rounds=300)


def test_fuse_pairs(race):
    race_pairs(race, "`fuse_pairs_`, ResNet-50", conv_bn_pairs(build("ResNet-50").cuda()), must=10)


def test_offload(race):
    """Eager steps of 4,096 tokens. Several run in a row, since each hides the last one's update."""
    layers = (nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True) for _ in range(14))
    model, tokens = nn.Sequential(*layers).cuda(), torch.randn(4, 1024, 2048, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    ema = torchfast.ModelEMA(model, DECAY, tau=0, device="cpu")

    def steps():
        for _ in range(8):
            optimizer.zero_grad()
            model(tokens).square().mean().backward()
            optimizer.step()

    def steps_with_the_ema():
        ema.attach(optimizer)
        steps()
        ema.detach()

    work = "8 steps of a transformer of 705M, EMA on the CPU"
    race(work, steps_with_the_ema, {"without an EMA": steps}, must=0.91, rounds=2)


@pytest.mark.parametrize(
    ("name", "must", "aim"), [("ResNet-50", 5, 10), ("1B parameters", 1.4, 1.55)]
)
def test_step(race, name, must, aim):
    make = billion if name == "1B parameters" else lambda: build(name).cuda()
    race_step(race, f"AdamW step, {name}", make, must=must, aim=aim, rounds=50)


def test_packed_step(race):
    race_16_bit_step(race, "1B parameters", billion, "packed", must=2.2, aim=2.8, rounds=50)


@pytest.mark.parametrize("name", ["GPT-2 small", "ResNet-50"])
def test_muon_step(race, name):
    ours, theirs = (muon_steps.weights_of(name, "cuda") for _ in range(2))
    baselines = {muon_steps.TORCHS: muon_steps.torch_step(theirs)}
    race(f"Muon step, {name}", muon_steps.our_step(ours), baselines, must=1.5, aim=2.5)


@pytest.mark.parametrize("variant", ["bfloat16 autocast", "contiguous"])
@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet-50", "ResNet-50, frozen statistics"])
def test_training_beside_cudnn(race, name, variant):
    plain, fused = conv_training.pair(name, variant, "cuda", (128, 3, 224, 224))
    work = f"`fuse_for_training_`, {name}, 128 x 224 x 224, {variant}"
    race(work, fused, {"the plain model, on cuDNN": plain}, must=1, rounds=10)
