"""The allocations of a dry run, with those that happen inside kernels."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from torchfast.common._internals import operands, schema_of
from torchfast.dry_run.allocations import Allocations, Block
from torchfast.dry_run.on_cpu import CpuRun
from torchfast.dry_run.undo import Undo
from torchfast.fold.training.internals import pack_hook
from torchfast.memory import measured
from torchfast.memory.scratch import promoted_copies, scratch_bytes

_CUDA_BLOCK = 512  # torch's CUDA allocator rounds each request up to this
_IN_PLACE_WITHOUT_A_MODE = "add", "scatter_add", "index_add", "index_put", "scatter"
_KNOWN_HOOKS = "torch.utils.checkpoint", "torchfast.fold.training.saving"


class Timeline(Allocations):
    """Records the allocations of a shapes-only run in order, including those inside kernels.

    `replaced` has the storages of the model's real tensors, which are not counted, since their
    substitutes in the run already are.

    Attributes:
        not_followed: What the run has met that may change its memory, and is not counted.
    """

    def __init__(self, run: CpuRun, undo: Undo, device: str, replaced: Collection[Any]) -> None:
        super().__init__(undo, _CUDA_BLOCK if device == "cuda" else 1)
        self.run, self._device, self._replaced = run, device, replaced
        self._is_training, self.not_followed = torch.is_grad_enabled(), set[str]()
        self._summands: list[Block] = []

    def _run(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        self._undo.before([tensor for tensor in written if self.run.has_values(tensor)])
        result = self.run.run(op, args, kwargs, written)
        if written and self._device == "cpu" and (size := promoted_copies(op, args)):
            now = self.advance("", schema_of(op).name.removeprefix("aten::"))
            self.reserve(size, "temporaries", "copies in the common dtype", "", now).freed = now + 1
        is_lstm = op is torch.ops.aten.mkldnn_rnn_layer.default
        if is_lstm and self._is_training and self.run.is_fake(result[0]):
            result = *result[:3], self.run.fake_like(measured.lstm_workspace(args[0], result[0]))
        for tensor in operands(*args, *kwargs.values()):  # an attribute, or a teacher's weight
            is_new = id(storage := tensor.untyped_storage()) not in self._live and tensor.ndim
            if is_new and not (self.run.is_fake(tensor) or storage in self._replaced):
                self.add(tensor, "weights", "a tensor that the model does not name", "")
        if (hook := pack_hook()) and getattr(hook, "__module__", "") not in _KNOWN_HOOKS:
            self.not_followed.add(
                "saved-tensor hooks; offloaded activations count as on the device"
            )
        return result

    def _record(self, op: Any, args: Any, result: Any, made: list[Tensor]) -> None:
        super()._record(op, args, result, made)
        now, (_, module, name) = len(self.moments) - 1, self.moments[-1]
        if name in _IN_PLACE_WITHOUT_A_MODE and self.phase == "backward" and args[0]._base is None:
            same_size = self.blocks[-1].bytes
            self._summands = [b for b in self.blocks_of(args[:1]) if b.bytes == same_size]
        if (scratch := scratch_bytes(op, args, result, self._device)) is None:
            self.not_followed.add(f"the scratch memory of {name}, which is too large to measure")
        elif scratch:
            self.reserve(scratch, "temporaries", f"inside {name}", module, now).freed = now + 1

    def advance(self, module: str, operator: str) -> int:
        # autograd adds a gradient to an earlier one in place, if that is no view and has no other
        # user; but never under a mode like this one.
        for block in self._summands:
            block.freed = None if block.freed is None else len(self.moments) - 1
        self._summands = []
        return super().advance(module, operator)

    def forget_since(self, moment: int) -> None:
        """Drops the history from the time index `moment` on, such as that of a warm-up step.

        Memory that was allocated since then and is still live counts as live from the start.
        """
        self.blocks = [b for b in self.blocks if b.born < moment or b.freed is None]
        del self.moments[moment:]
        for block in self.blocks:
            block.born = 0 if block.born >= moment else block.born
            block.freed = None if block.freed is None else min(block.freed, moment)
