"""A lazy tensor, whose values are computed only if the next operation cannot be fused."""

from typing import Any, Protocol

import torch
from torch import Tensor

from torchfast.common._internals import tree_map_only
from torchfast.fold.training import internals
from torchfast.ops.internals import version_of

_METADATA = {
    *(Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
}
_OBSERVING_GRADIENTS = (
    Tensor.register_hook,
    Tensor.retain_grad,
    torch.autograd.grad,
    torch.autograd.backward,
)


class Source(Protocol):
    """The protocol of a postponed operation, whose result a lazy `Deferred` tensor stands for."""

    def compute(self) -> Tensor:
        """Runs the postponed operation without autograd, and returns its result."""

    def fuse(self, deferred: "Deferred", function: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Returns `function(deferred, *args, **kwargs)`, fused with the postponed operation.

        `deferred` is the lazy tensor that stands for this operation's result. Returns None if
        `function` cannot be fused.
        """


class Deferred(Tensor):
    """A lazy tensor: the result of the postponed operation `source`, which the next may fuse with.

    The first use that cannot be fused computes the values. A Deferred has its own autograd node, so
    the gradient is right even for a reader that bypasses `__torch_function__`, such as a custom
    Function or TorchScript.
    """

    source: Any
    pack_hook: Any  # the saved-tensor hook that was active when this tensor was made
    computed: Tensor | None = None  # the values
    ordinary: Tensor | None = None  # the values with their autograd history
    history: Any = None  # the `grad_fn` of `ordinary` for which this tensor's own node stands
    is_bypassed = False  # a reader has been fused, so its gradient does not come through here

    @staticmethod
    def of(source: Source, shape: Any, dtype: torch.dtype, device: torch.device) -> "Deferred":
        deferred: Any = internals.without_data(Deferred, shape, dtype=dtype, device=device)
        deferred.source, deferred.pack_hook = source, internals.pack_hook()
        return deferred

    def can_be_fused(self) -> bool:
        is_in_its_pass = self.pack_hook is internals.pack_hook()
        return self.computed is None and is_in_its_pass and torch.is_grad_enabled()

    def compute(self) -> Tensor:
        if self.computed is None:
            with torch.no_grad():
                self.computed = self.source.compute()
        return self.computed

    def as_ordinary(self) -> Tensor:
        if self.ordinary is None:
            with torch.inference_mode(False), torch.enable_grad():
                self.ordinary = _WithValues.apply(self)
            self.history = self.ordinary.grad_fn
        return self.ordinary

    def _follow_edits(self) -> None:
        """Keeps this lazy tensor's gradient right after its computed values were edited in place.

        `self.ordinary` is the real tensor with those values. If its `grad_fn` has changed, this
        tensor's gradient is routed through the new one.
        """
        if self.ordinary is not None and self.ordinary.grad_fn is not self.history:
            if internals.is_in_custom_function():  # the Function already holds the old node
                raise RuntimeError(
                    "a tensor that fuse_for_training_ has deferred was edited through a view, and "
                    "then given to an autograd.Function. Call fuse_for_training_ with an example "
                    "that takes this code path"
                )
            with torch.enable_grad(), internals.subclasses_ignored():
                _Redirected.apply(self, self.ordinary)
            self.history = self.ordinary.grad_fn

    @classmethod
    @internals.never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _METADATA and args[0].ordinary is None:
            with internals.subclasses_ignored():
                return function(*args, **kwargs)
        first = args[0] if args else None
        if type(first) is Deferred and first.can_be_fused():
            result = first.source.fuse(first, function, args[1:], kwargs)
            if result is not None:
                first.is_bypassed = True
                return result

        def ordinary(deferred: Deferred) -> Tensor:
            if (
                deferred.is_bypassed
                and deferred.ordinary is None
                and function in _OBSERVING_GRADIENTS
            ):
                raise RuntimeError(
                    "fuse_for_training_ has fused this tensor away, so its gradient is never "
                    "computed. Read the tensor in a module hook, or call fuse_for_training_ with "
                    "an example that takes this code path"
                )
            used.append(deferred)
            return deferred.as_ordinary()

        used: list[Deferred] = []
        args, kwargs = tree_map_only(Deferred, ordinary, (args, kwargs))
        result = function(*args, **kwargs)
        for deferred in used:
            deferred._follow_edits()
        return result

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Deferred, Deferred.compute, (args, kwargs or {}))
        return op(*args, **kwargs)


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deferred: Deferred) -> Tensor:
        return deferred.compute().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Redirected(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deferred: Deferred, ordinary: Tensor) -> Deferred:
        ctx.mark_dirty(deferred)
        return deferred

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def require_unmodified(tensor: Tensor, version: int) -> None:
    if version_of(tensor) != version:
        raise RuntimeError(
            "the input or weight of a layer that fuse_for_training_ has fused has been modified "
            "by an inplace operation, before the layer's output was read; use an out-of-place "
            "operation, or undo the fusion with report.remove()"
        )
