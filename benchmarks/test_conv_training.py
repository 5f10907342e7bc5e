"""`fuse_for_training_`. conv_training.py prints its memory, and its other conditions."""

import pytest
from conv_training import MODELS, pair, with_tiny_tensors


@pytest.mark.parametrize("name", MODELS)
def test_forward_and_backward(race, name):
    (plain, fused), (must, aim) = pair(name), MODELS[name][2]
    work = f"`fuse_for_training_`, {name}, 16 x 224 x 224"
    race(work, fused, {"the plain model": plain}, must=must, aim=aim, rounds=15)


@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet-50", "ResNet-50, frozen statistics"])
def test_host_time(race, name):
    plain, fused = with_tiny_tensors(name)
    work = f"CPU overhead under `fuse_for_training_`, {name}"
    race(work, fused, {"the plain model": plain}, must=0.6667, aim=1, rounds=50)
