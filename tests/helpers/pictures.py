"""Generated stand-ins for ADE20K's files."""

import numpy as np
from PIL import Image


def pair(seed=0, width=60, height=44):
    random = np.random.default_rng(seed)
    image = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
    mask = Image.fromarray(random.integers(0, 151, (3, 4), np.uint8))
    return image.resize((width, height)), mask.resize((width, height), Image.Resampling.NEAREST)


def write(root, folder, count):
    """The mask of sample i is i + 1 everywhere, but in a training folder."""
    for kind in ("images", "annotations"):
        (root / kind / folder).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image, mask = pair(index)
        image.save(root / f"images/{folder}/{index:02}.jpg")
        if not folder.startswith("test"):
            mask = mask if folder.startswith("train") else Image.new("L", mask.size, index + 1)
            mask.save(root / f"annotations/{folder}/{index:02}.png")
    return root
