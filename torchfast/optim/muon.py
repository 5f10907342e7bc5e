"""Muon, with AdamW for the groups that are no hidden matrices."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchfast.common import _checks
from torchfast.ops.optim import rules
from torchfast.ops.optim.muon.iteration import coefficients_of
from torchfast.ops.optim.muon.matrices import LR_FACTORS, matrices_of
from torchfast.ops.optim.rules.muon import MatrixOptions
from torchfast.optim.adam import adam_rule
from torchfast.optim.base import FusedOptimizer
from torchfast.optim.formats import FormatName
from torchfast.optim.internals import is_built_for_a_shard
from torchfast.optim.names import grouped_as_saved

_ADAMW_DEFAULTS = {"eps": 1e-8, "amsgrad": False, "maximize": False, "decoupled_weight_decay": True}
# Those of MatrixOptions that torch lacks. A loaded state changes the first only if it has the names
# of the parameters, and never the second, which describe the machine.
_LAYOUT_OPTIONS = "stacked", "split", "split_dim", "interleaved", "row_axes", "transposed"
_MACHINE_OPTIONS = "product_dtype", "scratch_bytes", "distributed"
_PRODUCT_DTYPES = None, torch.float16, torch.bfloat16, torch.float32, torch.float64


class DefaultChoice(str):
    """A string that marks a parameter group's `adjust_lr_fn` as only a default.

    An `adjust_lr_fn` that is passed to `Muon` overrides it.
    """


class Muon(FusedOptimizer, torch.optim.Muon):
    """`torch.optim.Muon` for a whole model, with one clipping, one skip and an attached EMA.

        optimizer = torchfast.optim.Muon(torchfast.optim.muon_groups(model), max_grad_norm=1.0)
        model(images).sum().backward()
        optimizer.step()

    It takes torch's arguments, with their defaults, and those below. The states of matrices load
    both ways. A parameter group may also have:

    - `"rule": "adamw"`, to take AdamW's step, with AdamW's `betas`, `eps` and `amsgrad`. `lr` and
      `weight_decay` default to this optimizer's;
    - `"stacked": True`, if its parameters are stacks of matrices, as of experts. Otherwise all axes
      after the first are flattened, as suits a conv's filters;
    - `"split"`, a number of equal parts or their lengths, to orthogonalise the parts of a fused
      weight apart. `"split_dim": 1` splits the columns and not the rows. With `"interleaved": True`
      the parts take turns: one element each, or the given lengths;
    - `"transposed": True`, if the columns are the layer's outputs, and `"row_axes"`, if more than
      one axis makes up the rows.

    Args:
        ns_coefficients: Three numbers, three for each of the `ns_steps`, or "polar_express".
        normuon_beta: Turns on NorMuon, with this decay for each row's mean square, such as 0.95.
        adamw_lr: The `lr` of the groups with AdamW's rule that have none of their own.
        adamw_betas: The `betas` of the groups with AdamW's rule that have none of their own.
        max_grad_norm: Clips the gradients to this global 2-norm, and leaves `.grad` as it is.
        skip_nonfinite: Skips a step in which any gradient is not finite.
        skip_grad_norm: Skips a step whose global norm is larger than this, or not finite.
        moments: How the moments are stored: "float32", "bfloat16" or "packed".
        cautious_weight_decay: Decays only the weights that the update moves towards 0.
        fused: Takes over a GradScaler's unscaling and skipping.
        product_dtype: The dtype of the iteration; by default float32 on the CPU, bfloat16 on ROCm,
            and float16 on other GPUs.
        scratch_bytes: The memory that is kept for the iteration, unless one parameter needs more.
        distributed: Under DDP, lets each rank orthogonalise only its share of the matrices.
    """

    _MOMENTS = *rules.Muon.moments, *rules.AmsGrad.moments

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] | str = (
            3.4445,
            -4.775,
            2.0315,
        ),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        normuon_beta: float | None = None,
        adamw_lr: float | Tensor | None = None,
        adamw_betas: tuple[float, float] | None = None,
        max_grad_norm: float | Tensor | None = None,
        skip_nonfinite: bool = False,
        skip_grad_norm: float | Tensor | None = None,
        moments: FormatName = "float32",
        cautious_weight_decay: bool = False,
        fused: bool | None = None,
        product_dtype: torch.dtype | None = None,
        scratch_bytes: int | None = None,
        distributed: bool = False,
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        for name, value in defaults.items():
            _checks.real(name, float(value))
        defaults |= {"nesterov": nesterov, "ns_coefficients": ns_coefficients, "eps": eps}
        defaults |= {"ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        flags = {"cautious_weight_decay": cautious_weight_decay, "distributed": distributed}
        defaults |= {name: True for name, is_on in flags.items() if is_on}
        own = {"fused": fused, "product_dtype": product_dtype, "scratch_bytes": scratch_bytes}
        defaults |= {name: value for name, value in own.items() if value is not None}
        rules_own = {"normuon_beta": normuon_beta, "adamw_lr": adamw_lr, "adamw_betas": adamw_betas}
        defaults |= {name: value for name, value in rules_own.items() if value is not None}
        _check_adamw(lr if adamw_lr is None else adamw_lr, adamw_betas or (0, 0), "adamw_")
        torch.optim.Optimizer.__init__(self, params, defaults)
        self._configure(max_grad_norm, skip_nonfinite, moments, skip_grad_norm)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a parameter group, to be stepped by Muon or, with `"rule": "adamw"`, by AdamW.

        A group whose options or parameter shapes do not suit that algorithm raises, and is not
        added.

        Args:
            param_group: The parameters and their options.
        """
        if isinstance(param_group, dict) and type(param_group.get("adjust_lr_fn")) is DefaultChoice:
            chosen = self.defaults["adjust_lr_fn"] or param_group["adjust_lr_fn"]
            param_group = param_group | {"adjust_lr_fn": "".join(chosen)}  # a plain str is saved
        if isinstance(param_group, dict) and param_group.get("rule") == "adamw":
            param_group.setdefault("lr", self.defaults.get("adamw_lr", self.defaults["lr"]))
            param_group.setdefault("betas", self.defaults.get("adamw_betas", (0.9, 0.999)))
            param_group.update(_ADAMW_DEFAULTS | param_group)
            _check_adamw(param_group["lr"], param_group["betas"], "")
        if isinstance(param_group, dict) and (
            keys := {"use_muon", "use_fallback"} & {*param_group}
        ):
            raise ValueError(
                f"a parameter group has {min(keys)}, a key that this Muon does not read; write "
                '"rule": "muon" or "adamw" instead'
            )
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        if isinstance(rule := self._rule(group), rules.Muon):
            _check(rule.matrices)
            if rule.matrices.distributed and is_built_for_a_shard():
                raise ValueError(
                    "ZeroRedundancyOptimizer divides the work itself; drop distributed=True"
                )
            first = sum(len(each["params"]) for each in self.param_groups)
            for i, parameter in enumerate(group["params"]):
                name = (
                    group["param_names"][i] if "param_names" in group else f"parameter {first + i}"
                )
                matrices_of(parameter.shape, rule.matrices, parameter, name)
        self.param_groups.append(group)

    def _rule(self, group: Mapping[str, Any]) -> rules.Rule:
        is_cautious = self._is_cautious(group)
        if (name := group.get("rule", "muon")) == "adamw":
            return adam_rule(group, is_cautious)
        if name != "muon":
            raise ValueError(f'the rule of a group must be "muon" or "adamw", not {name!r}')
        keys = *_LAYOUT_OPTIONS, *_MACHINE_OPTIONS, "normuon_beta"
        given = {key: group[key] for key in keys if key in group}
        if isinstance(given.get("split"), list):
            given["split"] = tuple(given["split"])
        iteration = _as_tuples(group["ns_coefficients"]), group["ns_steps"], group["eps"]
        return rules.Muon(
            *(group["lr"], group["weight_decay"], bool(group.get("maximize"))),
            momentum=group["momentum"],
            nesterov=bool(group["nesterov"]),
            matrices=MatrixOptions(*iteration, group["adjust_lr_fn"], **given),
            cautious_weight_decay=is_cautious,
        )

    def _groups_for(self, state_dict: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns the parameter groups into which `state_dict` is to be loaded.

        If it names its parameters, they are regrouped between Muon and AdamW as they were saved,
        whatever `muon_groups` has chosen. Otherwise the current groups are returned.
        """
        saved, regrouped = state_dict["param_groups"], grouped_as_saved(state_dict, self)
        if regrouped is None or not all("rule" in group for group in saved):
            return self.param_groups
        for group, source in zip(regrouped, saved, strict=True):
            for key in ("rule", *_LAYOUT_OPTIONS):
                group.pop(key, None)
                group.update({key: source[key]} if key in source else {})
        return regrouped

    def _adapt_groups(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Returns `state_dict` with the group options that it lacks taken from this optimizer.

        A state of `torch.optim.Muon` lacks "rule" and torchfast's other options. The options for
        matrix layout and hardware are always this optimizer's. Raises if a group was saved for Muon
        and is now AdamW's, or the reverse.
        """
        groups = [dict(group) for group in state_dict["param_groups"]]
        for index, (saved, own) in enumerate(zip(groups, self.param_groups, strict=False)):
            found = (
                saved.setdefault("rule", "adamw")
                if "ns_steps" not in saved and "betas" in saved
                else saved.get("rule", "muon")
            )
            if found != (needed := own.get("rule", "muon")):
                raise ValueError(f"group {index} of the state has the rule {found}, not {needed}")
            saved.update({key: own[key] for key in own.keys() - saved.keys() - {"param_names"}})
            for key in (*_LAYOUT_OPTIONS, *_MACHINE_OPTIONS):
                saved.pop(key, None)
                saved.update({key: own[key]} if key in own else {})
        return state_dict | {"param_groups": groups}


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _check_adamw(lr: Any, betas: Any, prefix: str) -> None:
    _checks.real(f"{prefix}lr", float(lr))
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"{prefix}betas must be two numbers from 0 to below 1, not {betas}")


def _check_coefficients(options: MatrixOptions) -> None:
    given = options.ns_coefficients
    is_table = given == "polar_express" or (isinstance(given, tuple) and given)
    steps: Any = coefficients_of(options._replace(ns_steps=1)) if is_table else [None]
    if not all(isinstance(step, tuple) and len(step) == 3 for step in steps):
        raise ValueError(
            'ns_coefficients must be three numbers, three for each step, or "polar_express", '
            f"not {given!r}"
        )
    for number in (number for step in steps for number in step):
        _checks.real("ns_coefficients", number, -1e6, 1e6)
    if (count := len(coefficients_of(options))) != options.ns_steps:
        raise ValueError(f"ns_coefficients has {count} steps, but ns_steps is {options.ns_steps}")


def _check(options: MatrixOptions) -> None:
    if _checks.integer("ns_steps", options.ns_steps) >= 100:
        raise ValueError(f"ns_steps must be less than 100, not {options.ns_steps}")
    _check_coefficients(options)
    _checks.real("eps", options.eps)
    _checks.integer("row_axes", options.row_axes, 1)
    if options.normuon_beta is not None and _checks.real("normuon_beta", options.normuon_beta) >= 1:
        raise ValueError(f"normuon_beta must be less than 1, not {options.normuon_beta}")
    _checks.integer("scratch_bytes", options.scratch_bytes, 1)
    for part in options.split if isinstance(options.split, tuple) else [options.split]:
        _checks.integer("split", part, 1)
    choices = {"adjust_lr_fn": LR_FACTORS, "split_dim": (0, 1), "product_dtype": _PRODUCT_DTYPES}
    for name, allowed in choices.items():
        if (value := getattr(options, name)) not in allowed:
            raise ValueError(f"{name} must be one of {list(allowed)}, not {value!r}")
