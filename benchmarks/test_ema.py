import copy

import pytest
import torch
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from workloads import build, drift, floats

import torchfast

DECAY = 0.999
TARGETS = {"MobileNetV3-small": (1.6, 2.2), "ResNet-50": (1.3, 1.6), "ViT-B/16": (1.3, 1.6)}


def foreach_peer(model):
    sources = floats(model)
    averages = [tensor.clone() for tensor in sources]
    return {"`_foreach_lerp_`": lambda: torch._foreach_lerp_(averages, sources, 1 - DECAY)}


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


def race_update(race, work, model, peers, **options):
    ema = torchfast.ModelEMA(model, DECAY, tau=0)
    drift(model)
    race(work, ema.update, peers, moved=3 * sum(t.nbytes for t in floats(model)), **options)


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


@pytest.mark.parametrize("count", [3, 10])
def test_update_grows_linearly(race, count):
    model = nn.ModuleList(build("ResNet-50") for _ in range(count))
    race_update(race, f"EMA, {count} x ResNet-50", model, foreach_peer(model), rounds=15)
