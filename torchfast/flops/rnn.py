"""The cost of RNNs, GRUs and LSTMs, without running them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchfast.common import _checks, _text
from torchfast.common._wrappers import unwrap
from torchfast.ops import backends, library
from torchfast.ops.rnn import CELLS, Cell, Config, cost, cost_array, raise_faults

Count = TypeVar("Count", int, Tensor)
Integers = int | Sequence[Any] | np.ndarray | Tensor


@dataclass(frozen=True)
class RNNFlops(Generic[Count]):
    """The multiply-accumulates of an RNN's matrix products, and its elementwise operations."""

    macs: Count
    elementwise: Count

    @property
    def flops(self) -> Count:
        """The FLOPs of the matrix products, which are twice `macs`."""
        return 2 * self.macs

    def to_dict(self) -> dict[str, Count]:
        """Returns `macs`, `flops` and `elementwise` by name."""
        return {"macs": self.macs, "flops": self.flops, "elementwise": self.elementwise}

    def __str__(self) -> str:
        counts = self.to_dict()
        return _text.table(list(counts), [list(counts.values())])


_KINDS = {
    "LSTM": (nn.LSTM, nn.LSTMCell),
    "GRU": (nn.GRU, nn.GRUCell),
    "RNN": (nn.RNN, nn.RNNCell),
}


def _describe(module: Any) -> tuple[Cell, Config]:
    for kind, classes in _KINDS.items():
        if issubclass(type(module), classes):
            defaults = Config._field_defaults.items()  # a cell has no layers or directions
            options = {name: int(vars(module).get(name, value) or 0) for name, value in defaults}
            return CELLS[kind], Config(module.input_size, module.hidden_size, **options)
    raise TypeError(f"module must be an RNN, GRU, LSTM or their cell, not {type(module).__name__}")


def _tokens_in(module: Any, input: Any) -> int:
    ranks = (1, 2) if isinstance(module, nn.RNNCellBase) else (2, 3)
    if isinstance(input, PackedSequence):
        input, ranks = input.data, (2, 2)
    shape = getattr(input, "shape", input)
    if not isinstance(shape, tuple | list):
        raise TypeError(f"input must be a tensor, a shape or a PackedSequence, not {input!r}")
    shape = tuple(_checks.integer("each size in the input's shape", size) for size in shape)
    if len(shape) not in ranks or shape[-1] != module.input_size:
        raise ValueError(
            f"this {type(module).__name__} needs {ranks[0]} or {ranks[1]} axes, the last of width "
            f"{module.input_size}, but the input has shape {shape}"
        )
    return math.prod(shape[:-1])


def _integers(name: str, values: Integers, flags: bool = False) -> Tensor:
    """Returns `values` as an int64 tensor, or raises an error that calls the argument `name`.

    Booleans are accepted only if `flags` is true, so that a mask is not read as lengths.
    """
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.size and array.dtype.kind not in "iub":
            raise TypeError(f"{name} must be integers that fit int64, not {array.dtype}")
        if array.size and array.dtype.kind == "u" and array.max() >= 2**63:
            raise OverflowError(
                f"{name} must fit int64, but contains the value {array.max()}, which is above "
                "2**63 - 1"
            )
        values = torch.from_numpy(
            np.require(array, bool if array.dtype == bool else np.int64, ["C", "W"])
        )
    if values.is_floating_point() or values.is_complex() or (values.dtype is torch.bool) > flags:
        raise TypeError(f"{name} must be integers, not {values.dtype}")
    return values.long()


def rnn_flops(
    module: nn.Module,
    input: Tensor | PackedSequence | Sequence[int] | None = None,
    *,
    lengths: Integers | None = None,
) -> RNNFlops[int]:
    """Computes the cost of a recurrent module's forward pass without running it.

        cost = rnn_flops(nn.LSTM(32, 64), lengths=[10, 7, 3])
        print(cost.flops)

    Args:
        module: An RNN, GRU or LSTM, or one of their cells.
        input: A tensor, its shape, or a `PackedSequence`. The padding of a tensor is counted, and a
            `PackedSequence` has none.
        lengths: The length of each sequence. Give either this or `input`.

    Returns:
        The counts, as Python integers.
    """
    if (input is None) == (lengths is None):
        raise TypeError("rnn_flops needs either an input or lengths=, and not both")
    module = unwrap(module)
    cell, config = _describe(module)
    if lengths is None:
        tokens = _tokens_in(module, input)
    else:
        each = _integers("lengths", lengths).flatten().tolist()
        _checks.integer("each sequence length", min(each, default=0))
        tokens = sum(each)
    return RNNFlops(*cost(cell, config, tokens))


def rnn_flops_array(
    kind: str,
    input_size: Integers,
    hidden_size: Integers,
    lengths: Integers,
    *,
    num_layers: Integers = 1,
    bidirectional: Integers = False,
    bias: Integers = True,
    proj_size: Integers = 0,
) -> RNNFlops[Tensor]:
    """Computes the forward cost of many RNN configurations and sequence lengths at once.

    Each argument but `kind` is a scalar, a list, an array or a tensor, and they broadcast against
    each other. A count that does not fit int64 raises OverflowError.

        costs = rnn_flops_array("LSTM", 32, [[64], [128]], [10, 20, 30])  # of shape (2, 3)

    Args:
        kind: "RNN", "GRU" or "LSTM".
        input_size: The number of input features.
        hidden_size: The number of features of the hidden state.
        lengths: The number of time steps.
        num_layers: The number of stacked layers.
        bidirectional: Whether each layer runs in both directions.
        bias: Whether the layers have biases.
        proj_size: The size of an LSTM's projection, or 0 for none.

    Returns:
        The counts, as int64 tensors of the broadcast shape.
    """
    cell = CELLS.get(kind.upper()) if isinstance(kind, str) else None
    if cell is None:
        raise ValueError(f"kind is {kind!r}; it must be one of {', '.join(CELLS)}")
    given = Config(input_size, hidden_size, num_layers, bidirectional, bias, proj_size)._asdict()
    arrays = {
        name: _integers(name, values, flags=name in ("bidirectional", "bias"))
        for name, values in (given | {"lengths": lengths}).items()
    }
    try:
        np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {tuple(a.shape)}" for name, a in arrays.items() if a.ndim)
        raise ValueError(f"the shapes do not broadcast: {shapes}") from None
    device = next((array.device for array in arrays.values() if not array.is_cpu), "cpu")
    *config, tokens = (array.to(device) for array in arrays.values())
    return RNNFlops(*cost_array(cell, Config(*config), tokens))


class RNNFlopMeter:
    """Keeps a running total of a recurrent module's forward cost over many batches.

        meter = RNNFlopMeter(nn.GRU(32, 64))
        meter.add(torch.tensor([10, 7, 3]))
        print(meter.total().flops)

    Args:
        module: An RNN, GRU or LSTM, or one of their cells.
    """

    def __init__(self, module: nn.Module) -> None:
        self._cell, self._config = _describe(unwrap(module))
        self._totals: dict[torch.device, Tensor] = {}

    def add(self, lengths: Integers) -> None:
        """Adds a batch to the total, on the device of `lengths` and without synchronising it.

        Args:
            lengths: The length of each sequence. A negative length raises here if it is on the CPU,
                but only in `total` on a GPU or in compiled code. An overflow raises in `total` too.
        """
        lengths = _integers("lengths", lengths)
        if lengths.is_cpu and lengths.numel() and not torch.compiler.is_compiling():
            _checks.integer("each sequence length", int(lengths.min()))
        if lengths.device not in self._totals:
            if backends.capturing(lengths.device):  # each replay would start again from zero
                raise RuntimeError(
                    f"the first add() on {lengths.device} cannot be captured in a CUDA graph; call "
                    "add() once before the capture, then reset()"
                )
            with torch.inference_mode(False):
                self._totals[lengths.device] = lengths.new_zeros(2)
        library.add_tokens_(self._totals[lengths.device], lengths)

    def total(self) -> RNNFlops[int]:
        """Returns the cost of all batches since the last reset. This synchronizes with the GPU."""
        tokens = 0
        for total in self._totals.values():
            count, faults = total.tolist()
            raise_faults(faults)
            tokens += count
        return RNNFlops(*cost(self._cell, self._config, tokens))

    def reset(self) -> None:
        """Sets the total to zero."""
        for total in self._totals.values():
            total.zero_()
