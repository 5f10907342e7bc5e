"""The optimizer's step in pure torch, at the speed of torch's own fused operators."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from torchfast.ops import backends, internals
from torchfast.ops.memory import is_plain
from torchfast.ops.optim.walk import FACTOR, Hyper, Parameter, StepOptions, skip_flag

# The elements whose gradients are scaled together. On the CPU they then stay in the cache.
_BATCH_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 25}
_LARGE = 1 << 15


def sum_of_squares(gradients: Sequence[Tensor], device: torch.device, are_scaled: bool) -> Tensor:
    """The result is float64. A loss scale can take the squares past the range of float32."""
    if backends.is_asynchronous(device):
        return _sum_of_squares(gradients, device, torch.float64 if are_scaled else torch.float32)
    total = _sum_of_squares(gradients, device, torch.float32)
    return total if total.isfinite() else _sum_of_squares(gradients, device, torch.float64)


def _sum_of_squares(
    gradients: Sequence[Tensor], device: torch.device, least: torch.dtype
) -> Tensor:
    alike, products = defaultdict(list), []
    for gradient in gradients:
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        if least == torch.float32 and values.numel() >= _LARGE and _suits_blas(values):
            flat = values.view(-1)
            flat = flat.clone() if flat.data_ptr() % 64 else flat  # the bits depend on alignment
            products.append(flat.dot(flat))
        else:
            alike[values.device, values.dtype].append(values)
    total = torch.zeros((), dtype=torch.float64, device=device)
    if products:
        total += torch.stack(products).to(device).double().sum()
    for (_, dtype), tensors in alike.items():
        wide = torch.promote_types(dtype, torch.float32 if tensors[0].is_mps else least)
        norms = internals.norm_all(tensors, 2, dtype=wide)
        total += torch.stack(norms).to(device).double().square().sum()
    return total


def _suits_blas(values: Tensor) -> bool:
    """On the CPU a dot product is twice as fast as torch's norm, and more accurate."""
    is_float32 = values.is_cpu and values.dtype == torch.float32
    return bool(is_float32 and is_plain(values) and values.is_contiguous())


def suits_fused_hyper(hyper: Hyper) -> bool:
    """Whether torch's fused operators can take this group.

    They accept a tensor only for the learning rate. They also cannot read from the device whether a
    momentum buffer is new, which SGD with dampening needs.
    """
    has_tensors = any(isinstance(value, Tensor) for value in hyper[1:5])
    return not has_tensors and bool(hyper.is_adam or hyper.beta2 == 0)


def suits_fused_operators(parameter: Parameter) -> bool:
    weights = parameter.weights
    return (
        weights.device.type in _BATCH_ELEMENTS
        and weights.dtype in (torch.float32, torch.float64)
        and all(
            is_plain(t) and t.stride() == weights.stride() for t in (weights, *parameter.moments)
        )
        and torch.empty_like(weights, device="meta").stride() == weights.stride()
    )


class ForeachStep:
    """Steps a fixed list of parameters that suit torch's fused operators.

    The gradients of each step must have the dtypes and layouts of the given ones. Those operators
    would write scaled gradients back, so batches of gradients are scaled in memory that is
    kept between steps.
    """

    def __init__(self, parameters: Sequence[Parameter], gradients: Sequence[Tensor]) -> None:
        alike = defaultdict(list)
        for i, parameter in enumerate(parameters):
            weights = parameter.weights
            alike[weights.device, weights.dtype, parameter.group, len(parameter.moments)].append(i)
        self._batches: list[_Batch] = []
        for (device, *_), positions in alike.items():
            members, elements = {}, 0
            for i in positions:
                members[i] = parameters[i]
                elements += parameters[i].weights.numel()
                if elements >= _BATCH_ELEMENTS[device.type] or i == positions[-1]:
                    self._batches.append(_Batch(members, elements, gradients))
                    members, elements = {}, 0
        self._scratch: dict[object, Tensor] = {}

    def step(
        self, gradients: list[Tensor], hypers: list[Hyper], options: StepOptions, record: Tensor
    ) -> None:
        factor = record[FACTOR] if options.may_scale else None
        skip = skip_flag(record) if options.may_skip else None
        if not backends.is_asynchronous(record.device):
            if skip is not None and skip:
                return
            factor, skip = None if factor is None or factor == 1 else factor, None
        for batch in self._batches:
            own, device = [gradients[i] for i in batch.positions], batch.weights[0].device
            if factor is not None or not batch.can_read_gradients:
                own = batch.scaled(own, factor, self._scratch_for(batch.weights[0]))
            batch.step(
                own, hypers[batch.group].on(device), None if skip is None else skip.to(device)
            )

    def _scratch_for(self, weights: Tensor) -> Tensor:
        if (kind := (weights.device, weights.dtype)) not in self._scratch:
            with torch.inference_mode(False):
                self._scratch[kind] = weights.new_empty(max(b.elements for b in self._batches))
        return self._scratch[kind]


def _have_same_layout(gradient: Tensor, weights: Tensor) -> bool:
    is_ordinary = is_plain(gradient) and not gradient.is_neg()
    return is_ordinary and (gradient.dtype, gradient.stride()) == (weights.dtype, weights.stride())


class _Batch:
    def __init__(
        self, members: dict[int, Parameter], elements: int, gradients: Sequence[Tensor]
    ) -> None:
        parameters = list(members.values())
        self.positions, self.elements, self.group = list(members), elements, parameters[0].group
        self.weights = [parameter.weights for parameter in parameters]
        self._moments = [list(m) for m in zip(*(p.moments for p in parameters), strict=True)]
        self._steps = [parameter.steps for parameter in parameters if parameter.steps is not None]
        self.can_read_gradients = all(
            _have_same_layout(gradients[i], p.weights) for i, p in members.items()
        )
        self._views: list[Tensor] = []

    def scaled(
        self, gradients: list[Tensor], factor: Tensor | None, scratch: Tensor
    ) -> list[Tensor]:
        if not self._views:
            parts = scratch[: self.elements].split([weights.numel() for weights in self.weights])
            pairs = zip(parts, self.weights, strict=True)
            self._views = [part.as_strided(like.shape, like.stride()) for part, like in pairs]
        if factor is not None and scratch.is_cpu and self.can_read_gradients:
            factor = factor.to(scratch)
            for view, gradient in zip(self._views, gradients, strict=True):  # one pass, not two
                torch.mul(gradient, factor, out=view)
            return self._views
        internals.copy_all_(self._views, gradients)
        if factor is not None:
            scratch[: self.elements].mul_(factor.to(scratch.device))
        return self._views

    def step(self, gradients: list[Tensor], hyper: Hyper, skip: Tensor | None) -> None:
        lr = hyper.lr
        if isinstance(lr, Tensor):
            lr = lr.float() if backends.is_asynchronous(lr.device) else float(lr)
        common = {
            "lr": lr,
            "weight_decay": hyper.weight_decay,
            "maximize": hyper.maximize,
            "found_inf": skip,
        }
        if self._steps:
            one = self._steps[0].new_ones(()) if skip is None else 1 - skip
            internals.add_to_all_(self._steps, [one] * len(self._steps))
        if hyper.is_adam:
            first, second, *largest = self._moments
            (internals.fused_adamw_ if hyper.decoupled_decay else internals.fused_adam_)(
                *(
                    self.weights,
                    gradients,
                    first,
                    second,
                    largest[0] if largest else [],
                    self._steps,
                ),
                beta1=hyper.beta1,
                beta2=hyper.beta2,
                eps=hyper.eps,
                amsgrad=bool(largest),
                **common,
            )
        else:
            internals.fused_sgd_(
                *(self.weights, gradients, self._moments[0] if self._moments else []),
                momentum=hyper.beta1,
                dampening=hyper.beta2,
                nesterov=hyper.nesterov,
                is_first_step=False,
                **common,
            )
        increment_version(self.weights)  # torch's fused operators do not increment it
