"""Folds a module that only scales, as DINOv2's LayerScale does, into the layer before it.

No forward is rewritten for that, so it also works in blocks that cannot be traced.
"""

import inspect
import operator
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import fx, nn

from torchfast.common._running import Example
from torchfast.fold.merge import export_branches, tracing
from torchfast.fold.merge.search import Merge, Search
from torchfast.fold.plain import has_user_hooks, is_computed
from torchfast.fold.record import Record
from torchfast.fold.report import Merged
from torchfast.ops.fold import round_folded

_PRODUCTS = operator.mul, operator.imul, torch.mul, "mul", "mul_"


def fold_(
    record: Record, names: Mapping[nn.Module, str], excluded: Collection[nn.Module]
) -> dict[nn.Module, Merged]:
    """Folds each module that only scales its input, such as LayerScale, into the layer before it.

    The pairs are found in the recorded run `record`, and `excluded` modules do not change. Returns
    a report row for each changed layer.
    """
    pairs: dict[tuple[nn.Module, nn.Module], list[Merge]] = defaultdict(list)
    for merge in Search(record, {}, {}, _refusal_reason, finds_all=True).merges:
        first, last = merge.steps
        assert first.module is not None
        pairs[first.module, last.scope[-1].module].append(merge)
    calls = [call.module for call in {call for step in record.steps for call in step.scope}]

    rows = {}
    for (layer, scale), merges in pairs.items():
        are_always_paired = len(merges) == len(record.calls[layer]) == calls.count(scale)
        is_free = not (layer in excluded or scale in excluded or layer in record.read_directly)
        if are_always_paired and is_free and not is_computed(layer) and _only_scales(scale):
            before = sum(p.numel() for module in (layer, scale) for p in module.parameters())
            if _set_merged_weights_(layer, merges[0]):
                _pass_input_through_(scale)
                macs, after = merges[0].macs_after, sum(p.numel() for p in layer.parameters())
                parts = names[layer], names[scale]
                rows[layer] = Merged(names[layer], parts, macs, macs, before, after)
    return rows


def _refusal_reason(merge: Merge) -> str | None:
    first, *others = merge.steps
    is_pair = first.module and [step.name.rstrip("_") for step in others] == ["mul"]
    return None if is_pair else "it is more than a layer and a scale"


def _only_scales(module: nn.Module) -> bool:
    """True if, for any input, the module returns the input times one of its own tensors."""
    if has_user_hooks(module) or any(module.children()):
        return False
    try:
        arguments = tracing.arguments_of(module, Example((torch.empty(0),), {}))
        with export_branches.record_export_checks() as checks_called:
            graph = tracing.trace(module, (), arguments)
    except (tracing.UntraceableError, TypeError):
        return False
    if (
        checks_called
        or len(arguments) != 1
        or tracing.depends_on_types(graph, module, (), arguments)
    ):
        return False
    nodes = list(graph.nodes)
    if [node.op for node in nodes[:2]] != ["placeholder", "get_attr"] or len(nodes) != 4:
        return False
    return nodes[2].target in _PRODUCTS and nodes[3].args == (nodes[2],)


def _pass_input_through_(module: nn.Module) -> None:
    """Makes the module an identity. Its parameters become non-persistent, readable buffers."""
    code = fx.Graph()
    code.placeholder("module_")
    code.output(code.placeholder(next(iter(inspect.signature(module.forward).parameters))))
    module.forward = tracing.bind(code, module)
    for name, parameter in list(module.named_parameters()):
        delattr(module, name)
        module.register_buffer(name, parameter.detach(), persistent=False)


def _set_merged_weights_(layer: nn.Module, merge: Merge) -> bool:
    """Gives `layer` the weights with the following scale folded in, as `merge` computes them.

    Returns False, and changes nothing, if the layer cannot store them. The parameters are replaced
    and not overwritten, since other modules may share them.
    """
    with torch.no_grad():
        convolution = merge.convolution()
    new, own = {}, dict(layer.named_parameters())
    if own.keys() != ({"weight", "bias"} if merge.geometry.has_bias else {"weight"}):
        return False
    for name, old in own.items():
        values = round_folded(getattr(convolution, name).clone(), old.dtype)
        new[name] = nn.Parameter(torch.empty_like(old.detach()).copy_(values), old.requires_grad)
    if not all(values.isfinite().all() for values in new.values()):
        return False
    for name, parameter in new.items():
        layer.register_parameter(name, parameter)
    return True
