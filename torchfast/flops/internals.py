"""Wraps the private torch APIs that FLOP counting needs: autograd, checkpoints, flex attention."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils import checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from torchfast.dry_run.internals import FLEX_ATTENTION


def is_called_by_checkpoint(backward: CodeType) -> bool:
    """Whether torch's checkpoint is among the callers, inside the innermost call of `backward`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not backward:
        if frame.f_globals is vars(checkpoint) and frame.f_code.co_name in _RECOMPUTERS:
            return True
        frame = frame.f_back
    return False


_RECOMPUTERS = ("recompute_fn", "backward")  # without and with `use_reentrant`


class SelectiveCheckpoints:
    """Applies the policies of selective checkpointing to attention calls.

    A policy decides per operator, but attention is counted as a whole call that runs no operator.
    """

    def __init__(self) -> None:
        self._decisions: dict[int, deque[bool]] = defaultdict(deque)

    def is_replayed(self, name: str, inputs: list[Tensor]) -> bool:
        """Whether selective checkpointing answers this attention call with a saved result.

        In the forward pass this is False, and the policy's decision for the function `name` is
        noted. The recomputation then reads the decisions in the same order.
        """
        for mode in reversed(_get_current_dispatch_mode_stack()):
            if isinstance(mode, checkpoint._CachingTorchDispatchMode):
                self._decisions[id(mode.storage)].append(_is_saved(mode.policy_fn, name, inputs))
                return False
            if isinstance(mode, checkpoint._CachedTorchDispatchMode):
                decisions = self._decisions[id(mode.storage)]
                return bool(decisions) and decisions.popleft()
        return False


def _is_saved(policy: Callable[..., Any], name: str, inputs: list[Tensor]) -> bool:
    """Whether a selective checkpointing `policy` saves the result of attention function `name`.

    It does if it saves any of the kernels that torch may choose for that function.
    """
    kernels: list[Any] = []
    if name == "flex_attention":
        kernels = [torch.ops.higher_order.flex_attention]
    elif name == "scaled_dot_product_attention":
        kinds = "flash_attention efficient_attention cudnn_attention flash_attention_for_cpu"
        kernels = [
            getattr(torch.ops.aten, f"_scaled_dot_product_{k}").default for k in kinds.split()
        ]
    context = checkpoint.SelectiveCheckpointContext(is_recompute=False)
    saving = True, checkpoint.CheckpointPolicy.MUST_SAVE, checkpoint.CheckpointPolicy.PREFER_SAVE
    return any(policy(context, kernel, *inputs[:3]) in saving for kernel in kernels)


class Blocks(NamedTuple):
    """A `BlockMask`: for each row of blocks, the number and the indices of the blocks in use."""

    partial: tuple[Tensor, Tensor]
    full: tuple[Tensor | None, Tensor]
    size: tuple[int, int]
    mask_mod: Callable[..., Tensor]

    @classmethod
    def of(cls, flat: Any) -> "Blocks | None":
        """Builds a `Blocks` from `flat`, the result of flex attention's `BlockMask.as_tuple()`.

        Returns None if flex attention was called without a block mask.
        """
        if flat is None or flat[-2] == sys.modules[FLEX_ATTENTION]._LARGE_SPARSE_BLOCK_SIZE:
            return None
        return cls(flat[2:4], flat[4:6], flat[-3:-1], flat[-1])


@contextmanager
def backward_visible_to_modes() -> Iterator[None]:
    """Makes function modes see `torch.autograd.backward`, as newer versions of torch do."""
    if "has_torch_function" in torch.autograd.backward.__code__.co_names:
        yield
        return
    run_engine = vars(torch.autograd)["_engine_run_backward"]

    def dispatch(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs.get("accumulate_grad") and has_torch_function(roots)):
            return run_engine(roots, *args, **kwargs)
        names = "grad_tensors", "retain_graph", "create_graph", "inputs"
        named = dict(zip(names, args, strict=True))
        named["inputs"] = named["inputs"] or None
        return handle_torch_function(torch.autograd.backward, roots, roots, **named)

    torch.autograd._engine_run_backward = dispatch  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.autograd._engine_run_backward = run_engine
