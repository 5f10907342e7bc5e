"""Classifies recorded steps as linear or not, and describes each linear one as a convolution."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfast.common._internals import named_arguments, tree_map_only
from torchfast.fold import probe
from torchfast.fold.affine import Affine, Weights, exact_weights, to_float64
from torchfast.fold.merge.convolution import Axis, Convolution, Geometry
from torchfast.fold.plain import plain, stored
from torchfast.fold.record import RecordedStep, Value
from torchfast.ops.memory import is_plain

LAYER, POOLING, SCALE, PADDING = "layer", "pooling", "scale", "padding"
_LINEAR_SETTINGS = {"stride": (), "padding": (), "dilation": (), "groups": 1}


class LinearStep(NamedTuple):
    """A recorded operation, described as a convolution of one input with constant weights.

    `kind` says what the operation is: a conv or Linear, a pooling, a per-channel scale, a padding.
    """

    kind: str
    input: Value
    geometry: Geometry | str  # or why no convolution equals it exactly
    values: Callable[[], tuple[Any, Any]]  # the weight and the bias; computed only for a merge
    helpers: frozenset[RecordedStep] = frozenset()  # auxiliary steps, such as views, merged too
    weight: Value | None = None  # set for a functional layer, such as `F.conv2d`
    border: Tensor | None = None  # for a padding with nonzero values, the value of each channel

    def convolution(self) -> Convolution:
        geometry = self.geometry
        assert isinstance(geometry, Geometry)
        weight, bias = (
            torch.as_tensor(x, dtype=torch.float64, device="cpu") for x in self.values()
        )
        weight = weight.reshape(-1).expand(math.prod(geometry.weight_shape))
        bias = bias.reshape(-1).expand(geometry.out_channels)
        return Convolution(geometry, weight.reshape(geometry.weight_shape), bias.contiguous())


class Sum(NamedTuple):
    terms: tuple[tuple[float, Value], ...]  # each with its factor
    helpers: frozenset[RecordedStep] = frozenset()


class Context(NamedTuple):
    spatial: int  # the number of axes after the channel axis
    norms: Mapping[nn.Module, probe.Norm]
    exact: Mapping[nn.Module, Weights]  # the unrounded weights of earlier merged layers


Rule = Callable[[RecordedStep, Context], LinearStep | Sum | None]


def spatial_axes_of(step: RecordedStep) -> int | None:
    """The number of spatial axes of a convolution, 0 for a Linear, and None for other steps."""
    if isinstance(step.module, probe.LAYERS):
        return len(vars(step.module).get("kernel_size", ()))
    return len(step.inputs[1].shape) - 2 if step.name == "convolution" else None


def classify(
    step: RecordedStep, context: Context, further: Mapping[str, Rule]
) -> LinearStep | Sum | None:
    """Describes a recorded operation as a convolution or a sum, or returns None if it is neither.

    `further` maps the names of additional operators to the functions that describe them.
    """
    rule = (
        _module if step.module else _RULES.get(step.name.removesuffix("_"), further.get(step.name))
    )
    if rule is None or not step.outputs or not (step.module or step.call):
        return None
    output = step.outputs[0]
    if output.is_constant or len(output.shape) <= context.spatial or 0 in output.shape:
        return None
    keeps_dtype = all(value.is_constant or value.dtype == output.dtype for value in step.inputs)
    is_autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    if not output.dtype.is_floating_point or not (keeps_dtype or is_autocast):
        return None
    return rule(step, context)


def _module(step: RecordedStep, context: Context) -> LinearStep | None:
    module: Any = step.module
    if len(step.inputs) != 1:
        return None
    if norm := context.norms.get(module):
        if norm.rest or norm.axis != len(step.outputs[0].shape) - 1 - context.spatial:
            return None
        return _scale(
            step.inputs[0], context, lambda: Affine.of_norm(module, norm.eps).scale_and_shift()
        )
    if spatial_axes_of(step) != context.spatial or not probe.has_torchs_forward(module):
        return None
    weight, bias = stored(plain(module), "weight", "bias")
    if vars(module).get("transposed") or not is_plain(weight) or not weight.is_floating_point():
        return None
    settings = vars(module) if context.spatial else _LINEAR_SETTINGS
    geometry = _layer_geometry(weight.shape, bias is not None, settings)
    return LinearStep(
        LAYER, step.inputs[0], geometry, partial(exact_weights, module, context.exact)
    )


def _layer_geometry(shape: Any, has_bias: bool, settings: Mapping[str, Any]) -> Geometry | str:
    outputs, inputs, *sizes = shape
    stride, dilation = (_per_axis(settings[name], len(sizes)) for name in ("stride", "dilation"))
    padding = 0 if settings["padding"] == "valid" else settings["padding"]
    if padding == "same":
        reaches = [(size - 1) * spacing for size, spacing in zip(sizes, dilation, strict=True)]
        if any(reach % 2 for reach in reaches):
            return "a branch pads one side more than the other"
        padding = [reach // 2 for reach in reaches]
    axes = tuple(map(Axis, sizes, stride, _per_axis(padding, len(sizes)), dilation))
    groups, mode = settings["groups"], settings.get("padding_mode", "zeros")
    return Geometry(axes, inputs * groups, outputs, groups, has_bias, mode)


def _per_axis(setting: Any, spatial: int) -> list[int]:
    values = [setting] if isinstance(setting, int) else list(setting)
    return values * spatial if len(values) == 1 else values


def _convolution(step: RecordedStep, context: Context) -> LinearStep | None:
    given = named_arguments(*step.call)
    weight, bias = given["weight"], given["bias"]
    if (
        given["transposed"]
        or spatial_axes_of(step) != context.spatial
        or not is_constant(weight, bias)
    ):
        return None
    geometry = _layer_geometry(weight.shape, bias is not None, given)
    return LinearStep(
        LAYER,
        given["input"],
        geometry,
        lambda: (in_float64(weight), in_float64(bias or 0)),
        weight=weight,
    )


def _batch_norm(step: RecordedStep, context: Context) -> LinearStep | None:
    given = named_arguments(*step.call)
    tensors = [given.get(name) for name in ("running_mean", "running_var", "weight", "bias")]
    is_channel_axis = len(given["input"].shape) - 2 == context.spatial
    if (
        given.get("training")
        or tensors[0] is None
        or not is_constant(*tensors)
        or not is_channel_axis
    ):
        return None
    eps = given.get("eps", given.get("epsilon"))
    return _scale(
        given["input"],
        context,
        lambda: Affine._make([*map(in_float64, tensors), eps]).scale_and_shift(),
    )


def _average_pooling(step: RecordedStep, context: Context, spatial: int) -> LinearStep | None:
    given = named_arguments(*step.call)
    if spatial != context.spatial:
        return None
    settings = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"]
    axes = tuple(map(Axis, *(_per_axis(setting, spatial) for setting in settings)))
    channels = given["self"].shape[-1 - spatial]
    geometry = Geometry(axes, channels, channels, channels, has_bias=False)
    divisor = given["divisor_override"] or math.prod(axis.size for axis in axes)
    skips_padding = not (given["count_include_pad"] or given["divisor_override"])
    is_uneven = given["ceil_mode"] and any(axis.stride > 1 for axis in axes)
    reason = "an average pooling divides by fewer elements at the borders"
    is_exact = not (is_uneven or (skips_padding and geometry.is_padded))
    return LinearStep(
        POOLING, given["self"], geometry if is_exact else reason, lambda: (1 / divisor, 0)
    )


def _add(step: RecordedStep, context: Context, sign: int) -> LinearStep | Sum | None:
    given = named_arguments(*step.call)
    first, second = given["self"], given["other"]
    if step.name == "rsub":
        first, second = second, first
    factor, shape = sign * given["alpha"], step.outputs[0].shape
    if _is_per_channel(second, first, context):
        return _scale(first, context, lambda: (1, factor * in_float64(second)))
    if _is_per_channel(first, second, context):
        return _scale(second, context, lambda: (factor, in_float64(first)))
    if all(isinstance(term, Value) and term.shape == shape for term in (first, second)):
        return Sum(((1, first), (factor, second)))
    return None


def _multiply(step: RecordedStep, context: Context, power: int) -> LinearStep | None:
    given = named_arguments(*step.call)
    orders = [(given["self"], given["other"]), (given["other"], given["self"])]
    for value, factor in orders if power == 1 else orders[:1]:
        if _is_per_channel(factor, value, context) and not given.get("rounding_mode"):
            return _scale(value, context, lambda: (in_float64(factor) ** power, 0), has_bias=False)  # noqa: B023
    return None


def _times(step: RecordedStep, context: Context, factor: int) -> LinearStep:
    return _scale(step.inputs[0], context, lambda: (factor, 0), has_bias=False)


def _scale(
    value: Value, context: Context, values: Callable[[], tuple[Any, Any]], has_bias: bool = True
) -> LinearStep:
    channels = value.shape[-1 - context.spatial]
    return LinearStep(
        SCALE, value, Geometry.per_channel(channels, context.spatial, has_bias), values
    )


def is_constant(*operands: Any) -> bool:
    """Whether each operand is a number, None, or computed only from weights that stay unchanged."""
    values = [each for each in operands if isinstance(each, Value)]
    return all(
        value.is_constant
        and not value.memory.writes
        and (value.source is None or is_constant(*value.source.inputs))
        for value in values
    )


def _is_per_channel(operand: Any, value: Any, context: Context) -> bool:
    """Whether `operand` is a constant with one number, or with one for each channel of `value`."""
    if (
        not isinstance(value, Value)
        or len(value.shape) <= context.spatial
        or not is_constant(operand)
    ):
        return False
    if not isinstance(operand, Value):
        return True
    axis = -1 - context.spatial
    sizes = {index - len(operand.shape): n for index, n in enumerate(operand.shape) if n != 1}
    return len(operand.shape) <= len(value.shape) and sizes in ({}, {axis: value.shape[axis]})


def in_float64(constant: Any) -> Any:
    """Returns a constant in float64. One derived from weights is recomputed in float64."""
    if not isinstance(constant, Value):
        return constant
    if constant.source is None:
        tensor: Any = constant.tensor
        return to_float64(tensor) if tensor.is_floating_point() else tensor.cpu()
    op, args, kwargs = tree_map_only(Value, in_float64, constant.source.call)
    kwargs.pop("device", None)
    if kwargs.get("dtype") is not None and kwargs["dtype"].is_floating_point:
        kwargs["dtype"] = torch.float64
    result = op(*args, **kwargs)
    return result if isinstance(result, Tensor) else result[constant.source.outputs.index(constant)]


_RULES: dict[str, Rule] = {
    "convolution": _convolution,
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": _batch_norm,
    "miopen_batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "avg_pool2d": partial(_average_pooling, spatial=2),
    "avg_pool3d": partial(_average_pooling, spatial=3),
    "add": partial(_add, sign=1),
    "sub": partial(_add, sign=-1),
    "rsub": partial(_add, sign=-1),
    "mul": partial(_multiply, power=1),
    "div": partial(_multiply, power=-1),
    "neg": partial(_times, factor=-1),
    "clone": partial(_times, factor=1),
}
