"""`model_info`, a summary of an image model's size and cost."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common import _checks, _text
from torchfast.common._contents import require_initialised
from torchfast.common._copying import without_sharding
from torchfast.common._running import state_restored
from torchfast.common._wrappers import named_modules, unwrap
from torchfast.flops.count import count_flops


@dataclass(frozen=True)
class ParameterInfo:
    """One parameter's name and shape, and the mean and standard deviation of its values."""

    name: str
    trainable: bool
    shape: tuple[int, ...]
    mean: float | None  # None for an empty, meta or complex parameter
    std: float | None


@dataclass(frozen=True)
class ModelInfo:
    """The result of `model_info`. It prints as one line, followed by any table of parameters."""

    name: str
    layers: int  # modules without children
    params: int
    trainable: int
    imgsz: tuple[int, ...]
    gflops: float | None  # None if the model does not take one such image; `error` says why
    error: str | None
    parameters: tuple[ParameterInfo, ...]  # empty unless verbose=True

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as plain values that can be written as JSON."""
        return asdict(self)

    def __str__(self) -> str:
        size = "x".join(map(str, self.imgsz))
        cost = (
            f"no GFLOPs at {size} ({self.error})"
            if self.error
            else f"{self.gflops:.3g} GFLOPs at {size}"
        )
        counts = f"{self.layers} layers, {self.params:,} parameters, {self.trainable:,} trainable"
        line = f"{self.name}: {counts}, {cost}"
        if not self.parameters:
            return line
        rows = [list(vars(parameter).values()) for parameter in self.parameters]
        return _text.table(("Parameter", "Trainable", "Shape", "Mean", "Deviation"), rows, line)


def model_info(
    model: nn.Module, verbose: bool = False, imgsz: int | Sequence[int] = 640
) -> ModelInfo:
    """Counts a model's layers and parameters, and the GFLOPs of one image in eval mode.

        print(model_info(model, imgsz=(480, 640)))

    Args:
        model: The model, with or without wrappers. It is left unchanged. Its layers are the
            modules without children.
        verbose: Also list each parameter with its shape, mean and standard deviation.
        imgsz: The side of a square image, or (height, width).

    Returns:
        A `ModelInfo`. If the model cannot take such an image, `gflops` is None and `error` says
        why.
    """
    model = unwrap(model)
    shapes = without_sharding(model)
    require_initialised(model)
    sizes = imgsz if isinstance(imgsz, Sequence) else (imgsz, imgsz)
    size = tuple(_checks.integer("imgsz", n, 1) for n in sizes)
    gflops, error = None, None
    for image in _images_for(shapes, size):
        try:
            with state_restored(shapes, Tensor.detach):
                shapes.eval()
                gflops, error = count_flops(shapes, image).flops / 1e9, None
            break
        except Exception as failure:  # the model takes no images, or none of this size
            error = error or _text.brief(failure)
    parameters = dict(model.named_parameters())
    return ModelInfo(
        name=type(model).__name__,
        layers=sum(not module._modules for module in named_modules(model)),
        params=sum(p.numel() for p in parameters.values()),
        trainable=sum(p.numel() for p in parameters.values() if p.requires_grad),
        imgsz=size,
        gflops=gflops,
        error=error,
        parameters=tuple(_describe(*item) for item in parameters.items()) if verbose else (),
    )


def _images_for(model: nn.Module, size: tuple[int, ...]) -> list[Tensor]:
    first = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
    like = next((first or model).parameters(), torch.empty(0))
    guesses = dict.fromkeys([first.in_channels if first else 3, 3])  # for space-to-depth stems
    return [like.new_zeros(()).expand(1, channels, *size) for channels in guesses]


def _describe(name: str, parameter: Tensor) -> ParameterInfo:
    mean = std = None
    if parameter.numel() and not parameter.is_meta and not parameter.is_complex():
        std, mean = map(float, torch.std_mean(parameter.detach().float(), correction=0))
    return ParameterInfo(name, parameter.requires_grad, tuple(parameter.shape), mean, std)
