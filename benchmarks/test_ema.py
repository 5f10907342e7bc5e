import copy

import pytest
import torch
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from workloads import DECAY, build, floats, foreach_peer, race_update

import torchfast

TARGETS = {"MobileNetV3-small": (1.6, 2.2), "ResNet-50": (1.3, 1.6), "ViT-B/16": (1.3, 1.6)}


def library_peers(model):
    timm_ema = ModelEmaV3(model, DECAY)
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY), use_buffers=True)
    looped = copy.deepcopy(model)

    def loop():
        for average, source in zip(floats(looped), floats(model), strict=True):
            average.lerp_(source, 1 - DECAY)

    return {
        "timm `ModelEmaV3`": lambda: timm_ema.update(model),
        "`AveragedModel`": lambda: averaged.update_parameters(model),
        "`state_dict` loop": loop,
    }


@pytest.mark.parametrize("name", TARGETS)
def test_update(race, name):
    model, (must, aim) = build(name), TARGETS[name]
    rounds = 400 if name == "MobileNetV3-small" else 60
    race_update(race, f"EMA, {name}", model, foreach_peer(model), must=must, aim=aim, rounds=rounds)


@pytest.mark.parametrize("name", TARGETS)
def test_update_beside_libraries(race, name):
    model = build(name)
    race_update(race, f"EMA, {name}", model, library_peers(model), rounds=20)


@pytest.mark.parametrize("name", TARGETS)
def test_update_without_the_extension(race, name):
    model, work = build(name), f"EMA on the torch backend, {name}"
    rounds = 400 if name == "MobileNetV3-small" else 60
    with torchfast.use_backend("torch"):
        race_update(race, work, model, foreach_peer(model), must=0.75, aim=1, rounds=rounds)


def test_update_beside_the_memory_limit(race):
    """No update can be faster than reading both sets of weights, here as two flat tensors."""
    model = build("ResNet-50")
    flat = torch.ones(2 * sum(tensor.numel() for tensor in floats(model)))
    race_update(race, "EMA, ResNet-50", model, {"only reading the same bytes": flat.sum})


@pytest.mark.parametrize("count", [3, 10])
def test_update_grows_linearly(race, count):
    model = nn.ModuleList(build("ResNet-50") for _ in range(count))
    race_update(race, f"EMA, {count} x ResNet-50", model, foreach_peer(model), rounds=15)
