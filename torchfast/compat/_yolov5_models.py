"""The functions of the YOLOv5 adapter that inspect or edit a model, or rescale its input."""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import torchfast
from torchfast import loop
from torchfast.common import _text
from torchfast.common._contents import public_attributes
from torchfast.compat._yolov5_log import show
from torchfast.flops.info import ModelInfo


def model_info(
    model: nn.Module,
    verbose: bool = False,
    imgsz: int | Sequence[int] = 640,
    *,
    detailed: bool | None = None,
) -> tuple[int, int, int, float]:
    """Runs `torchfast.model_info`, and logs the summary.

        layers, parameters, trainable, gflops = model_info(model, imgsz=320)

    Args:
        model: The model, with or without wrappers.
        verbose: Also log a table of the parameters. This is the option's name in 7.0.
        imgsz: The side of a square image, or (height, width).
        detailed: The name of `verbose` on master. If given, it overrides `verbose`.

    Returns:
        The numbers of layers, parameters and trainable parameters, and the GFLOPs of one image,
        which are 0 if the model cannot take the image.
    """
    model = loop.unwrap(model)
    info = torchfast.model_info(model, verbose if detailed is None else detailed, imgsz)
    if info.parameters:
        show(_parameter_table(model, info))
    size = "x".join(map(str, info.imgsz))
    cost = f"no GFLOPs at {size} ({info.error})"
    if info.gflops is not None:
        cost = f"{info.gflops:.3g} GFLOPs at {size}"
    name = Path(getattr(model, "yaml_file", None) or info.name).stem
    show(
        f"{name}: {info.layers} layers in {len(list(model.modules()))} modules, "
        f"{info.params:,} parameters, {info.trainable:,} trainable, {cost}"
    )
    return info.layers, info.params, info.trainable, info.gflops or 0.0


def _parameter_table(model: nn.Module, info: ModelInfo) -> str:
    header = "Parameter", "Layer", "Trainable", "Elements", "Shape", "Dtype", "Mean", "Deviation"
    rows = []
    for row, parameter in zip(info.parameters, model.parameters(), strict=True):
        layer = type(model.get_submodule(row.name.rpartition(".")[0])).__name__
        storage = parameter.numel(), row.shape, str(parameter.dtype).removeprefix("torch.")
        rows.append([row.name, layer, row.trainable, *storage, row.mean, row.std])
    return _text.table(header, rows)


def sparsity(model: nn.Module) -> Tensor:
    """Calls `torchfast.loop.sparsity`.

        print(f"{sparsity(model):.1%}")

    Args:
        model: The model, with or without wrappers.

    Returns:
        The fraction of all parameter elements that are zero, as a float64 scalar tensor.
    """
    return torch.tensor(loop.sparsity(model), dtype=torch.float64)


def prune(model: nn.Module, amount: float = 0.3) -> None:
    """Calls `torchfast.loop.prune_`, and logs the resulting sparsity.

        prune(model, 0.5)

    Args:
        model: The model whose convolutions are pruned in place.
        amount: The fraction of each convolution's weight to zero, smallest magnitudes first.
    """
    loop.prune_(model, amount)
    show(f"After pruning, {loop.sparsity(model):.1%} of the parameters are zero")


def reshape_classifier_output(model: nn.Module, n: int = 1000) -> None:
    """Calls `torchfast.loop.replace_classifier_`, which gives the model a new last layer.

        reshape_classifier_output(model, 5)

    Args:
        model: The model, which is changed in place.
        n: The new number of classes.
    """
    loop.replace_classifier_(model, n)


def initialize_weights(model: nn.Module) -> None:
    """Applies YOLOv5's settings of BatchNorms and activations. No weight changes.

        initialize_weights(model)

    Args:
        model: Each of its BatchNorm2d layers gets eps 1e-3 and momentum 0.03. Its ReLU, ReLU6,
            LeakyReLU, SiLU and Hardswish layers are set to work in place.
    """
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps, module.momentum = 1e-3, 0.03
        elif isinstance(module, nn.ReLU | nn.ReLU6 | nn.LeakyReLU | nn.SiLU | nn.Hardswish):
            module.inplace = True


def find_modules(model: nn.Module, mclass: type[nn.Module] = nn.Conv2d) -> list[int]:
    """Finds the top-level layers of one class.

        assert find_modules(nn.Sequential(nn.ReLU(), nn.Conv2d(3, 8, 1))) == [1]

    Args:
        model: Its `module_list` is searched if it has one, and otherwise its direct children.
        mclass: The class to look for.

    Returns:
        The positions of the matching layers.
    """
    model = loop.unwrap(model)
    layers = getattr(model, "module_list", model._modules.values())
    return [index for index, layer in enumerate(layers) if isinstance(layer, mclass)]


def scale_img(img: Tensor, ratio: float = 1.0, same_shape: bool = False, gs: int = 32) -> Tensor:
    """Calls `torchfast.loop.scale_images`, which resizes a batch and pads it with grey.

        smaller = scale_img(torch.rand(2, 3, 64, 64), 0.5)

    Args:
        img: Floating-point images of shape (N, C, H, W).
        ratio: The factor for the height and the width.
        same_shape: Pad or crop the result to the original height and width.
        gs: Without `same_shape`, each side is padded to a multiple of this.

    Returns:
        The new batch, or `img` itself if `ratio` is 1.
    """
    return loop.scale_images(img, ratio, same_shape=same_shape, multiple=gs)


def copy_attr(
    a: object, b: object, include: Collection[str] = (), exclude: Collection[str] = ()
) -> None:
    """Assigns the instance attributes of `b` to `a`, except those that begin with "_".

        copy_attr(ema.ema, model, include=("names", "stride"))

    Args:
        a: The object that receives the attributes. The values are shared and not copied.
        b: The object that they come from.
        include: If not empty, only these names are assigned.
        exclude: These names are never assigned.
    """
    for name, value in public_attributes(b, include, exclude).items():
        setattr(a, name, value)
