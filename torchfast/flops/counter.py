"""The dispatch mode and the function mode that count FLOPs during one run of a model."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from torchfast.common import _internals
from torchfast.common._internals import OperatorMode, operands, schema_of, written_by
from torchfast.common._running import deliver_signals
from torchfast.dry_run import control_flow
from torchfast.dry_run.internals import device_for_flex_attention
from torchfast.dry_run.meta_kernels import CACHE_SIZE, META, outline_of
from torchfast.dry_run.on_meta import MetaRun
from torchfast.dry_run.undo import Undo, gradients_kept
from torchfast.flops import attention, costs, internals, recurrent, rules
from torchfast.flops.masks import Masks
from torchfast.flops.totals import CostTotals

# torch decomposes these before a mode sees them, except inside a nested tensor's own code.
_COMPOSITE = {torch.ops.aten.linear.default, torch.ops.aten.matmul.default}

_backward_past_modes = _internals.transparent(torch.autograd.backward)


class Operators(OperatorMode):
    """A dispatch mode that adds the operation counts of each aten operator to `totals`.

    If `shapes` is given, it runs the operators on meta tensors instead of computing them.
    """

    def __init__(
        self, totals: CostTotals, undo: Undo, shapes: MetaRun | None, masks: Masks
    ) -> None:
        super().__init__()
        self._totals, self._undo, self._shapes, self._masks = totals, undo, shapes, masks
        self._user_rules = rules.user_rules()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._shapes and any(x.layout == torch.jagged for x in operands(*args)):
            return NotImplemented  # it is dispatched again as operators on the packed values
        if op in _COMPOSITE and not any(x.is_nested for x in operands(*args)):
            with self:
                return op.decompose(*args, **kwargs)
        deliver_signals()
        written = written_by(op, args, kwargs)
        self._undo.before(written)
        result = (
            self._shapes.run(op, args, kwargs, written) if self._shapes else op(*args, **kwargs)
        )
        self._undo.after(op, result)
        if not self._totals.muted:
            self._count(op, args, kwargs, result)
        return result

    def _count(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = schema_of(op).name
        short_name = name.removeprefix("aten::").removesuffix("_")
        if self._masks.follows_causal and not self._totals.in_backward:
            self._masks.watch(short_name, result)
        if name in attention.OPERATORS and name not in self._user_rules:
            self._totals.add(
                short_name, *attention.operator_cost(self._masks, name, op, args, kwargs)
            )
            return
        rule = self._user_rules.get(name) or rules.built_in_rule(op)
        if rule is costs.free:
            return
        # The size of a sparse or nested tensor does not tell its work.
        dense = self._shapes or all(
            x.layout == torch.strided and not x.is_nested for x in operands(*args)
        )
        if rule is None or not (dense or name in self._user_rules):
            self._totals.uncounted[name] += 1
        else:
            macs, elementwise = rule(args, kwargs, result)
            if (
                macs
                and name not in self._user_rules
                and any(x.is_complex() for x in operands(*args))
            ):
                macs *= 4  # (a + bi)(c + di) takes four real products
            self._totals.add(short_name, macs, elementwise)


# Functions whose operators differ by device or by mode, and so are counted as a whole.
_DROPOUTS = "dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_WHOLE: dict[str, costs.Rule] = dict.fromkeys(_DROPOUTS.split(), costs.free)
_WHOLE["rms_norm"] = costs.per_input


# The most frequent functions. In a shapes-only run without autograd, their calls are cached:
# `_calls` has each call's output metadata (None if in place) and the costs that it recorded.
_COMMON = {
    *(torch.conv2d, F.linear, F.batch_norm, F.layer_norm, F.relu, F.gelu, F.silu),
    *(Tensor.add, Tensor.add_, Tensor.mul),
}
_calls: dict[Any, tuple[Any, list[tuple[str, int, int]]]] = {}


class NeedsGradients(BaseException):
    """Raised if the model calls autograd while it is off. `except Exception` does not catch it."""


class Functions(TorchFunctionMode):
    """A `TorchFunctionMode` that counts attention, RNNs, dropout and `rms_norm` as whole calls.

    It also disables the transformer fast path. The mode stays active inside attention, and in the
    backward pass, where checkpoints recompute.
    """

    def __init__(self, totals: CostTotals, shapes: MetaRun | None, masks: Masks) -> None:
        super().__init__()
        self._totals, self._shapes, self._has_autograd = totals, shapes, torch.is_grad_enabled()
        self._caches_calls = shapes is not None and not (
            rules.user_rules() or shapes.values or masks.follows_causal
        )
        self._selective_checkpoints = internals.SelectiveCheckpoints()
        self._fused: dict[str, Callable[..., costs.CallCost]] = recurrent.FUNCTIONS | {
            "scaled_dot_product_attention": partial(attention.scaled_dot_product, masks),
            "flex_attention": partial(attention.flex, masks),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return _internals.transparent(func)(*args, **kwargs)
        if loop := control_flow.in_python(func):
            with self:
                return loop(*args, **kwargs)
        if (
            func is torch.autograd.backward
            or func is Tensor.backward
            or func is torch.autograd.grad
        ):
            return self._run_autograd(func, args, kwargs)
        if self._shapes and (device := device_for_flex_attention(func)):
            return device
        if func is torch.tensor and self._shapes and self._shapes.values:
            return self._constant(args, kwargs)
        if func in _COMMON and self._caches_calls and not torch.is_grad_enabled():
            return self._run_cached(func, args, kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if (name in self._fused or name in _WHOLE) and _is_torch_operator(func):
            if name in self._fused:
                return self._run_fused(name, func, args, kwargs)
            with self._totals.mute():
                result = func(*args, **kwargs)
            self._totals.add(name, *_WHOLE[name](args, kwargs, result))
            return result
        return func(*args, **kwargs)

    def _constant(self, args: Any, kwargs: Any) -> Tensor:
        """Runs `torch.tensor` on the CPU first, since on meta no operator would see the values."""
        if torch.device(kwargs.get("device") or "cpu") != META or kwargs.get("requires_grad"):
            return torch.tensor(*args, **kwargs)
        return torch.tensor(*args, **kwargs | {"device": "cpu"}).to(META)

    def _run_autograd(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not self._has_autograd:
            raise NeedsGradients
        if func is not torch.autograd.grad:
            gradients = kwargs.pop("gradient", kwargs.pop("grad_tensors", None))
            return self.run_backward(operands(args[0]), gradients, kwargs)
        with self:
            return self._totals.run_gradient_pass(
                partial(_internals.transparent(func), *args, **kwargs),
                is_backward=False,
                creates_graph=kwargs.get("create_graph", False),
            )

    def run_backward(self, roots: list[Tensor], gradients: Any, kwargs: Any) -> None:
        # A reentrant checkpoint, which runs within another pass, reads the gradients.
        with nullcontext() if self._totals.in_backward else gradients_kept(roots), self:
            self._totals.run_gradient_pass(
                partial(_backward_past_modes, roots, gradients, **kwargs),
                is_backward=True,
                creates_graph=kwargs.get("create_graph", False),
            )

    def _run_cached(self, func: Any, args: Any, kwargs: Any) -> Any:
        key = func, outline_of(args), tuple(kwargs), outline_of(tuple(kwargs.values()))
        if (known := _calls.get(key)) is not None:
            for entry in known[1]:
                self._totals.add(*entry)
            return self._shapes.make(known[0]) if self._shapes and known[0] else args[0]
        with self._totals.journal() as entries:
            result = func(*args, **kwargs)
        pure = all(tensor.is_meta for tensor in operands(*args, *kwargs.values()))
        if pure and args and not self._totals.muted and not self._totals.uncounted:
            if len(_calls) >= CACHE_SIZE:
                _calls.clear()
            _calls[key] = None if result is args[0] else outline_of(result), entries
        return result

    def _run_fused(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        inputs = operands(*args, *kwargs.values())
        is_attention = name.endswith("attention")
        if not is_attention and any(tensor.is_nested for tensor in inputs):
            self._totals.uncounted[f"aten::{name}"] += 1
            return func(*args, **kwargs)
        with self._totals.mute():
            cost = self._fused[name](*args, **kwargs)
        if not (is_attention and self._selective_checkpoints.is_replayed(name, inputs)):
            self._totals.add(name, cost.macs, cost.elementwise)

        def compute() -> Any:
            if not self._shapes or inputs[0].is_nested:
                with _internals.unwatched():  # flex_attention refuses to run under a mode
                    return func(*args, **kwargs)
            if is_attention and cost.shapes == [inputs[0].shape]:
                return torch.empty_like(inputs[0], device=META)  # the fused kernels keep its layout
            made = [torch.empty(shape, dtype=inputs[0].dtype, device=META) for shape in cost.shapes]
            return made[0] if len(made) == 1 else tuple(made)

        def count_backward() -> None:
            self._totals.add(name, cost.backward_macs, 0)
            if torch.is_grad_enabled():
                self._totals.uncounted[f"the double backward of {name}"] += 1

        with self._totals.mute():
            return _AsOneNode.apply(compute, count_backward, *inputs)


class _AsOneNode(torch.autograd.Function):
    """An autograd Function that runs `compute()`, and counts its backward pass without running it.

    The backward calls `count_backward()`, and returns zeros as the gradients of `inputs`.
    """

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], count_backward: Any, *inputs: Tensor) -> Any:
        ctx.count_backward = count_backward
        ctx.save_for_backward(*inputs)  # so that a checkpoint recomputes as far as it really would
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        ctx.count_backward()
        return None, None, *(torch.zeros_like(x) if needed else None for x, needed in inputs)


def _is_torch_operator(func: Any) -> bool:
    """False for another library's operator that only shares a name."""
    name = _internals.qualified_name(func, f"{getattr(func, 'namespace', 'aten')}::")
    return name.startswith(("aten::", "higher_order::"))


def backward_roots(tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs that have a gradient, and a gradient of ones for each."""
    roots = list({id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values())
    return roots, [torch.ones_like(root) for root in roots]
