"""Records when each storage of a run is allocated and freed, and by whom."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from torchfast.common._internals import OperatorMode, operands, schema_of, written_by
from torchfast.common._running import deliver_signals
from torchfast.dry_run.internals import is_wrapper_subclass
from torchfast.dry_run.scopes import ModuleScopes
from torchfast.dry_run.undo import Undo


@dataclass(eq=False)
class Block:
    """One memory allocation, with its size and its lifetime.

    `born` and `freed` are positions in the run's sequence of allocating operators. The memory is
    live from `born` until just before `freed`, or to the end if that is None.
    """

    bytes: int
    kind: str  # a field of MemoryReport
    name: str  # of the tensor, or of the operator that made it
    module: str
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    born: int = 0
    freed: int | None = None


class Allocations(OperatorMode):
    """A dispatch mode that runs each operator, and records when storages are allocated and freed.

    Time is counted in *moments*: one for each operator that allocates, during which its inputs and
    results are all live. Sizes are rounded up to multiples of `granularity`.

    Attributes:
        moments: For each moment, the phase (such as "forward"), the module and the operator.
    """

    def __init__(self, undo: Undo, granularity: int = 1) -> None:
        super().__init__()
        self._undo, self._granularity, self.scopes = undo, granularity, ModuleScopes()
        self.phase = "forward"
        self.moments: list[tuple[str, str, str]] = [(self.phase, "", "")]
        self.blocks: list[Block] = []
        self._live: dict[int, tuple[Block, weakref.ref[Any]]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = operands(*args, *kwargs.values())
        if types and any(map(is_wrapper_subclass, tensors)):
            return NotImplemented  # it comes back as operators on the tensors inside
        if op.is_view:
            return op(*args, **kwargs)
        deliver_signals()
        result = self._run(op, args, kwargs, written_by(op, args, kwargs))
        self._undo.after(op, result)
        inputs = set(map(_storage_id, tensors))
        if made := [t for t in operands(result) if _storage_id(t) not in inputs | {None}]:
            self._record(op, args, result, made)
        return result

    def _run(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        self._undo.before(written)
        return op(*args, **kwargs)

    def _record(self, op: Any, args: Any, result: Any, made: list[Tensor]) -> None:
        name = schema_of(op).name.removeprefix("aten::")
        module = self.scopes.current() if self.phase != "optimizer" else ""
        now = self.advance(module, name)
        for tensor in made:
            self.add(tensor, "temporaries", name, module, now)

    def advance(self, module: str, operator: str) -> int:
        """Adds a point in time to the history, for `operator` in `module`. Returns its index."""
        self.moments.append((self.phase, module, operator))
        return len(self.moments) - 1

    def add(self, tensor: Tensor, kind: str, name: str, module: str, born: int = 0) -> None:
        """Records a tensor's storage as allocated from the time index `born` until it is freed.

        `kind` is the field of `MemoryReport` that it counts under; `name` and `module` label it.
        """
        storage = tensor.untyped_storage()
        if (key := id(storage)) in self._live:
            return
        block = self.reserve(storage.nbytes(), kind, name, module, born)
        block.shape, block.dtype = tuple(tensor.shape), tensor.dtype
        self._live[key] = block, weakref.ref(storage, lambda _: self.free(self._live.pop(key)[0]))

    def reserve(self, size: int, kind: str, name: str, module: str, born: int = 0) -> Block:
        """Records and returns an allocation of `size` bytes that is not tied to a tensor.

        It is live from the time index `born` until `free` is called. `kind` is the field of
        `MemoryReport` that it counts under; `name` and `module` label it.
        """
        self.blocks.append(Block(size + -size % self._granularity, kind, name, module, born=born))
        return self.blocks[-1]

    def free(self, block: Block) -> None:
        block.freed = len(self.moments)

    def blocks_of(self, tensors: Iterable[Tensor]) -> list[Block]:
        return [self._live[key][0] for key in map(_storage_id, tensors) if key in self._live]

    def live_since(self, moment: int) -> list[Block]:
        return [block for block, _ in self._live.values() if block.born >= moment]

    def history(self, kind: str) -> list[int]:
        """Returns the bytes in use of one `kind`, such as "weights", at each point in time."""
        changes = [0] * (len(self.moments) + 1)
        for block in self.blocks:
            if block.kind == kind:
                changes[block.born] += block.bytes
                changes[-1 if block.freed is None else block.freed] -= block.bytes
        return list(accumulate(changes[:-1]))


def _storage_id(tensor: Tensor) -> Any:
    return id(tensor.untyped_storage()) if tensor.layout == torch.strided else None
