"""The memory that the CPU's convolutions and LSTMs use beside their operands and results.

oneDNN does not tell it, so these formulas follow the allocations that torch's profiler recorded.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfast.memory.internals import convolution_backend, convolution_layout

_SETTINGS = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_CHANNELS_OF_A_BLOCK = 16 if _HAS_AVX512 else 8
_WIDEST_FILTER = 14  # for which oneDNN has a direct kernel of the weights' gradient


def convolution_forward(arguments: dict[str, Any], result: Tensor) -> int:
    return _Convolution.of(arguments, result).forward_scratch()


def convolution_backward(arguments: dict[str, Any], result: Any) -> int:
    convolution = _Convolution.of(arguments, arguments["grad_output"])
    return convolution.backward_scratch(*arguments["output_mask"][:2])


class _Convolution(NamedTuple):
    input: Tensor
    weight: Tensor
    output: Tensor
    settings: tuple[Any, ...]  # as in _SETTINGS

    @classmethod
    def of(cls, arguments: dict[str, Any], output: Tensor) -> "_Convolution":
        settings = tuple(arguments[name] for name in _SETTINGS)
        return cls(arguments["input"], arguments["weight"], output, settings)

    def forward_scratch(self) -> int:
        return self._converted_bytes(self.input, self.weight) + self._inside_forward()

    def backward_scratch(self, wants_input: bool, wants_weight: bool) -> int:
        """Here `output` is the output's gradient."""
        converted = self._converted_bytes(self.input, self.weight, self.output)
        return converted + self._inside_backward(wants_input, wants_weight)

    def _converted_bytes(self, *tensors: Tensor) -> int:
        """torch first copies each operand that is not dense in the convolution's layout."""
        layout = convolution_layout(self.input, self.weight)
        return sum(each.nbytes for each in tensors if not each.is_contiguous(memory_format=layout))

    def _inside_forward(self) -> int:
        _, weight, output, (stride, _, _, is_transposed, _, _) = self
        if (unfolded := self._unfolded_bytes()) is not None:
            return unfolded
        if self._has_channels_last():
            return weight.nbytes
        blocked_input, blocked_output = self._blocked_copies()
        if is_transposed:  # with a stride, its result is copied twice
            return max(blocked_input + weight.nbytes, output.nbytes * (1 + (max(stride) > 1)))
        while_computing = blocked_input + weight.nbytes + blocked_output - output.nbytes
        return max(while_computing, blocked_output)

    def _inside_backward(self, wants_input: bool, wants_weight: bool) -> int:
        input, weight, _, (stride, _, _, is_transposed, _, groups) = self
        if (unfolded := self._unfolded_bytes()) is not None:
            return unfolded * wants_weight
        threads, is_depthwise = torch.get_num_threads(), 1 < groups == len(weight) == input.shape[1]
        if self._has_channels_last():
            # For the gradient of a large depthwise filter, each thread has many partial sums.
            is_summed = _HAS_AVX512 and is_depthwise and 3 < weight.shape[-1] <= _WIDEST_FILTER
            copies = 128 * threads if is_summed else 2
            return weight.nbytes * (copies if wants_weight else 1)

        blocked_input, blocked_output = self._blocked_copies()
        blocked_gradient = _blocked_bytes(input) if blocked_output else input.nbytes
        for_input = max(blocked_output + blocked_gradient - input.nbytes, blocked_gradient)
        if max(stride) > 1 and not (is_transposed or is_depthwise):
            for_input = max(blocked_output + threads * self._row_buffer(), 2 * input.nbytes)
        if self._has_direct_kernel_for_weight(is_depthwise):
            for_weight = max(blocked_output + blocked_input, weight.nbytes)
        else:
            for_weight = 4 * threads * weight.nbytes
        return max(for_input * wants_input, for_weight * wants_weight)

    def _blocked_copies(self) -> tuple[int, int]:
        """Of the input and the output. An image's few channels are used as they lie."""
        input, output = _blocked_bytes(self.input), _blocked_bytes(self.output)
        if self.settings[3]:
            return input, output * (self.output.shape[1] > 3)
        return input * (self.input.shape[1] > 3), output

    def _row_buffer(self) -> int:
        """A thread's copy of a row, which is longer if the stride does not divide the input's."""
        is_ragged = self.input.shape[-1] % self.settings[0][-1] > 0
        return self.output.shape[-1] * (self.output.shape[1] * 4 + 1024 * is_ragged)

    def _has_channels_last(self) -> bool:
        return convolution_layout(self.input, self.weight) != torch.contiguous_format

    def _has_direct_kernel_for_weight(self, is_depthwise: bool) -> bool:
        """The others are matrix products, for which each thread has four partial sums."""
        _, channels, *kernel = self.weight.shape
        if is_depthwise:
            return kernel[-1] <= 3
        has_whole_blocks = self.settings[-1] == 1 or channels % _CHANNELS_OF_A_BLOCK == 0
        is_too_deep = len(kernel) == 3 and kernel[0] > self.input.shape[2]
        return has_whole_blocks and kernel[-1] <= _WIDEST_FILTER and not is_too_deep

    def _unfolded_bytes(self) -> int | None:
        """torch's own kernels copy each window into a column. None if oneDNN has the work."""
        backend = convolution_backend(self.input, self.weight, self.settings)
        if "Slow" not in backend:
            return None
        small = self.input if self.settings[3] else self.output
        window = math.prod(self.weight.shape[2:])
        is_pointwise = window == 1 and self.input.shape[2:] == self.output.shape[2:]
        samples = 1 if backend.startswith(("SlowDilated", "SlowTranspose3d")) else len(small)
        columns = samples * math.prod(small.shape[2:])
        return 0 if is_pointwise else columns * window * self.weight.shape[1] * small.itemsize


def _blocked_bytes(tensor: Tensor) -> int:
    """Unless the channels come last, oneDNN copies a tensor into whole blocks of channels."""
    channels = tensor.shape[1]
    return tensor.nbytes // max(channels, 1) * (channels + -channels % _CHANNELS_OF_A_BLOCK)


def lstm_workspace(input: Tensor, output: Tensor) -> Tensor:
    """What an LSTM's layer keeps for the backward pass. torch's meta kernel leaves it empty."""
    steps, batch, hidden = output.shape
    widest, itemsize = _row(max(input.shape[-1], hidden)), output.itemsize
    gates = (_row(4 * hidden) + _row(hidden)) * itemsize
    states = 2 * widest * itemsize + 4 * (widest + hidden) * 4  # their gradients are float32
    size = batch * (steps * gates + (steps + 1) * states)
    return torch.empty(size, dtype=torch.uint8, device="meta")


def lstm_forward(arguments: dict[str, Any], result: Any) -> int:
    """It copies the weights. Training holds the four gates, and inference its states twice."""
    weights = arguments["weight0"], arguments["weight1"]
    (steps, batch, features), hidden = arguments["input"].shape, weights[1].shape[1]
    trains = result[3] is not None and result[3].numel() > 0
    # A single sequence gets the gates of all its steps from one product.
    gates = _row(4 * hidden) * (steps if trains or batch == 1 else 1)
    states = 0 if trains else 2 * (steps + 1) * (_row(max(features, hidden)) + hidden)
    return batch * (gates + states) * 4 + sum(each.nbytes for each in weights)


def lstm_backward(arguments: dict[str, Any], result: Any) -> int:
    """It holds the four gates, and copies of the weights and of their gradients."""
    input, weights = arguments["input"], (arguments["weight1"], arguments["weight2"])
    gates = input.shape[:2].numel() * _row(len(weights[0])) * 4
    return gates + 2 * sum(each.nbytes for each in weights)


def _row(width: int) -> int:
    """oneDNN pads a row to whole cache lines, and by one more if rows would share a cache set."""
    padded = width + -width % 16
    return padded + 16 * (padded % 256 == 0)
