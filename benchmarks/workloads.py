"""The models and races that the CPU and GPU benchmarks share."""

import itertools

import torch
import torchvision
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

import torchfast

DECAY = 0.999
MODELS = {
    "MobileNetV3-small": "mobilenet_v3_small",
    "MobileNetV2": "mobilenet_v2",
    "ResNet-50": "resnet50",
    "ViT-B/16": "vit_b_16",
}


def build(name):
    return with_random_statistics(torchvision.models.get_model(MODELS[name]))


def with_random_statistics(model):
    """About half of all fold scales then exceed 1, and need checking."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    return model


def with_one_element_tensors(model):
    """The same tree with nothing to compute, so that a call costs only its CPU overhead."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = tensor.new_ones([1] * tensor.ndim)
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


def foreach_baseline(model):
    sources = floats(model)
    averages = [tensor.clone() for tensor in sources]
    return {"`_foreach_lerp_`": lambda: torch._foreach_lerp_(averages, sources, 1 - DECAY)}


def race_update(race, work, model, baselines, **options):
    ema = torchfast.ModelEMA(model, DECAY, tau=0)
    drift(model)
    race(work, ema.update, baselines, moved=3 * sum(t.nbytes for t in floats(model)), **options)


def race_pairs(race, work, pairs, **options):
    originals = [conv.weight.detach().clone() for conv, _ in pairs]

    @torch.no_grad()
    def unfold():
        for (conv, _), original in zip(pairs, originals, strict=True):
            conv.weight.copy_(original)
            conv.bias = None

    _race_folds(race, work, pairs, prepare=unfold, **options)


def race_fresh_pairs(race, work, count, **options):
    """Pairs with one-element tensors. No call meets a module that an earlier one has seen."""
    pairs = []

    def renew():
        pairs[:] = [(nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1)) for _ in range(count)]

    _race_folds(race, work, pairs, prepare=renew, **options)


def _race_folds(race, work, pairs, **options):
    @torch.no_grad()
    def loop():
        for conv, bn in pairs:
            statistics = bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)

    baselines = {"`fuse_conv_bn_weights` loop": loop}
    race(work, lambda: torchfast.fuse_pairs_(pairs), baselines, **options)
