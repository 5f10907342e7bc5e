"""What a GPU user pays: real module trees whose tensors have one element each."""

import pytest
import torch
from workloads import (
    DECAY,
    build,
    conv_bn_pairs,
    floats,
    foreach_baseline,
    race_fresh_pairs,
    with_one_element_tensors,
)

import torchfast

each_tree = pytest.mark.parametrize("name", ["MobileNetV3-small", "ResNet-50"])


@each_tree
def test_update(race, name):
    model = with_one_element_tensors(build(name))
    ema, work = torchfast.ModelEMA(model), f"CPU overhead of `update`, {name}"
    race(work, ema.update, foreach_baseline(model), must=2, aim=3, rounds=2000)


@each_tree
def test_update_of_lists(race, name):
    model = with_one_element_tensors(build(name))
    sources = floats(model)
    averages = [tensor.clone() for tensor in sources]
    race(
        f"CPU overhead of `ema_update_`, {name}",
        lambda: torchfast.ema_update_(averages, sources, DECAY),
        foreach_baseline(model),
        must=1,
        aim=2,
        rounds=2000,
    )


def test_update_after_a_buffer_was_reassigned(race):
    """As DINO's centre and the codebooks of vector quantisers are, at every step."""
    steady, changing = (with_one_element_tensors(build("MobileNetV3-small")) for _ in range(2))
    for model in (steady, changing):
        model.register_buffer("centre", torch.zeros(1))
    race(
        "CPU overhead of `update` after a buffer was reassigned",
        torchfast.ModelEMA(changing).update,
        {"a steady `update`": torchfast.ModelEMA(steady).update},
        prepare=lambda: setattr(changing, "centre", changing.centre + 1),
        must=0.3334,
        rounds=2000,
    )


def test_fuse_pairs(race):
    count = len(conv_bn_pairs(build("ResNet-50")))
    race_fresh_pairs(race, "CPU overhead of `fuse_pairs_`, ResNet-50", count, must=4, rounds=200)
