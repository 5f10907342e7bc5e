"""Applies a `Plan`: writes the folded weights, then replaces the BatchNorms."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchfast.fold.affine import Affine, Weights, absorb, exact_weights, to_float64
from torchfast.fold.plain import commit, overwrite_module_, plain, stored, transposed_groups
from torchfast.fold.planner import Plan
from torchfast.ops.fold import Fold, FoldError, fold_, round_folded


class UnstorableWeightsError(Exception):
    """`module` cannot store its folded weights, for example on overflow. Nothing was written."""

    def __init__(self, module: nn.Module, reason: str) -> None:
        super().__init__(reason)
        self.module = module


@torch.no_grad()
def rewrite_(plan: Plan, exact: Mapping[nn.Module, Weights]) -> None:
    copies = {module: plain(module) for module in {**plan.after, **plan.before}}
    folds: dict[nn.Module, Fold] = {}
    values: dict[nn.Module, dict[str, Tensor]] = {}  # for folds that the kernel cannot express
    for module, copied in copies.items():
        after = plan.after.get(module)
        if module in plan.before or module in exact:
            weight, bias = absorb(
                copied, exact_weights(module, exact), plan.before.get(module), after
            )
            values[module] = _rounded(module, copied.weight.dtype, weight=weight, bias=bias)
        elif module in plan.norms:
            values[module] = _merged_norm(
                module, copied, plan.norms[module].eps, plan.after[module]
            )
        else:
            folds[module] = _fold_of(copied, plan.after[module])
    replacements = {module: replacement_of(plan, module) for module in plan.into}
    try:
        fold_(list(folds.values()))
    except FoldError as error:
        raise UnstorableWeightsError(list(folds)[error.index], error.reason) from None

    for module, fold in folds.items():
        commit(module, copies[module], fold)
    for module, new in values.items():
        overwrite_module_(module, copies[module])
        for name, tensor in new.items():
            write_(module, name, tensor)
    for module, replacement in replacements.items():
        # Changed in place, so that unregistered references to the module see the change too.
        overwrite_module_(module, replacement)


def replacement_of(plan: Plan, norm: nn.Module) -> nn.Module:
    rest, order = plan.norms[norm].rest, plan.orders[norm]
    replacement: Any = rest(plain(norm)) if rest else nn.Identity()
    if order is not None:
        dense = _contiguous(order)
        replacement = nn.Sequential(dense, replacement) if rest else dense
    replacement.num_features = len(stored(norm, "running_mean")[0])
    replacement.eval()
    return replacement


def _contiguous(order: tuple[int, ...]) -> nn.Module:
    """Returns a module that copies a tensor so that its axes lie in memory in the given `order`.

    The shape stays the same. The module unpickles without torchfast.
    """
    graph = torch.fx.Graph()
    node = graph.call_method("permute", (graph.placeholder("input"), order))
    back = tuple(map(order.index, range(len(order))))
    # Unlike `contiguous`, this always copies, so that the result may be changed in place.
    node = graph.call_method("clone", (node,), {"memory_format": torch.contiguous_format})
    graph.output(graph.call_method("permute", (node, back)))
    return torch.fx.GraphModule({}, graph, "Contiguous")


def _fold_of(layer: Any, after: Affine) -> Fold:
    weight, bias = stored(layer, "weight", "bias")
    bias = weight.new_zeros(len(after.mean)) if bias is None else bias
    return Fold(weight, bias, *after.to(weight.device), transposed_groups(layer))


def _merged_norm(module: nn.Module, copied: Any, eps: float, after: Affine) -> dict[str, Tensor]:
    """The gamma and beta of a BatchNorm that absorbs the BatchNorm after it."""
    own, (scale, shift) = Affine.of_norm(copied, eps), after.scale_and_shift()
    if (own.gamma is None or own.beta is None) and not hasattr(copied, "affine"):
        raise UnstorableWeightsError(module, "it has no gamma and beta")
    gamma = scale if own.gamma is None else scale * to_float64(own.gamma)
    beta = shift if own.beta is None else shift + scale * to_float64(own.beta)
    return _rounded(module, own.mean.dtype, weight=gamma, bias=beta)


def _rounded(module: nn.Module, dtype: torch.dtype, **values: Tensor) -> dict[str, Tensor]:
    rounded = {name: round_folded(tensor, dtype) for name, tensor in values.items()}
    if not all(tensor.isfinite().all() for tensor in rounded.values()):
        raise UnstorableWeightsError(
            module, f"the folded weights are not finite, or overflow {dtype}"
        )
    return rounded


def write_(module: Any, name: str, values: Tensor) -> None:
    if (target := getattr(module, name)) is not None:
        target.copy_(values)
        return
    sibling = next(iter(module.state_dict(keep_vars=True).values()))
    setattr(module, name, nn.Parameter(values.to(sibling.device), sibling.requires_grad))
    if hasattr(module, "affine"):
        module.affine = True
