"""Prints what `fuse_for_training_` gains in memory and time, for a forward and a backward pass.

    python benchmarks/conv_training.py [--variants NAME...] [--models NAME...]

Each cell is how many times less peak memory, and how many times faster, than the plain model under
the same conditions. The memory is all that the passes allocate, the gradients included.
"""

import argparse
import copy
import os
import statistics
import time
from functools import partial

import torch
import torchvision
from allocator import steady_peak
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from workloads import with_random_statistics

import torchfast

# The names in torchvision, and the least and the hoped-for gains in memory and in speed.
MODELS = {
    "yolo11n": (None, (1.7, 2.3), (1, 1.15)),
    "MobileNetV2": ("mobilenet_v2", (2.5, 3.2), (1.25, 1.6)),
    "EfficientNet-B0": ("efficientnet_b0", (2.1, 2.8), (1.15, 1.4)),
    "ResNet-50": ("resnet50", (1.5, 2), (0.97, 1.1)),
    "ResNet-50, frozen statistics": ("resnet50", (1.7, 2), (1.15, 1.3)),
}
VARIANTS = "float32", "bfloat16 autocast", "contiguous", "checkpointing", "torch.compile"
_BLOCKS = "Bottleneck", "InvertedResidual", "MBConv", "C3k2", "C2PSA", "SPPF"


def build(name):
    if name == "yolo11n":
        os.environ["YOLO_OFFLINE"] = "true"
        from ultralytics.nn.tasks import DetectionModel

        model = copy.deepcopy(DetectionModel("yolo11n.yaml", verbose=False))
    else:
        model = torchvision.models.get_model(MODELS[name][0])
    for module in with_random_statistics(model).modules():
        is_frozen = "frozen" in name and isinstance(module, nn.BatchNorm2d)
        is_random = isinstance(module, nn.Dropout | torchvision.ops.StochasticDepth)
        module.training = not (is_frozen or is_random)
    return model


def checkpoint_blocks_(module):
    if type(module).__name__ in _BLOCKS:
        module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    else:
        for child in module.children():
            checkpoint_blocks_(child)


def both_passes(model, images, autocast=False):
    model.zero_grad()
    with torch.autocast(images.device.type, torch.bfloat16, enabled=autocast):
        outputs = [each for each in tree_leaves(model(images)) if torch.is_tensor(each)]
    sum(each.float().square().mean() for each in outputs).backward()


def pair(name, variant="float32", device="cpu", size=(16, 3, 224, 224)):
    """The plain model's passes, and the fused one's. The last two variants are other remedies."""
    layout = torch.contiguous_format if variant == "contiguous" else torch.channels_last
    images = torch.randn(size, device=device).contiguous(memory_format=layout)
    plain = build(name).to(device, memory_format=layout)
    other = copy.deepcopy(plain)
    if variant == "checkpointing":
        checkpoint_blocks_(other)
    elif variant == "torch.compile":
        other = torch.compile(other)
    else:
        torchfast.fuse_for_training_(other, images[:2])
    return [partial(both_passes, each, images, "autocast" in variant) for each in (plain, other)]


def with_tiny_tensors(name):
    """The same modules with nothing to compute, so that a pass costs only its CPU overhead."""
    if name == "MobileNetV2":
        plain = torchvision.models.mobilenet_v2(num_classes=1, width_mult=0.01)
    else:
        import timm

        plain = timm.create_model("resnet50", num_classes=1, channels=(2,) * 4, stem_width=2)
    other, images = copy.deepcopy(plain.train("frozen" not in name)), torch.randn(2, 3, 32, 32)
    torchfast.fuse_for_training_(other, images)
    return [partial(both_passes, each, images) for each in (plain, other)]


def peak(passes):
    passes.args[0].zero_grad()
    return steady_peak(lambda: lambda: (passes(), passes.args[0].zero_grad()))


def gains(name, variant, rounds):
    both = pair(name, variant)
    times = [[], []]
    for _ in range(rounds + 1):
        for passes, found in zip(both, times, strict=True):
            start = time.perf_counter()
            passes()
            found.append(time.perf_counter() - start)
    plain, other = (statistics.median(each[1:]) for each in times)
    return peak(both[0]) / peak(both[1]), plain / other


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--variants", nargs="+", default=VARIANTS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(2)
    print(
        "| Model |", " | ".join(options.variants), "|\n| --- |", "---: | " * len(options.variants)
    )
    for name in options.models:
        cells = (gains(name, variant, options.rounds) for variant in options.variants)
        print(f"| {name} |", " | ".join(f"{m:.2f}; {s:.2f}" for m, s in cells), "|", flush=True)
