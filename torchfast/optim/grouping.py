"""Decides which of a model's parameters Muon takes, and which AdamW."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchfast.common import _sharding, _text
from torchfast.common._contents import require_initialised
from torchfast.common._reach import leaves_in
from torchfast.common._wrappers import named_modules, require_module, unwrap

_CONVS = nn.modules.conv._ConvNd
_HEAD = re.compile(r"(^|[._])(heads?|classifier|score)($|[._])")
# In the name of a parameter that belongs to no layer, these mean a table and no linear map.
_TABLE = re.compile(r"emb|pos(?!t)|token|table|quer(y|ies)$|latents", re.IGNORECASE)


class _Choice(NamedTuple):
    rule: str
    reason: str
    decays: bool = True
    stacked: bool = False


class _Groups(list[dict[str, Any]]):
    """Parameter groups that print as a table of what went where."""

    rows: list[tuple[str, str, str, str]]

    def __str__(self) -> str:
        return _text.table(("Parameter", "Shape", "Rule", "Because it is"), self.rows)


def muon_groups(
    model: nn.Module,
    *,
    adamw: Iterable[str] = (),
    muon: Iterable[str] = (),
    split: Mapping[str, int | Sequence[int]] | None = None,
) -> list[dict[str, Any]]:
    """Gives hidden matrices to Muon, and embeddings, the output layer, norms and biases to AdamW.

        groups = torchfast.optim.muon_groups(model)
        print(groups)  # what went where, and why
        optimizer = torchfast.optim.Muon(groups, lr=1e-3)

    Muon's updates are scaled to the size of AdamW's, so one learning rate serves both. Norms and
    biases get no weight decay, and frozen parameters are left out. A name in the options is that of
    a parameter or of a module around it, and may have wildcards such as `*`.

    Args:
        model: The model, with or without wrappers. Under FSDP2, call this after `fully_shard`.
        adamw: Names of further parameters for AdamW, such as a second head.
        muon: Names of further matrices for Muon. `adamw` comes first where both match.
        split: For the name of a fused weight, such as QKV, the number of its equal parts or their
            lengths. Each part is orthogonalised by itself.

    Returns:
        The parameter groups for `Muon`.
    """
    require_module(model)
    require_initialised(model := unwrap(model))
    _sharding.refuse_fsdp1(model)
    modules = named_modules(model)
    owners: dict[Tensor, list[nn.Module]] = defaultdict(list)
    names: dict[Tensor, list[str]] = defaultdict(list)
    for module, paths in modules.items():
        for key, tensor in module.named_parameters(recurse=False):
            owners[tensor].append(_layer_of(module, paths[0], modules))
            names[tensor] += [f"{path}.{key}".lstrip(".") for path in paths]
    for_adamw, for_muon = (_matching(each, names).keys() for each in (adamw, muon))
    splits = {p: (split or {})[pattern] for p, pattern in _matching(split or {}, names).items()}
    outputs = _output_layers(model, modules)

    members, groups = defaultdict(list), _Groups()
    groups.rows = []
    for parameter, (name, *_) in names.items():
        if not parameter.requires_grad:
            continue
        choice = _choose(parameter, name, owners[parameter], outputs)
        if parameter in for_adamw:
            choice = choice._replace(rule="adamw", reason="named in adamw=")
        elif parameter in for_muon and not _is_vector(parameter):
            choice = _Choice("muon", "named in muon=", stacked=choice.stacked)
        if parameter in splits and choice.rule != "muon" and not _is_vector(parameter):
            raise ValueError(f"{name} is to be split, but goes to AdamW as {choice.reason}")
        options = _options(choice, splits.get(parameter), owners[parameter][0])
        members[tuple(options.items())].append((name, parameter))
        note = f", split into {options['split']}" if "split" in options else ""
        shape = "x".join(map(str, parameter.shape))
        groups.rows.append((name, shape, choice.rule, choice.reason + note))
    if not members:
        raise ValueError("the model has no parameters that require a gradient")
    groups += [{"params": own, **dict(options)} for options, own in members.items()]
    return groups


def _choose(
    parameter: Tensor, name: str, owners: list[nn.Module], outputs: set[nn.Module]
) -> _Choice:
    """A tied weight has several owners, and any of them can send it to AdamW."""
    is_listed = isinstance(owners[0], nn.ParameterDict | nn.ParameterList)
    key = ".".join(name.split(".")[-1 - is_listed :])
    if (
        _is_vector(parameter)
        or "bias" in key
        or key == "A_log"
        or isinstance(owners[0], nn.LayerNorm | nn.RMSNorm)
    ):
        return _Choice("adamw", "a bias, a scale or another vector", decays=False)
    if any(isinstance(owner, nn.Embedding | nn.EmbeddingBag) for owner in owners):
        return _Choice("adamw", "an embedding")
    if outputs.intersection(owners):
        return _Choice("adamw", "the output layer")
    if isinstance(owner := owners[0], _CONVS):
        is_depthwise = owner.groups > 1 and parameter.shape[1] == 1
        return (
            _Choice("adamw", "a depthwise filter") if is_depthwise else _Choice("muon", "a filter")
        )
    if _TABLE.search(key) or (key == "weight" and "Embedding" in type(owner).__name__):
        return _Choice("adamw", "an embedding")
    if parameter.ndim == 3:
        return _Choice("muon", "a stack of matrices", stacked=True)
    return _Choice("muon", "a hidden matrix")


def _options(
    choice: _Choice, split: int | Sequence[int] | None, owner: nn.Module
) -> dict[str, Any]:
    if choice.rule == "adamw":
        return {"rule": "adamw"} | ({} if choice.decays else {"weight_decay": 0.0})
    options: dict[str, Any] = {"rule": "muon", "adjust_lr_fn": "match_rms_adamw"}
    if choice.stacked:
        options["stacked"] = True
    if split is not None:
        options["split"] = tuple(split) if isinstance(split, Sequence) else split
        if _is_transposed_linear(owner):
            options["split_dim"] = 1
    return options


def _is_vector(parameter: Tensor) -> bool:
    return sum(size > 1 for size in parameter.shape) <= 1


def _is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's layer in transformers, which stores its outputs as columns."""
    return type(module).__name__ == "Conv1D"


def _layer_of(module: nn.Module, path: str, modules: Mapping[nn.Module, list[str]]) -> nn.Module:
    """The module itself, or the layer whose weight it computes."""
    if not isinstance(module, nn.utils.parametrize.ParametrizationList):
        return module
    layer = ".".join(path.split(".")[:-2])
    return next(each for each, paths in modules.items() if layer in paths)


def _output_layers(model: Any, modules: Mapping[nn.Module, list[str]]) -> set[nn.Module]:
    """What transformers or timm say; otherwise the last layer of each head, or the last of all."""
    for method in ("get_output_embeddings", "get_classifier"):
        found = getattr(model, method, lambda: None)()
        if named := [each for each in leaves_in(found) if isinstance(each, nn.Module)]:
            return {part for each in named for part in each.modules()}
    layers = [m for m in modules if isinstance(m, nn.Linear | _CONVS) or _is_transposed_linear(m)]
    heads = {
        path[: match.start(2)] + path[match.start(2) :].partition(".")[0]: layer
        for layer in layers
        if (match := _HEAD.search(path := modules[layer][0]))
    }
    is_bare = getattr(model, "base_model", None) is model  # a model of transformers without a head
    return set(heads.values() or ([] if is_bare else layers[-1:]))


def _matching(patterns: Iterable[str], names: Mapping[Tensor, list[str]]) -> dict[Tensor, str]:
    """The pattern that each parameter matches. One that matches none is an error."""
    found: dict[Tensor, str] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        own = {
            parameter: pattern
            for parameter, aliases in names.items()
            if any(
                fnmatchcase(name, each) for name in aliases for each in (pattern, f"{pattern}.*")
            )
        }
        if not own:
            raise ValueError(f"{pattern!r} matches no parameter and no module of the model")
        found |= own
    return found
