"""A picture of what a loader yields."""

import colorsys
import math

import torch
from torch import Tensor

from torchfast.common import _files
from torchfast.data import ade20k
from torchfast.data.images import Image

_GOLDEN, _GAP = 0.618034, 4


def write_preview(images: Tensor, masks: Tensor | None, path: _files.PathLike) -> None:
    """Writes a normalised batch as a PNG grid. Labels above 0 are tinted and outlined in white."""
    pixels = images.permute(0, 2, 3, 1) * torch.tensor(ade20k.DEVIATION) + torch.tensor(ade20k.MEAN)
    if masks is not None:
        hues = [label * _GOLDEN % 1 for label in range(ade20k.CLASSES + 1)]
        tints = 255 * torch.tensor([colorsys.hsv_to_rgb(hue, 0.9, 1) for hue in hues])
        pixels = pixels.lerp(tints[masks], 0.35 * (masks > 0).unsqueeze(-1))
        pixels[:, 1:][masks.diff(dim=1) != 0] = 255
        pixels[:, :, 1:][masks.diff(dim=2) != 0] = 255
    step, columns = images.shape[-1] + _GAP, math.ceil(math.sqrt(len(images)))
    size = columns * step - _GAP, math.ceil(len(images) / columns) * step - _GAP
    grid = Image.new("RGB", size, "white")
    for index, tile in enumerate(pixels.round().clamp(0, 255).byte().numpy()):
        grid.paste(Image.fromarray(tile), (index % columns * step, index // columns * step))
    with _files.replacing(path) as file:
        grid.save(file, "PNG")
