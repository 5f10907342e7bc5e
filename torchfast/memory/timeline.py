"""Records when each storage of a step is allocated and freed, and by whom."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchfast.common._internals import OperatorMode, operands, schema_of, written_by
from torchfast.flops.ledger import Ledger
from torchfast.flops.undo import Undo
from torchfast.memory.hollow import Hollow
from torchfast.memory.onednn import lstm_workspace
from torchfast.memory.scratch import scratch_bytes

_CUDA_BLOCK = 512  # torch's CUDA allocator rounds each request up to this


@dataclass(eq=False)
class Block:
    """One allocation. It is live from the moment `born` until before the moment `freed`."""

    bytes: int
    kind: str  # a field of MemoryReport
    name: str  # of the tensor, or of the operator that made it
    module: str
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    born: int = 0
    freed: int | None = None


class Timeline(OperatorMode):
    """A *moment* is one operator that allocates, with its inputs, its results and its scratch.

    Attributes:
        moments: The phase, the module and the operator of each.
    """

    def __init__(self, hollow: Hollow, undo: Undo, modules: Ledger, device: str) -> None:
        super().__init__()
        self.hollow, self._undo, self._modules, self._device = hollow, undo, modules, device
        self.phase, self._is_training = "forward", torch.is_grad_enabled()
        self.moments: list[tuple[str, str, str]] = [(self.phase, "", "")]
        self.blocks: list[Block] = []
        self._live: dict[int, tuple[Block, weakref.ref[Any]]] = {}
        self._summands: list[Block] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        written = written_by(op, args, kwargs)
        self._undo.before([tensor for tensor in written if not self.hollow.has(tensor)])
        result = self.hollow.run(op, args, kwargs, written)
        if op is torch.ops.aten.mkldnn_rnn_layer.default and self._is_training:
            result = *result[:3], self.hollow.like(lstm_workspace(args[0], result[0]))
        tensors = operands(*args, *kwargs.values())
        inputs = {id(tensor.untyped_storage()) for tensor in tensors}
        for tensor in () if inputs <= self._live.keys() else tensors:
            if tensor.ndim and not self.hollow.owns(tensor):  # an attribute, or a teacher's weight
                self.add(tensor, "weights", "a tensor that the model does not name", "")
        made = [t for t in operands(result) if id(t.untyped_storage()) not in inputs]
        if made:
            self._record(op, args, result, made)
        return result

    def _record(self, op: Any, args: Any, result: Any, made: list[Tensor]) -> None:
        name = schema_of(op).name.removeprefix("aten::")
        module = self._modules.current_module() if self.phase != "optimizer" else ""
        now = self.advance(module, name)
        for tensor in made:
            self.add(tensor, "temporaries", name, module, now)
        if scratch := scratch_bytes(op, args, result, self._device):
            self.blocks.append(
                Block(scratch, "temporaries", f"inside {name}", module, born=now, freed=now + 1)
            )
        if name == "add" and self.phase == "backward" and args[0]._base is None:
            self._summands = [
                b for b in self.blocks_of(args[:1]) if b.bytes == self.blocks[-1].bytes
            ]

    def advance(self, module: str, operator: str) -> int:
        """Begins a new moment, and returns its number."""
        # autograd adds a gradient to an earlier one in place, if that is no view and has no other
        # user; but never under a mode like this one.
        for block in self._summands:
            block.freed = None if block.freed is None else len(self.moments) - 1
        self._summands = []
        self.moments.append((self.phase, module, operator))
        return len(self.moments) - 1

    def add(self, tensor: Tensor, kind: str, name: str, module: str, born: int = 0) -> None:
        """Follows a tensor's storage until it is freed."""
        storage = tensor.untyped_storage()
        if (key := id(storage)) in self._live:
            return
        block = self.reserve(storage.nbytes(), kind, name, module, born)
        block.shape, block.dtype = tuple(tensor.shape), tensor.dtype
        self._live[key] = block, weakref.ref(storage, lambda _: self.free(self._live.pop(key)[0]))

    def reserve(self, size: int, kind: str, name: str, module: str, born: int = 0) -> Block:
        """Adds memory that no tensor of the run stands for."""
        size += -size % _CUDA_BLOCK if self._device == "cuda" else 0
        self.blocks.append(Block(size, kind, name, module, born=born))
        return self.blocks[-1]

    def free(self, block: Block) -> None:
        block.freed = len(self.moments)

    def blocks_of(self, tensors: Iterable[Tensor]) -> list[Block]:
        keys = (id(tensor.untyped_storage()) for tensor in tensors)
        return [self._live[key][0] for key in keys if key in self._live]

    def live_since(self, moment: int) -> list[Block]:
        return [block for block, _ in self._live.values() if block.born >= moment]

    def forget_since(self, moment: int) -> None:
        """Drops a stretch that only prepared the steady step. What it has left was always there."""
        self.blocks = [b for b in self.blocks if b.born < moment or b.freed is None]
        del self.moments[moment:]
        for block in self.blocks:
            block.born = 0 if block.born >= moment else block.born
            block.freed = None if block.freed is None else min(block.freed, moment)
