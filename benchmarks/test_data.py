"""One training sample with decoding, on one thread. ADE20K_DIR names a folder of real files."""

import os
import random
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional as F

from torchfast.data import TrainTransform
from torchfast.data.folder import Folder

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # it would ask PyPI for its latest version
FILL, ROUNDS = (123, 116, 103), 10


def torchvision_sample(image_path, mask_path):
    size = [int(512 * random.uniform(0.5, 2))] * 2
    image = F.resize(Image.open(image_path).convert("RGB"), size)
    mask = F.resize(Image.open(mask_path), size, F.InterpolationMode.NEAREST)
    for _ in range(10 if size[0] > 512 else 0):
        window = transforms.RandomCrop.get_params(mask, (512, 512))
        counts = np.array(F.crop(mask, *window).histogram()[1:])
        if counts.max() < 0.75 * counts.sum():
            break
    if size[0] > 512:
        image, mask = F.crop(image, *window), F.crop(mask, *window)
    if random.random() < 0.5:
        image, mask = F.hflip(image), F.hflip(mask)
    steps = [
        (F.adjust_brightness, 1, 32 / 255),
        (F.adjust_saturation, 1, 0.5),
        (F.adjust_hue, 0, 18 / 255),
    ]
    steps.insert(random.choice([1, 3]), (F.adjust_contrast, 1, 0.5))
    for step, centre, reach in steps:
        if random.random() < 0.5:
            image = step(image, centre + random.uniform(-reach, reach))
    pad = [(512 - image.width) // 2] * 2 + [(513 - image.width) // 2] * 2
    return F.pil_to_tensor(F.pad(image, pad, FILL)), F.pil_to_tensor(F.pad(mask, pad, 0))


def albumentations_pipeline():
    """It does less: no antialiasing, no choice of the window, and no checks."""
    import albumentations as A

    still = {"brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}
    reaches = {"brightness": 32 / 255, "contrast": 0.5, "saturation": 0.5, "hue": 18 / 255}
    rest = A.Compose(
        [
            A.HorizontalFlip(),
            *(A.ColorJitter(**still | {name: reach}) for name, reach in reaches.items()),
            A.PadIfNeeded(512, 512, fill=FILL),
        ]
    )
    crop = A.RandomCrop(512, 512)

    def sample(image_path, mask_path):
        size = int(512 * random.uniform(0.5, 2))
        image, mask = cv2.imread(image_path, cv2.IMREAD_COLOR_RGB), cv2.imread(mask_path, 0)
        pair = {"image": cv2.resize(image, (size, size))}
        pair["mask"] = cv2.resize(mask, (size, size), interpolation=cv2.INTER_NEAREST)
        return rest(**crop(**pair) if size > 512 else pair)

    return sample


@pytest.mark.parametrize("baseline", ["torchvision on PIL", "albumentations"])
def test_training_sample(race, baseline):
    root = Path(os.environ.get("ADE20K_DIR", Path(__file__).parents[2] / "shared/ade20k-sample"))
    if not root.is_dir():
        pytest.skip("set ADE20K_DIR to a folder with ADE20K's validation files")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    source, transform = Folder(root, "val"), TrainTransform()
    files = [(source.images[i], source._masks[i]) for i in range(3)] * ROUNDS
    theirs = torchvision_sample if baseline != "albumentations" else albumentations_pipeline()
    race(
        f"{len(files)} ADE20K training samples, one thread",
        lambda: [transform(*source[i % 3]) for i in range(len(files))],
        {baseline: lambda: [theirs(*pair) for pair in files]},
        must=None if baseline == "albumentations" else 3,
        rounds=12,
    )
