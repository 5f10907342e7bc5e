"""Whole training steps: both passes, clipping, AdamW and an EMA, with all that torchfast has."""

import pytest
import torch
from allocator import steady_peak
from conv_training import both_passes, build
from steps import our_step, torch_step

import torchfast

BASELINE = "plain model, clip, fused step, `_foreach_lerp_`"


def training(name, is_ours):
    if name == "ViT-Ti":
        model = pytest.importorskip("timm").create_model("vit_tiny_patch16_224")
    else:
        model = build(name).to(memory_format=torch.channels_last)
    images = torch.randn(16, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    if is_ours:
        torchfast.fuse_for_training_(model, images[:2])
    step = our_step(model) if is_ours else torch_step(model)
    return lambda: (both_passes(model, images), step())


@pytest.mark.parametrize(
    "name", ["MobileNetV2", "EfficientNet-B0", "yolo11n", "ResNet-50", "ViT-Ti"]
)
def test_a_whole_step(race, benchmark, name):
    ours, theirs = (steady_peak(lambda each=each: training(name, each)) for each in (True, False))
    work = f"whole training step, {name}, 16 x 224 x 224"
    race(work, training(name, True), {BASELINE: training(name, False)}, rounds=15)
    benchmark.extra_info["less_memory"] = theirs / ours
