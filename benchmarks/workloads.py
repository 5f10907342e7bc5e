"""The models that the benchmarks use."""

import itertools

import torch
import torchvision
from torch import nn

MODELS = {
    "MobileNetV3-small": "mobilenet_v3_small",
    "MobileNetV2": "mobilenet_v2",
    "ResNet-50": "resnet50",
    "ViT-B/16": "vit_b_16",
}


def build(name):
    """With random statistics, so that about half of all fold scales exceed 1 and need checking."""
    model = torchvision.models.get_model(MODELS[name])
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    return model


def floats(model):
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


@torch.no_grad()
def drift(model):
    """Moves the weights away from averages that were copied from them."""
    for tensor in floats(model):
        tensor.mul_(1.01)


def conv_bn_pairs(model):
    return [
        (conv, bn)
        for conv, bn in itertools.pairwise(model.modules())
        if isinstance(conv, nn.Conv2d) and isinstance(bn, nn.BatchNorm2d)
    ]
