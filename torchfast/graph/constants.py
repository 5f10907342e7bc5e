"""Tensors that a model reads from caches, globals and closures, and that have no name.

A graph takes them as inputs, since they may be large or secret. Each is named by a hash of its
content, which stays the same whether a cache is filled or still empty.
"""

import ctypes
import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.common._internals import OperatorMode, operands
from torchfast.common._reach import tensors_in
from torchfast.common._running import Example, state_restored

PREFIX = "constant "
Kind = tuple[torch.dtype, tuple[int, ...]]


def constant_name(tensor: Tensor) -> str:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or not _is_dense(tensor):
        return "a constant"
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    digest = hashlib.sha256(f"{plain.dtype}{tuple(plain.shape)}".encode())
    if plain.nbytes:
        digest.update((ctypes.c_char * plain.nbytes).from_address(plain.data_ptr()))
    return PREFIX + digest.hexdigest()[:16]


def find_constants(
    model: nn.Module, example: Example, wanted: dict[str, Kind], training: bool
) -> dict[str, Tensor]:
    """Runs the model once to find tensors that it reads from caches, globals or closures.

    `wanted` maps each tensor's name, a hash of its content, to its dtype and shape. Returns by name
    a copy of each one that the run used.
    """
    with state_restored(model), torch.set_grad_enabled(training):
        for module in () if training else model.modules():
            module.training = False
        copied = example.map(Tensor.clone)  # The model may write to its arguments.
        with _Finder(wanted) as finder:
            output = copied.run(model)
        finder.collect(tensors_in(output))
    return finder.found


class _Finder(OperatorMode):
    def __init__(self, wanted: dict[str, Kind]) -> None:
        super().__init__()
        self.found: dict[str, Tensor] = {}
        self._missing = dict(wanted)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.collect(operands(*args, *(kwargs or {}).values()))
        return op(*args, **(kwargs or {}))

    def collect(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(_is_dense, tensors):
            is_candidate = (tensor.dtype, tuple(tensor.shape)) in self._missing.values()
            if is_candidate and (name := constant_name(tensor)) in self._missing:
                del self._missing[name]
                self.found[name] = tensor.detach().clone()  # The run may go on to overwrite it.


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
