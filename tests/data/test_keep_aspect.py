"""Validation by the published protocol."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from torchfast.data import ADE20kConfig

Image = pytest.importorskip("PIL.Image")


@pytest.mark.parametrize(
    ("size", "resized"), [((50, 75), (32, 48)), ((21, 16), (42, 32)), ((10, 200), (6, 128))]
)
def test_images_keep_their_aspect_and_masks_their_size(tmp_path, size, resized):
    random = np.random.default_rng(0)
    photo = random.integers(256, size=(*size, 3), dtype=np.uint8)
    labels = random.integers(151, size=size, dtype=np.uint8)
    for folder, array in (("images", photo), ("annotations", labels)):
        (tmp_path / folder / "validation").mkdir(parents=True)
        Image.fromarray(array).save(tmp_path / folder / "validation/a.png")
    config = ADE20kConfig(datadir=str(tmp_path), split="val", final_size=32, keep_aspect=True)
    [(images, masks)] = config.loader(1)
    assert torch.equal(masks[0], torch.from_numpy(labels).long() - 1)
    expected = F.interpolate(
        torch.from_numpy(photo).permute(2, 0, 1)[None] / 255, resized, mode="bilinear"
    )
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    torch.testing.assert_close(images * deviation + mean, expected, atol=1.5 / 255, rtol=0)
    with pytest.raises(ValueError, match="batch_size must be 1"):
        config.loader(2)
