"""Divides the parameter groups of transformers' Trainer between Muon and AdamW."""

import copy
import warnings
from collections.abc import Mapping
from itertools import islice, product
from typing import Any

from torch import Tensor, nn
from torch.utils.data import IterableDataset

from torchfast.common import _text
from torchfast.common._running import state_restored
from torchfast.optim import muon_groups

Groups = list[dict[str, Any]]


def groups_for(trainer: Any, options: dict[str, Any]) -> Groups:
    """Returns `muon_groups(trainer.model, **options)`: the parameter groups for Muon and AdamW.

    The first samples of the Trainer's data are the example input. If that fails, it warns and
    groups the parameters by the classes of their layers alone.
    """
    try:
        with state_restored(nn.Module()):  # for the random generators
            batch = _first_batch(trainer)
        return muon_groups(trainer.model, (), batch, **options)
    except Exception as error:  # some Trainers do not pass their batches to the model as they are
        reason = _text.brief(error)
    groups = muon_groups(trainer.model, **options)
    warnings.warn(
        f"only layers of known classes go to Muon, as the first batch gave no example: {reason}",
        stacklevel=2,
    )
    return groups


def _first_batch(trainer: Any) -> Mapping[str, Any]:
    data = trainer.train_dataset
    if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
        samples = list(islice(copy.deepcopy(data), 2))  # a stream must not lose them
    else:
        samples = [data[index] for index in range(min(len(data), 2))]
    batch: Mapping[str, Any] = trainer._get_collator_with_removed_columns(trainer.data_collator)(
        samples
    )
    return batch


def divided(chosen: Groups, groups: Groups, stock_groups: Groups) -> Groups:
    """Splits each of the Trainer's parameter `groups` into parts for Muon and for AdamW.

    `chosen`, the result of `muon_groups`, says where each parameter goes, but the Trainer's choice
    of weight decay holds. The AdamW parts get `betas` and `eps` from `stock_groups`, the groups of
    the Trainer's own optimizer.
    """
    found = []
    for (group, stock), choice in product(zip(groups, stock_groups, strict=True), chosen):
        names = {parameter: name for name, parameter in choice["params"]}
        if own := [(names[each], each) for each in group["params"] if each in names]:
            adams = {key: stock[key] for key in ("betas", "eps") if choice["rule"] == "adamw"}
            found.append(choice | adams | group | {"params": own})
    return found


def with_names(order: list[list[Tensor]], optimizer: Any, saved: dict[str, Any]) -> Any:
    """Returns `saved`, a Muon state_dict of torchfast 0.2, with `param_names` added to its groups.

    The names let `optimizer` load the saved grouping. Returns None if the state is of another kind
    or does not fit.

    `order` lists the parameters of each of the Trainer's groups, and each saved group has some of
    one list, in that order. The shapes of the moments tell them apart, and where they do not, the
    optimizer's present choice between Muon and AdamW does.
    """
    groups = [dict(group) for group in saved["param_groups"]]
    if any("param_names" in group or "rule" not in group for group in groups):
        return None
    own = {
        parameter: (name, group["rule"])
        for group in optimizer.param_groups
        for name, parameter in zip(group["param_names"], group["params"], strict=True)
    }

    def fits_next(group: dict[str, Any], parameter: Tensor) -> bool:
        keys = group["params"][len(group["param_names"]) :][:1]
        tensors = [t for key in keys for t in saved["state"].get(key, {}).values()]
        shapes = {t.shape for t in tensors if isinstance(t, Tensor) and t.ndim}
        return bool(keys) and shapes <= {parameter.shape}

    remaining = groups[::-1]
    for parameters in order:
        candidates: Groups = []
        while remaining and sum(len(group["params"]) for group in candidates) < len(parameters):
            remaining[-1]["param_names"] = []
            candidates.append(remaining.pop())
        for parameter in parameters:
            name, rule = own[parameter]
            if not (fitting := [group for group in candidates if fits_next(group, parameter)]):
                return None
            min(fitting, key=lambda group: group["rule"] != rule)["param_names"].append(name)
    return saved | {"param_groups": groups}
