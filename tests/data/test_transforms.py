"""Each step against torchvision's. Tolerances are in levels of 255."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pictures import pair
from PIL import Image
from torchvision.transforms import functional as F

from torchfast.data import EvalTransform, TrainTransform, colour
from torchfast.data.geometry import Window, choose_window, labels_in, pixels_in

NOISE = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float))


@given(size=st.integers(2, 300), place=st.tuples(*[st.floats(0, 1)] * 3))
def test_a_window_is_that_of_the_whole_resized_image(size, place):
    (image, mask), side = pair(1, 120, 90), max(1, round(place[0] * size))
    left, top = (int(share * (size - side)) for share in place[1:])
    expected = F.crop(F.resize(image, [size, size]), top, left, side, side)
    assert distance(pixels_in(image, window := Window(size, left, top, side)), expected).max() <= 2
    expected = F.crop(
        F.resize(mask, [size, size], F.InterpolationMode.NEAREST), top, left, side, side
    )
    assert np.array_equal(labels_in(np.asarray(mask), window), expected)


@pytest.mark.parametrize("window", [(0, 0, 40), (3, 9, 30)])
def test_shrinking_is_antialiased(window):
    image, (left, top, side) = Image.fromarray(NOISE), window
    expected = F.crop(F.resize(image, [40, 40]), top, left, side, side)
    assert distance(pixels_in(image, Window(40, *window)), expected).max() <= 2


@pytest.mark.parametrize(
    ("step", "amounts", "largest", "mean"),
    [
        ("brightness", (0.87, 1.13), 1, 0.3),
        ("contrast", (0.5, 1.5), 1, 0.3),
        ("saturation", (0.5, 1.5), 1, 0.3),
        ("hue", (-18 / 255, -0.01, 0, 0.033, 18 / 255), 8, 0.7),  # one of 256 hues is 6 levels
    ],
)
def test_the_colour_steps_match_torchvision_in_floats(step, amounts, largest, mean):
    exact = torch.from_numpy(NOISE).permute(2, 0, 1).double() / 255
    for amount in amounts:
        expected = getattr(F, f"adjust_{step}")(exact, amount).permute(1, 2, 0).numpy() * 255
        getattr(colour, f"{step}_")(found := NOISE.copy(), amount)
        error = distance(found, expected)
        assert error.max() <= largest and error.mean() <= mean


def test_the_colour_steps_come_in_their_order_and_ranges():
    random = np.random.default_rng(0)
    draws = [TrainTransform(jitter=1)._colour_steps(random) for _ in range(500)]
    assert {" ".join(step.__name__[:-1] for step, _ in steps) for steps in draws} == {
        "brightness contrast saturation hue",
        "brightness saturation hue contrast",
    }
    reaches = {
        colour.brightness_: (1, 32 / 255),
        colour.contrast_: (1, 0.5),
        colour.saturation_: (1, 0.5),
        colour.hue_: (0, 18 / 255),
    }
    for step, (centre, reach) in reaches.items():
        amounts = [(dict(steps)[step] - centre) / reach for steps in draws]
        assert -1 <= min(amounts) < -0.97 and 0.97 < max(amounts) <= 1
    assert 1.85 < np.mean([len(TrainTransform()._colour_steps(random)) for _ in range(500)]) < 2.15


def test_the_first_window_in_which_no_class_dominates_is_taken():
    labels = np.zeros((12, 12), np.uint8)
    labels[0, :6] = 1, 1, 1, 2, 2, 0  # windows at 0, 1 and 3 hold 75%, 50% and 100% of one class
    random = mock.Mock(integers=lambda *a, **k: np.array([[8, 8], [0, 0], [3, 0], [1, 0], [2, 0]]))
    assert choose_window(labels, 12, 4, random)[0] == (12, 1, 0, 4)
    assert choose_window(labels * 0, 12, 4, random)[0] == (12, 2, 0, 4)


@pytest.mark.parametrize("flip", [0, 1])
def test_a_small_image_is_flipped_and_centred(flip):
    image, mask = pair()
    sizes = {"base_size": 42, "min_resize_scale": 0.5, "max_resize_scale": 0.5, "final_size": 32}
    found = TrainTransform(**sizes, flip=flip, jitter=0)(image, mask)
    steps = (
        (image, F.InterpolationMode.BILINEAR, (123, 116, 103)),
        (mask, F.InterpolationMode.NEAREST, 0),
    )
    for result, (picture, mode, fill) in zip(found, steps, strict=True):
        resized = F.resize(picture, [21, 21], mode)
        expected = F.pil_to_tensor(F.pad(F.hflip(resized) if flip else resized, [5, 5, 6, 6], fill))
        assert distance(result, expected).max() <= (2 if picture is image else 0)


@given(seed=st.integers(0, 1000))
def test_the_mask_stays_on_its_image(seed):
    mask = pair(seed)[1]
    transform = TrainTransform(base_size=96, final_size=96, jitter=0)
    image, labels = transform(mask.convert("RGB"), mask, np.random.default_rng(seed))
    assert image.shape == (3, 96, 96) and labels.dtype == torch.uint8
    assert (distance(image[0], labels) <= 1)[labels > 0].mean() > 0.75


def test_arrays_and_tensors_are_taken_too():
    (image, mask), transform = pair(), EvalTransform(32)
    expected = transform(image, mask)
    torch.testing.assert_close(transform(np.array(image), np.array(mask)), expected)
    torch.testing.assert_close(
        transform(F.pil_to_tensor(image), F.pil_to_tensor(mask).long()), expected
    )
    assert transform(image)[1] is None
    with pytest.raises(ValueError, match="must be uint8"):
        transform(torch.rand(3, 4, 4))
    with pytest.raises(ValueError, match="label -1"):
        transform(image, torch.full((44, 60), -1))
