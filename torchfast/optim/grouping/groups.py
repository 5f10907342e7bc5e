"""muon_groups."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from torchfast.common import _sharding, _text
from torchfast.common._contents import require_initialised
from torchfast.common._running import Example
from torchfast.common._wrappers import named_modules, require_module, unwrap
from torchfast.optim.grouping import by_class, roles
from torchfast.optim.grouping.roles import Layout, Role
from torchfast.optim.muon import DefaultChoice

Names = Mapping[Tensor, list[str]]
Splits = Mapping[str, int | Sequence[int]]


class _Groups(list[dict[str, Any]]):
    """A list of parameter groups that prints as a table of each parameter's optimizer and why."""

    rows: list[tuple[str, str, str, str]]

    def __str__(self) -> str:
        return _text.table(("Parameter", "Shape", "Rule", "Because it is"), self.rows)


def muon_groups(
    model: nn.Module | Callable[..., Any],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    adamw: Iterable[str] = (),
    muon: Iterable[str] = (),
    split: Splits | None = None,
    interleaved: Splits | None = None,
) -> list[dict[str, Any]]:
    """Gives hidden matrices to Muon, and embeddings, output layers, norms and biases to AdamW.

        groups = torchfast.optim.muon_groups(model, images)
        print(groups)  # what went where, and why
        optimizer = torchfast.optim.Muon(groups, lr=1e-3)

    With an example, the model runs once without computing, which shows what each weight does.
    Without one, only layers of known classes go to Muon. Muon's updates are scaled to the size of
    AdamW's, so one learning rate serves both. Norms and biases get no weight decay, and frozen
    parameters are left out. A name in the options is that of a parameter or of a module around it,
    and may have wildcards such as `*`.

    Args:
        model: The model, which may be wrapped or on the meta device, or a method of it. Under
            FSDP2, call this after `fully_shard`.
        args: An example input: a tensor, or a tuple of arguments.
        kwargs: The example's keyword arguments.
        adamw: Names of further parameters for AdamW.
        muon: Names of further matrices for Muon. `adamw` comes first where both match.
        split: For the name of a fused weight, such as QKV, the number of equal parts of its
            outputs, or their lengths. Each part is orthogonalised by itself.
        interleaved: As `split`, for parts that take turns, such as Q, K and V head by head. The
            lengths are those of one turn.

    Returns:
        The parameter groups for `Muon`.
    """
    module: Any = getattr(model, "__self__", model)
    require_module(module)
    require_initialised(module := unwrap(module))
    _sharding.refuse_fsdp1(module)
    names, found = _roles_by_class(module, has_example := args is not None or kwargs is not None)
    if has_example:
        example = Example.of(() if args is None else args, kwargs)
        found = _with_observations(found, names, model, example)
    for parameter in _matching(muon, names).keys() - filter(roles.is_vector, names):
        if parameter.ndim > 2 and found[parameter].layout is None:
            raise ValueError(
                f"{names[parameter][0]} is named in muon=, but it is not known which of its axes "
                "form a matrix. Give an example on which the model multiplies by it"
            )
        found[parameter] = found[parameter]._replace(
            rule="muon", reason="named in muon=", decays=True
        )
    for parameter in _matching(adamw, names):
        found[parameter] = found[parameter]._replace(rule="adamw", reason="named in adamw=")
    splits = _splits(split or {}, False, names, found) | _splits(
        interleaved or {}, True, names, found
    )

    members, groups = defaultdict(list), _Groups()
    groups.rows = []
    for parameter, (name, *_) in names.items():
        if parameter.requires_grad:
            role = found[parameter]
            options = _options(role) | splits.get(parameter, {})
            members[tuple(options.items())].append((name, parameter))
            note = f", split into {options['split']}" if "split" in options else ""
            note += " interleaved" * ("interleaved" in options)
            groups.rows.append(
                (name, "x".join(map(str, parameter.shape)), role.rule, role.reason + note)
            )
    if not members:
        raise ValueError("the model has no parameters that require a gradient")
    groups += [{"params": own, **dict(options)} for options, own in members.items()]
    return groups


def _roles_by_class(model: nn.Module, has_example: bool) -> tuple[Names, dict[Tensor, Role]]:
    modules = named_modules(model)
    layers: dict[Tensor, list[nn.Module]] = defaultdict(list)
    names: dict[Tensor, list[str]] = defaultdict(list)
    for module, paths in modules.items():
        for key, tensor in module.named_parameters(recurse=False):
            layers[tensor].append(_layer_of(module, paths[0], modules))
            names[tensor] += [f"{path}.{key}".lstrip(".") for path in paths]
    outputs = set() if has_example else by_class.possible_outputs(model, modules)
    first, found = by_class.first_conv(model), {}
    for parameter, own in layers.items():
        role = by_class.role_by_class(parameter, names[parameter][0].rpartition(".")[2], own)
        if role.rule == "muon" and not outputs.isdisjoint(own):
            role = roles.as_output(role)
        found[parameter] = roles.FIRST_CONV if role == roles.FILTER and own[0] is first else role
    return names, found


def _with_observations(
    known: dict[Tensor, Role], names: Names, model: Any, example: Example
) -> dict[Tensor, Role]:
    from torchfast.optim.grouping.observing import observed_roles

    def kind_of(parameter: Tensor) -> Any:
        return re.sub(r"\d+", "", names[parameter][0]), parameter.shape

    seen = observed_roles(model, example)
    # An expert that the example does not reach is treated as its siblings are.
    siblings: dict[Any, Role] = {}
    for parameter, role in seen.items():
        if parameter in names:
            siblings[kind_of(parameter)] = min(
                role, siblings.get(kind_of(parameter), role), key=_muon_first
            )
    found = {}
    for parameter, role in known.items():
        is_table = role == roles.EMBEDDING or roles.is_vector(parameter)
        unseen = (
            role if not role.decays else Role("adamw", "in no product of the example", role.layout)
        )
        observed = seen.get(parameter) or siblings.get(kind_of(parameter), unseen)
        found[parameter] = role if is_table else observed
    return found


def _muon_first(role: Role) -> bool:
    return role.rule != "muon"


def _options(role: Role) -> dict[str, Any]:
    if role.rule == "adamw":
        return {"rule": "adamw"} | ({} if role.decays else {"weight_decay": 0.0})
    layout, usual = (role.layout or Layout())._asdict(), Layout()._asdict()
    options = {"rule": "muon", "adjust_lr_fn": DefaultChoice("match_rms_adamw")}
    return options | {key: value for key, value in layout.items() if value != usual[key]}


def _splits(
    patterns: Splits, is_interleaved: bool, names: Names, found: Mapping[Tensor, Role]
) -> dict[Tensor, dict[str, Any]]:
    """Returns, by weight, the Muon group options that split a fused weight, such as QKV, in parts.

    `patterns` maps name patterns to the number or the lengths of the parts, which alternate if
    `is_interleaved`. `names` and `found` hold each parameter's names and `Role`.
    """
    matches = {
        p: pattern for p, pattern in _matching(patterns, names).items() if not roles.is_vector(p)
    }
    homes = {p: (pattern, _matched_module(names[p], pattern)) for p, pattern in matches.items()}
    widest: dict[Any, int] = defaultdict(int)
    for parameter, home in homes.items():
        widest[home] = max(widest[home], _outputs(parameter, found[parameter]))
    splits = {}
    for parameter, pattern in matches.items():
        role, name, parts = found[parameter], names[parameter][0], patterns[pattern]
        if not (parameter.requires_grad and role.decays):
            continue
        if role.layout is None:
            raise ValueError(
                f"{name} is to be split, but it is not known which of its axes has the outputs. "
                "Give muon_groups an example on which the model multiplies by it"
            )
        if _outputs(parameter, role) < widest[homes[parameter]]:  # as LoRA's first factor
            continue
        if role.rule != "muon":
            raise ValueError(f"{name} is to be split, but goes to AdamW as it is {role.reason}")
        options: dict[str, Any] = {"split": tuple(parts) if isinstance(parts, Sequence) else parts}
        options |= {"split_dim": 1} if role.layout.transposed else {}
        takes_turns = is_interleaved or parts == role.interleaves > 1
        splits[parameter] = options | ({"interleaved": True} if takes_turns else {})
    return splits


def _outputs(parameter: Tensor, role: Role) -> int:
    stacked, row_axes, transposed = role.layout or Layout()
    first = parameter.ndim - 2 if stacked else 0
    return parameter.shape[
        slice(first + row_axes, None) if transposed else slice(first, first + row_axes)
    ].numel()


def _matched_module(aliases: list[str], pattern: str) -> str:
    """Returns the longest dotted prefix of a parameter's name that matches the glob `pattern`.

    That is the name of a module around the parameter, or of the parameter itself. `aliases` are the
    parameter's names, which are tried in order.
    """
    paths = (name.split(".") for name in aliases)
    prefixes = (".".join(path[:end]) for path in paths for end in range(len(path), 0, -1))
    return next(prefix for prefix in prefixes if fnmatchcase(prefix, pattern))


def _layer_of(module: nn.Module, path: str, modules: Mapping[nn.Module, list[str]]) -> nn.Module:
    """Returns the layer that a `ParametrizationList` belongs to, or any other `module` itself.

    `path` is the name of `module`, and `modules` maps each of the model's modules to its names.
    """
    if not isinstance(module, nn.utils.parametrize.ParametrizationList):
        return module
    layer = ".".join(path.split(".")[:-2])
    return next(each for each, paths in modules.items() if layer in paths)


def _matching(patterns: Iterable[str], names: Names) -> dict[Tensor, str]:
    """Maps each parameter to the last glob pattern that matches its name or a module around it.

    `names` has each parameter's names. Raises ValueError for a pattern that matches no parameter.
    """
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
