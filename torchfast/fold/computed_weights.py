"""Stores the weights that `weight_norm` and other parametrizations compute before each call."""

import math
from collections.abc import Collection, Mapping

from torch import nn

from torchfast.fold import probe
from torchfast.fold.plain import is_computed, overwrite_module_, plain, transposed_groups
from torchfast.fold.record import Record
from torchfast.fold.report import Merged


def store_(
    record: Record, names: Mapping[nn.Module, str], excluded: Collection[nn.Module]
) -> dict[nn.Module, Merged]:
    """Makes layers store the weight that a parametrization or hook, such as weight norm, computes.

    Covers each conv and Linear that the recorded run called, unless it is `excluded`. Returns a
    report row for each changed layer.
    """
    rows: dict[nn.Module, Merged] = {}
    for layer, (call, *_) in record.calls.items():
        if not (isinstance(layer, probe.LAYERS) and is_computed(layer)) or layer in excluded:
            continue
        old = dict(layer.named_parameters(names[layer]))
        overwrite_module_(layer, copied := plain(layer))
        positions = call.inputs if transposed_groups(layer) else call.outputs
        macs = sum(math.prod(each.shape) for each in positions[:1]) * copied.weight[0].numel()
        before, after = (sum(p.numel() for p in ps) for ps in (old.values(), copied.parameters()))
        rows[layer] = Merged(names[layer], (names[layer],), macs, macs, before, after)
    return rows
