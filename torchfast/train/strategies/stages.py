"""Cuts a sequential model into stages."""

import math
from functools import cache
from itertools import accumulate

from torch import nn

from torchfast.common._contents import all_tensors


def split(model: nn.Module, costs: dict[str, int], count: int) -> list[list[str]]:
    """Cuts an `nn.Sequential` into `count` pipeline stages, and returns each stage's layer names.

    The stages are balanced by `costs`, the work of each layer by name. Layers that share a tensor
    stay in one stage.
    """
    if type(model).forward is not nn.Sequential.forward:
        raise TypeError(f"a pipeline needs an nn.Sequential, not a {type(model).__name__}")
    names = list(model._modules)
    places: dict[int, list[int]] = {}
    for index, name in enumerate(names):
        for tensor in all_tensors(model.get_submodule(name)):
            places.setdefault(id(tensor), []).append(index)
    # A stage begins at a layer with tensors, so that each has something to train.
    starts = {own[0] for own in places.values()} - {
        min((own[0] for own in places.values()), default=0)
    }
    cuts = sorted(starts - {i for own in places.values() for i in range(own[0] + 1, own[-1] + 1)})
    if len(cuts) < count - 1:
        raise ValueError(
            f"the model can be cut into {len(cuts) + 1} stages at most, not {count}, since each "
            "stage needs parameters or buffers that no other stage shares; use fewer workers"
        )
    before = [0, *accumulate(costs.get(name, 0) + 1 for name in names)]

    @cache
    def best(start: int, stages: int) -> tuple[float, tuple[int, ...]]:
        ends = [len(names)] if stages == 1 else [cut for cut in cuts if cut > start]
        rests = [(end, best(end, stages - 1) if stages > 1 else (0, ())) for end in ends]
        choices = [
            ((before[end] - before[start]) ** 2 + cost, (end, *rest)) for end, (cost, rest) in rests
        ]
        return min(choices, default=(math.inf, ()))

    ends = best(0, count)[1]
    return [names[start:end] for start, end in zip((0, *ends), ends, strict=False)]
