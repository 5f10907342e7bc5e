import copy

import pytest
import torch
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from workloads import DECAY, build, drift, floats, foreach_baseline, race_update

import torchfast

TARGETS = {"MobileNetV3-small": (1.6, 2.2), "ResNet-50": (1.3, 1.6), "ViT-B/16": (1.3, 1.6)}
NEAR_READING = 0.8  # at most 25% longer


def library_baselines(model):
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
    race_update(
        race, f"EMA, {name}", model, foreach_baseline(model), must=must, aim=aim, rounds=rounds
    )


@pytest.mark.parametrize("name", TARGETS)
def test_update_beside_libraries(race, name):
    model = build(name)
    race_update(race, f"EMA, {name}", model, library_baselines(model), rounds=20)


@pytest.mark.parametrize(
    ("name", "must", "aim"),
    [("MobileNetV3-small", 0.6, 0.8), ("ResNet-50", 0.85, 1), ("ViT-B/16", 0.85, 1)],
)
def test_update_without_the_extension(race, name, must, aim):
    model, work = build(name), f"EMA on the torch backend, {name}"
    rounds = 400 if name == "MobileNetV3-small" else 60
    with torchfast.use_backend("torch"):
        race_update(race, work, model, foreach_baseline(model), must=must, aim=aim, rounds=rounds)


def reading(nbytes):
    """No update can be faster than reading its weights and averages, here as one flat tensor."""
    return {"only reading the same bytes": torch.ones(nbytes // 4).sum}


@pytest.mark.parametrize("name", ["ResNet-50", "ViT-B/16"])
def test_update_beside_the_memory_limit(race, name):
    model = build(name)
    baselines = reading(2 * sum(tensor.nbytes for tensor in floats(model)))
    race_update(race, f"EMA, {name}", model, baselines, must=NEAR_READING)


@pytest.mark.parametrize("count", [3, 10])
def test_update_grows_linearly(race, count):
    model = nn.ModuleList(build("ResNet-50") for _ in range(count))
    race_update(race, f"EMA, {count} x ResNet-50", model, foreach_baseline(model), rounds=15)


def test_two_averages(race):
    model = build("ResNet-50")
    lerps = [*foreach_baseline(model).values(), *foreach_baseline(model).values()]
    ema = torchfast.ModelEMA(model, [DECAY, 0.99], tau=0)
    baselines = {"`_foreach_lerp_` twice": lambda: [lerp() for lerp in lerps]}
    drift(model)
    moved = 5 * sum(tensor.nbytes for tensor in floats(model))
    race(
        "two averages, ResNet-50",
        ema.update,
        baselines | reading(moved * 3 // 5),
        must=NEAR_READING,
        moved=moved,
    )


def test_bfloat16_into_float32(race):
    model = build("ResNet-50").bfloat16()
    sources = floats(model)
    averages, wide = ([tensor.float() for tensor in sources] for _ in range(2))
    ema = torchfast.ModelEMA(model, DECAY, tau=0)
    drift(model)

    def widen_each():
        for average, source in zip(averages, sources, strict=True):
            average.lerp_(source.float(), 1 - DECAY)

    def widen_all():
        torch._foreach_copy_(wide, sources)
        torch._foreach_lerp_(averages, wide, 1 - DECAY)

    def scale_and_add():
        torch._foreach_mul_(averages, DECAY)
        torch._foreach_add_(averages, sources, alpha=1 - DECAY)

    forms = {
        "`lerp_` of `.float()`": widen_each,
        "`_foreach_copy_`, `lerp_`": widen_all,
        "`_foreach_mul_`, `add_`": scale_and_add,
    }
    moved = 5 * sum(tensor.nbytes for tensor in sources)
    race(
        "bfloat16 into float32, ResNet-50",
        ema.update,
        forms | reading(moved * 3 // 5),
        must=NEAR_READING,
        moved=moved,
    )


def test_stochastic_rounding(race):
    model = build("ResNet-50").bfloat16()
    timm_ema = ModelEmaV3(model, DECAY, dtype=torch.bfloat16, stochastic_rounding=True)
    ema = torchfast.ModelEMA(model, DECAY, tau=0, dtype=torch.bfloat16)
    drift(model)
    baselines = {"timm `ModelEmaV3`": lambda: timm_ema.update(model)}
    race("stochastic rounding, ResNet-50", ema.update, baselines, must=4, rounds=20)


@pytest.mark.parametrize("batch", [2, 16])
def test_training_step(race, batch):
    model, images = build("ResNet-50"), torch.randn(batch, 3, 112, 112)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9, fused=True)
    ema = torchfast.ModelEMA(model, DECAY, tau=0)

    def step():
        optimizer.zero_grad()
        model(images).mean().backward()
        optimizer.step()

    work = f"EMA, beside a ResNet-50 training step of {batch} x 112 x 112"
    race(work, ema.update, {"the step": step}, rounds=8, share=True)
