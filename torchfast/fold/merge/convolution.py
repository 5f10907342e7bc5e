"""Combines two convolutions, in series or in parallel, into one.

A Linear layer is a convolution with no spatial axis. A scale per channel and the identity are
depthwise convolutions of size one. `Geometry` decides whether a merge is exact at every input size,
and needs no weights. `Convolution` then computes the weights, in float64.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Axis(NamedTuple):
    """A kernel's size, stride, padding and dilation along one spatial axis."""

    size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    overhang: int = 0  # how much more is padded at the end than `padding`, which is at the start

    @property
    def end_padding(self) -> int:
        return self.padding + self.overhang

    @property
    def growth(self) -> int:
        """How much longer the output is than the input, at a stride of 1."""
        return self.padding + self.end_padding - self.reach

    @property
    def reach(self) -> int:
        """The distance in input pixels from the kernel's first element to its last."""
        return (self.size - 1) * self.dilation

    @property
    def spacing(self) -> int:
        """The dilation, or 0 for a kernel of size 1, which is compatible with any dilation."""
        return self.dilation if self.size > 1 else 0

    @classmethod
    def spanning(cls, reach: int, spacing: int, stride: int, padding: int, overhang: int) -> "Axis":
        return cls(reach // (spacing or 1) + 1, stride, padding, spacing or 1, overhang)


class Geometry(NamedTuple):
    """A convolution without its weights: kernel size, stride, padding, channels and groups.

    `then` combines two convolutions in series, and `plus` two in parallel. Both return a string
    with the reason if no single convolution is exactly equivalent.
    """

    axes: tuple[Axis, ...]
    in_channels: int
    out_channels: int
    groups: int
    has_bias: bool
    padding_mode: str = "zeros"

    @classmethod
    def per_channel(cls, channels: int, spatial: int, has_bias: bool) -> "Geometry":
        return cls((Axis(),) * spatial, channels, channels, channels, has_bias)

    @property
    def is_padded(self) -> bool:
        return any(axis.padding or axis.overhang for axis in self.axes)

    @property
    def is_pointwise(self) -> bool:
        return all(axis[:3] == (1, 1, 0) and not axis.overhang for axis in self.axes)

    @property
    def is_per_channel(self) -> bool:
        return self.groups == self.in_channels == self.out_channels and self.is_pointwise

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *(a.size for a in self.axes)

    def macs(self, output_shape: tuple[int, ...]) -> int:
        return math.prod(output_shape) * math.prod(self.weight_shape[1:])

    def then(self, second: "Geometry") -> "Geometry | str":
        """Returns the settings of one convolution equal to `second(self(x))`, or why none is."""
        if second.is_per_channel:
            return self._replace(has_bias=self.has_bias or second.has_bias)
        if second.is_padded and not self._commutes_with_padding_of(second):
            return "layers in series would differ at the borders, where the second one pads"
        axes = tuple(
            Axis.spanning(
                a.reach + b.reach * a.stride,
                math.gcd(a.spacing, b.spacing * a.stride),
                a.stride * b.stride,
                a.padding + b.padding * a.stride,
                a.overhang + b.overhang * a.stride,
            )
            for a, b in zip(self.axes, second.axes, strict=True)
        )
        is_scale = self.is_per_channel
        return Geometry(
            axes,
            self.in_channels,
            second.out_channels,
            second.groups if is_scale else math.gcd(self.groups, second.groups),
            self.has_bias or second.has_bias,
            (second if second.is_padded else self).padding_mode,
        )

    def behind(self, padding: "Geometry") -> "Geometry":
        """Returns the settings of this 1x1 convolution with a preceding padding merged into it.

        `padding` describes the padding operation as a convolution of size 1.
        """
        return self._replace(axes=padding.axes, padding_mode=padding.padding_mode)

    def _commutes_with_padding_of(self, second: "Geometry") -> bool:
        """Whether the padding of the next convolution, `second`, can move in front of this one.

        That is so if padding this convolution's input gives the same as padding its output.
        """
        if second.padding_mode != "zeros":
            return self.is_pointwise
        if self.has_bias or (self.is_padded and self.padding_mode != "zeros"):
            return False
        pairs = zip(self.axes, second.axes, strict=True)
        return all(a.size == a.stride == 1 for a, b in pairs if b.padding or b.overhang)

    def plus(self, other: "Geometry") -> "Geometry | str":
        """Returns the settings of one convolution equal to `self(x) + other(x)`, or why none is."""
        if self.out_channels != other.out_channels:
            return "the branches have unequal numbers of channels"
        if self.is_padded and other.is_padded and self.padding_mode != other.padding_mode:
            return f"one branch pads with {self.padding_mode}, another with {other.padding_mode}"
        axes = []
        for a, b in zip(self.axes, other.axes, strict=True):
            if a.stride != b.stride or a.growth != b.growth:
                return "the kernels of the branches have different centres or strides"
            spacing = math.gcd(a.spacing, b.spacing, a.padding - b.padding)
            start, end = max(a.padding, b.padding), max(a.end_padding, b.end_padding)
            axes.append(
                Axis.spanning(start + end - a.growth, spacing, a.stride, start, end - start)
            )
        return self._replace(
            axes=tuple(axes),
            groups=math.gcd(self.groups, other.groups),
            has_bias=self.has_bias or other.has_bias,
            padding_mode=(other if other.is_padded else self).padding_mode,
        )


class Convolution(NamedTuple):
    """A convolution's settings, with its weight and bias in float64 on the CPU.

    If the convolution has no bias, `bias` holds zeros.
    """

    geometry: Geometry
    weight: Tensor
    bias: Tensor

    @classmethod
    def identity(cls, channels: int, spatial: int) -> "Convolution":
        geometry = Geometry.per_channel(channels, spatial, has_bias=False)
        weight = torch.ones(geometry.weight_shape, dtype=torch.float64, device="cpu")
        return cls(geometry, weight, weight.new_zeros(channels))

    def scaled(self, factor: float) -> "Convolution":
        return Convolution(self.geometry, self.weight * factor, self.bias * factor)

    def then(self, second: "Convolution") -> "Convolution":
        geometry = self.geometry.then(second.geometry)
        assert isinstance(geometry, Geometry)
        groups = second.geometry.groups
        taps = second.weight.reshape(groups, -1, second.weight.size(1), second.weight[0, 0].numel())
        bias = second.bias + (taps.sum(3) @ self.bias.view(groups, -1, 1)).flatten()
        if second.geometry.is_per_channel:
            weight = self.weight * second.weight
        elif self.geometry.is_per_channel:
            weight = (taps * self.weight.view(groups, 1, -1, 1)).view(geometry.weight_shape)
        else:
            weight = self._composed_weight(second, geometry)
        return Convolution(geometry, weight, bias)

    def _composed_weight(self, second: "Convolution", geometry: Geometry) -> Tensor:
        """Returns the weight of the one convolution, shaped by `geometry`, for `second(self(x))`.

        Each position of the second kernel adds a shifted copy of the first kernel, mixed over
        channels.
        """
        first, mixing = self._grouped(geometry.groups), second._grouped(geometry.groups)
        weight = first.new_zeros(geometry.weight_shape)
        pairs = list(zip(self.geometry.axes, second.geometry.axes, strict=True))
        for tap in itertools.product(*(range(b.size) for _, b in pairs)):
            offsets = [i * b.dilation * a.stride for i, (a, b) in zip(tap, pairs, strict=True)]
            window = _window(weight, geometry, self.geometry, offsets)
            index: Any = (..., *tap)
            window += (mixing[index] @ first.flatten(2)).view(window.shape)
        return weight

    def plus(self, other: "Convolution") -> "Convolution":
        geometry = self.geometry.plus(other.geometry)
        assert isinstance(geometry, Geometry)
        weight = self.weight.new_zeros(geometry.weight_shape)
        for part in (self, other):
            pairs = zip(geometry.axes, part.geometry.axes, strict=True)
            offsets = [whole.padding - own.padding for whole, own in pairs]
            window = _window(weight, geometry, part.geometry, offsets)
            window += part._grouped(geometry.groups).flatten(0, 1)
        return Convolution(geometry, weight, self.bias + other.bias)

    def _grouped(self, groups: int) -> Tensor:
        """Returns the weight for fewer `groups`, shaped (groups, outputs, inputs, *kernel).

        Where several of this convolution's groups become one, its weight is block diagonal.
        """
        joined = self.geometry.groups // groups
        blocks = self.weight.unflatten(0, (groups, joined, -1))
        weight = blocks.new_zeros(*blocks.shape[:3], joined, *blocks.shape[3:])
        weight.diagonal(dim1=1, dim2=3).copy_(blocks.movedim(1, -1))
        return weight.flatten(3, 4).flatten(1, 2)


def _window(weight: Tensor, whole: Geometry, part: Geometry, offsets: list[int]) -> Tensor:
    """Returns the view of a conv's `weight` that a smaller kernel covers when placed inside it.

    `whole` and `part` are the settings of the large and the small kernel. `offsets` is where the
    small one starts along each spatial axis, in input pixels.
    """
    slices = [
        slice(
            start // a.dilation, (start + b.reach) // a.dilation + 1, b.spacing // a.dilation or 1
        )
        for a, b, start in zip(whole.axes, part.axes, offsets, strict=True)
    ]
    return weight[(slice(None), slice(None), *slices)]
