"""The memory that the CPU's convolutions and LSTMs use beside their operands and results.

oneDNN does not tell it, so these formulas follow the allocations that torch's profiler recorded.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfast.memory.internals import convolution_layout, convolves_by_unfolding

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_CHANNELS_OF_A_BLOCK = 16 if _HAS_AVX512 else 8


class Convolution(NamedTuple):
    input: Tensor
    weight: Tensor
    output: Tensor
    settings: tuple[Any, ...]  # stride, padding, dilation, transposed, output_padding, groups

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
        input, weight, output, (stride, _, _, is_transposed, _, _) = self
        if convolves_by_unfolding(input, weight, self.settings):
            return self._unfolded_bytes()
        if self._has_channels_last():
            return weight.nbytes
        blocked_input, blocked_output = self._blocked_copies()
        if is_transposed:  # with a stride, its result is copied twice
            return max(blocked_input + weight.nbytes, output.nbytes * (1 + (max(stride) > 1)))
        while_computing = blocked_input + weight.nbytes + blocked_output - output.nbytes
        return max(while_computing, blocked_output)

    def _inside_backward(self, wants_input: bool, wants_weight: bool) -> int:
        input, weight, _, (stride, _, _, is_transposed, _, groups) = self
        if convolves_by_unfolding(input, weight, self.settings):
            return self._unfolded_bytes() * wants_weight
        threads, is_depthwise = torch.get_num_threads(), groups > 1 and weight.shape[1] == 1
        if self._has_channels_last():
            # For the gradient of a large depthwise filter, each thread has many partial sums.
            is_summed = _HAS_AVX512 and is_depthwise and weight.shape[-1] > 3
            copies = 128 * threads if is_summed else 2
            return weight.nbytes * (copies if wants_weight else 1)

        blocked_input, blocked_output = self._blocked_copies()
        for_input = max(blocked_output, blocked_input)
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
        return has_whole_blocks and kernel[-1] <= 14 and not is_too_deep

    def _unfolded_bytes(self) -> int:
        """torch's own kernel copies each window into a column, unless it is a single element."""
        small = self.input if self.settings[3] else self.output
        window = math.prod(self.weight.shape[2:])
        is_pointwise = window == 1 and self.input.shape[2:] == self.output.shape[2:]
        columns = small.numel() // max(small.shape[1], 1)
        return 0 if is_pointwise else columns * window * self.weight.shape[1] * small.itemsize


def _blocked_bytes(tensor: Tensor) -> int:
    """Unless the channels come last, oneDNN copies a tensor into whole blocks of channels."""
    channels = tensor.shape[1]
    return tensor.nbytes // max(channels, 1) * (channels + -channels % _CHANNELS_OF_A_BLOCK)


def lstm_workspace(input: Tensor, output: Tensor) -> Tensor:
    """What an LSTM's layer keeps for the backward pass. torch's meta kernel leaves it empty."""
    hidden, widest = output.shape[-1], max(input.shape[-1], output.shape[-1])
    in_own_dtype, in_float32 = 5 * hidden + 13 * widest // 6, 4 * hidden + 25 * widest // 6
    size = output.shape[:2].numel() * (in_own_dtype * output.itemsize + in_float32 * 4)
    return torch.empty(size, dtype=torch.uint8, device="meta")


def lstm_scratch(input: Tensor, weights: tuple[Tensor, Tensor], passes: int, trains: bool) -> int:
    """Each pass copies the weights. Training holds four gates, and inference its states twice."""
    features, hidden = input.shape[-1], weights[1].shape[1]
    per_token = 4 * hidden if trains else 2 * (max(features, hidden) + hidden)
    return input.shape[:2].numel() * per_token * 4 + passes * sum(w.nbytes for w in weights)
