"""The `__call__` of a fused module. The module's own forward and hooks still run.

Around a conv's or a BatchNorm's forward, a function mode sees the call of `F.conv2d` or of
`F.batch_norm` with its real arguments, and checks there whether the proposed fusion applies.
"""

import math
import threading
import weakref
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchfast.fold.training import internals
from torchfast.fold.training.convolving import (
    Conv,
    ScaledConv,
    dtype_of_conv,
    geometry_of,
    why_not_folded,
)
from torchfast.fold.training.deferred import Deferred
from torchfast.fold.training.normalising import normalise
from torchfast.fold.training.saving import Recomputing
from torchfast.ops.batch_norm import IDENTITY, RELU, Activation, Normalisation

_CONVS = torch.conv1d, torch.conv2d, torch.conv3d
_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
_MODULE_LISTS = "before", "after", "after_activation"
_PLAIN = Tensor, nn.Parameter


@dataclass(frozen=True)
class Proposal:
    """The fusion that the example run suggests for one BatchNorm.

    Attributes:
        conv: The conv whose output only this BatchNorm reads, if any.
        activation: The activation that alone reads the BatchNorm's output, or IDENTITY.
        before: The modules whose hooks would see the conv's output.
        after: The modules whose hooks would see the values before the activation.
        after_activation: The modules whose hooks would see the activated values before saving.
        may_recompute: False if the activated values are written to later.
        is_frozen_class: True for a FrozenBatchNorm, which computes `x * scale + shift` in any mode.
    """

    norm: Any
    conv: Any
    activation: Activation
    before: tuple[Any, ...]
    after: tuple[Any, ...]
    after_activation: tuple[Any, ...]
    may_recompute: bool
    is_frozen_class: bool

    def for_module(self, module: nn.Module) -> "Proposal":
        """Returns a copy of this proposal that `module` can hold without a reference cycle.

        The copy drops `conv`, and holds weak proxies of `module` and of the modules whose hooks
        matter.
        """
        lists = {key: tuple(map(weakref.proxy, getattr(self, key))) for key in _MODULE_LISTS}
        norm = weakref.proxy(module) if module is self.norm else self.norm
        return replace(self, norm=norm, conv=None, **lists)  # type: ignore[arg-type]

    @property
    def uses_batch_statistics(self) -> bool:
        is_tracking = getattr(self.norm, "track_running_stats", True)
        return not self.is_frozen_class and (self.norm.training or not is_tracking)


class _Pass:
    """The state of one fused forward pass: its saved-tensor hooks and its lazy tensors.

    A part of the pass under other saved-tensor hooks gets its own state, and no lazy tensor is
    fused across the boundary. So activation checkpointing makes the same choices when it recomputes
    that part alone as in the first run.
    """

    def __init__(self, recomputes: bool) -> None:
        self.hooks = Recomputing() if recomputes and internals.can_push_hooks() else None
        self.pack_hook = self.hooks or internals.pack_hook()
        self.deferred: list[weakref.ref[Deferred]] = []


class _ThreadState(threading.local):
    current: Any = None  # the _Pass


_thread = _ThreadState()


class FusedCall:
    """Replaces a module's `__call__`, to fuse convs, BatchNorms and activations in training.

    `proposal` is the fusion for a conv or BatchNorm, and None for a module that only contains them;
    `recomputes` allows recomputing tensors in backward instead of saving them. The outermost such
    call installs the saved-tensor hooks, and at its end computes the lazy tensors still in use.
    """

    def __init__(self, module: nn.Module, proposal: Proposal | None, recomputes: bool) -> None:
        self._recomputes = recomputes
        self._module = weakref.ref(module)  # so that `del model` frees it at once
        self.proposal = proposal and proposal.for_module(module)
        self._is_norm = proposal is not None and module is proposal.norm

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return internals.plain_call(self._module())(*args, **kwargs)
        call = internals.plain_call(module := internals.called_module(own_module := self._module()))
        outer = _thread.current
        is_inside = outer is not None and outer.pack_hook is internals.pack_hook()
        if is_inside and self.proposal is None:
            return call(*args, **kwargs)
        is_excluded = internals.is_transformed() or internals.has_global_hooks()
        if module is not own_module or is_excluded or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        if is_inside:
            return self._call(call, args, kwargs)

        try:
            _thread.current = own = _Pass(self._recomputes)
            with own.hooks or nullcontext():
                result = self._call(call, args, kwargs)
            for deferred in (each for ref in own.deferred if (each := ref()) is not None):
                deferred.compute()  # still referenced, and the optimizer may change the weights
            return result.as_ordinary() if type(result) is Deferred else result
        finally:
            _thread.current = outer

    def _call(self, call: Any, args: Any, kwargs: Any) -> Any:
        proposal = self.proposal
        if proposal is None:
            return call(*args, **kwargs)
        if not self._is_norm:
            # With batch statistics and an activation, the conv's output is saved either way.
            is_needless = proposal.activation != IDENTITY and proposal.uses_batch_statistics
            if is_needless or internals.has_hooks(proposal.before):
                return call(*args, **kwargs)
        with (_NormMode if self._is_norm else _ConvMode)(proposal):
            return call(*args, **kwargs)


def _track_deferred(result: Any) -> Any:
    if type(result) is Deferred:
        _thread.current.deferred.append(weakref.ref(result))
    return result


def _are_plain_tensors(x: Any, *others: Any) -> bool:
    """Whether a call with these tensors may be fused; any other is left to torch and its errors.

    Grad mode must be on, and `x` must be a dense, nonempty float tensor. `x` and `others` (which
    may be None) must be on one device, and be neither inference tensors nor subclasses other than
    Parameter.
    """
    if type(x) not in _PLAIN or x.dtype not in _DTYPES or not torch.is_grad_enabled():
        return False
    device = x.device
    for each in (x, *others):
        if each is not None and (
            type(each) not in _PLAIN or each.device != device or each.is_inference()
        ):
            return False
    return x.layout is torch.strided and not x.is_nested and x.numel() > 0


class _ConvMode(TorchFunctionMode):
    def __init__(self, proposal: Proposal) -> None:
        self._proposal = proposal

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _CONVS and len(args) >= 3 and _are_plain_tensors(*args[:3]):
            x, weight, bias, *rest = args
            geometry = geometry_of(x, weight, *rest, **(kwargs or {}))
            if geometry and dtype_of_conv(x) is dtype_of_conv(weight):
                conv = Conv(x, weight, bias, geometry)
                uses_batch = self._proposal.uses_batch_statistics
                if min(conv.shape) > 0 and not why_not_folded(
                    conv.shape, weight.shape, geometry, uses_batch
                ):
                    return _track_deferred(conv.deferred())
        return function(*args, **(kwargs or {}))


class _NormMode(TorchFunctionMode):
    def __init__(self, proposal: Proposal) -> None:
        self._proposal = proposal

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = None
        if function is functional.batch_norm:
            result = self._batch_norm(args[0], Normalisation(*args[1:], **kwargs))
        elif function is Tensor.mul or function is Tensor.add:
            result = None if kwargs else self._affine(function, *args)
        return function(*args, **(kwargs or {})) if result is None else _track_deferred(result)

    def _batch_norm(self, x: Tensor, norm: Normalisation) -> Tensor | None:
        conv = _fusable_conv(x)
        if (
            conv
            and _is_valid_batch_norm(norm, conv.shape, conv.x)
            and not why_not_folded(conv.shape, conv.weight.shape, conv.geometry, norm.training)
        ):
            x.is_bypassed = True  # type: ignore[attr-defined]
            return self._after_fold(conv.with_batch_norm(norm, _thread.current.hooks))
        x = x.as_ordinary() if type(x) is Deferred else x
        return self._normalise(x, norm) if _is_valid_batch_norm(norm, x.shape, x) else None

    def _affine(self, function: Any, x: Tensor, operand: Any) -> Tensor | None:
        """Fuses the `mul` or `add` of a FrozenBatchNorm's `x * scale + shift`, or returns None."""
        is_product = type(x) is Deferred and type(x.source) is ScaledConv and x.computed is None
        output: Any = x.source.output if is_product else x  # type: ignore[attr-defined]
        conv = _fusable_conv(output)
        if not (conv and self._proposal.is_frozen_class and _are_plain_tensors(operand, conv.x)):
            return None
        per_channel = conv.shape[1], *[1] * (len(conv.shape) - 2)
        if operand.shape not in (per_channel, (1, *per_channel)) or operand.requires_grad:
            return None
        if dtype_of_conv(operand) is not conv.dtype or is_product != (function is Tensor.add):
            return None
        if not is_product:
            return ScaledConv(output, operand).deferred()
        output.is_bypassed = True
        norm = Normalisation(weight=x.source.scale.flatten(), bias=operand.flatten())  # type: ignore[attr-defined]
        return self._after_fold(conv.with_batch_norm(norm, _thread.current.hooks))

    def _after_fold(self, x: Tensor) -> Tensor:
        # ReLU saves its output alone, so there is nothing to gain.
        is_done = self._activation() in (IDENTITY, RELU)
        return x if is_done else self._normalise(x, Normalisation())

    def _activation(self) -> Activation:
        return IDENTITY if internals.has_hooks(self._proposal.after) else self._proposal.activation

    def _normalise(self, x: Tensor, norm: Normalisation) -> Tensor:
        # A hook may write to the output through `.data`, which no version counter would show.
        may_recompute = self._proposal.may_recompute and not internals.has_hooks(
            self._proposal.after_activation
        )
        hooks = _thread.current.hooks if may_recompute else None
        return normalise(x, norm, self._activation(), hooks)


def _fusable_conv(x: Any) -> Conv | None:
    if type(x) is Deferred and x.can_be_fused() and type(conv := x.source) is Conv:
        return conv if dtype_of_conv(conv.x) is conv.dtype else None
    return None


def _is_valid_batch_norm(norm: Normalisation, shape: Any, x: Tensor) -> bool:
    """True if torch would accept this `batch_norm` call. Others are left to torch, to raise."""
    if not _are_plain_tensors(x, *norm[:4]) or len(shape) < 2 or not norm.eps > 0:
        return False
    vectors = [each for each in norm[:4] if each is not None]
    if any(each.shape != (shape[1],) or each.dtype is not vectors[0].dtype for each in vectors):
        return False
    has_statistics = norm.running_mean is not None and norm.running_var is not None
    if has_statistics and (norm.running_mean.requires_grad or norm.running_var.requires_grad):  # type: ignore[union-attr]
        return False
    is_mixed = bool(vectors) and vectors[0].dtype is not x.dtype
    if is_mixed and not (x.itemsize == 2 and vectors[0].dtype is torch.float32):
        return False
    return math.prod(shape) > shape[1] if norm.training else has_statistics
