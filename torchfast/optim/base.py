"""The step, the saving and the loading that torchfast's optimizers have in common.

A step goes from `FusedOptimizer._step` to `StepPlan` (plan.py), `OptimPlan` (ops/optim/plan.py),
the bindings (csrc/bindings/optim.h) and the kernels (csrc/cpu/optim.cpp or csrc/cuda/optim.cu). An
attached EMA joins the last stage through `OptimizerPass` (ema/stepping.py).
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _checks, _sharding
from torchfast.common._internals import call_uncompiled
from torchfast.ema.stepping import FusingOptimizer, OptimizerPass, clear_scaler_attributes
from torchfast.ops import backends, memory
from torchfast.ops.optim import walk as optim
from torchfast.ops.optim.walk import Hyper, StepOptions
from torchfast.ops.watch import ModelSnapshot
from torchfast.optim import state as states
from torchfast.optim.plan import StepPlan


class FusedOptimizer(FusingOptimizer):
    """A mixin that replaces the step of the torch optimizer that follows it among the bases."""

    # The keys of all moments that a parameter's optimizer state may hold.
    _MOMENTS: tuple[str, ...] = ()

    def _hyper(self, group: dict[str, Any]) -> Hyper:
        raise NotImplementedError

    def _moment_keys(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        """The moments that a step of this group uses."""
        raise NotImplementedError

    def _create_state(self, parameter: Tensor, group: dict[str, Any]) -> None:
        """Creates the missing optimizer state of a parameter that has a gradient."""
        raise NotImplementedError

    def _read_state(self, parameter: Tensor, group: dict[str, Any]) -> Any:
        """See `plan.StateReader`."""
        raise NotImplementedError

    def _require_complete(
        self, state: Mapping[str, Any], group: Mapping[str, Any], name: str
    ) -> None:
        """Raises if a parameter's optimizer state is only partly there."""

    def _configure(self, max_grad_norm: float | None, skip_nonfinite: bool) -> None:
        self.max_grad_norm, self.skip_nonfinite = max_grad_norm, skip_nonfinite
        self._forget_plan()
        if self.defaults["differentiable"] and (max_grad_norm is not None or skip_nonfinite):
            raise ValueError("differentiable=True takes neither max_grad_norm nor skip_nonfinite")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a parameter group, as torch's optimizers do.

        Args:
            param_group: The parameters and their options. It cannot set `max_grad_norm` or
                `skip_nonfinite`, because the gradient norm covers all groups.
        """
        for name in ("max_grad_norm", "skip_nonfinite"):
            if isinstance(param_group, dict) and param_group.get(name):
                raise ValueError(
                    f"{name} applies to all parameters at once, and cannot be set for a group. Nor "
                    "can it be used in ZeroRedundancyOptimizer, where a rank steps only its shard"
                )
        super().add_param_group(param_group)

    def _forget_plan(self) -> None:
        self._plan: StepPlan | None = None
        self._record: Tensor | None = None  # the gradient norm, clip factor and skip flag
        self._has_norm = False
        self._held_for_graphs: list[object] = []  # the memory that CUDA graphs replay on
        # A GradScaler then leaves the unscaling and the skipping to `step`.
        self._step_supports_amp_scaling = not self.defaults["differentiable"]

    @property
    def max_grad_norm(self) -> float | None:
        """The global 2-norm that gradients are clipped to. It may change between steps."""
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if value is not None and _checks.real("max_grad_norm", value) == 0:
            raise ValueError("max_grad_norm=0 would clip every gradient away; None clips nothing")
        self._max_grad_norm = None if value is None else float(value)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, unscaled and before clipping, on the parameters' device.

        It is None unless that step had `max_grad_norm` or `skip_nonfinite`. Reading the property
        does not synchronise with the GPU.
        """
        if self._record is None or not self._has_norm:
            return None
        is_wide = self._plan and self._plan.stepped and self._plan.stepped[0].dtype == torch.float64
        return self._record[optim.NORM].to(torch.float64 if is_wide else torch.float32, copy=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Unscales and clips the gradients, updates the weights, and updates an attached EMA.

        Args:
            closure: A function that runs the forward and backward passes and returns the loss.

        Returns:
            The closure's loss, or None without a closure.
        """
        if self.defaults["differentiable"]:
            torch_step = super().step.__func__  # type: ignore[attr-defined]
            is_hooked = getattr(torch_step, "hooked", False)  # the hooks have run already
            return (torch_step.__wrapped__ if is_hooked else torch_step)(self, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            call_uncompiled(self._step)  # torch.compile cannot trace the plan
        except Exception:
            clear_scaler_attributes(self)
            raise
        return loss

    def _step(self) -> None:
        hypers = [self._hyper(group) for group in self.param_groups]
        limit = self._max_grad_norm
        options = StepOptions(
            math.inf if limit is None else limit,
            limit is not None or bool(self.skip_nonfinite),
            bool(self.skip_nonfinite),
            _tensor_or_none(getattr(self, "grad_scale", None)),
            _tensor_or_none(getattr(self, "found_inf", None)),
        )
        plan, keep_alive = self._current_plan()
        if options.has_norm and plan.has_hidden_shards:
            raise TypeError(
                "FullyShardedDataParallel hides that its parameters are shards, so their global "
                "norm is unknown; use fully_shard, or neither max_grad_norm nor skip_nonfinite"
            )
        gradients = plan.gradients()
        plan.kernels.prepare(gradients, hypers, options, plan.describe)
        self._has_norm = options.has_norm
        self._last_step_skipped = plan.kernels.skip_flag if options.may_skip else None
        # An offloaded EMA would take a later increment for a write to the weights that it reads.
        plan.bump_versions(gradients)
        main_pass = OptimizerPass(plan.kernels)
        try:
            if plan.kernels.native and _is_own_step(type(self).step):
                self._offer_to_ema(main_pass)
        finally:  # the step is counted by now, so an error of the EMA must not cut it short
            main_pass.run_without_averages()
        del keep_alive

    def _current_plan(self) -> tuple[StepPlan, object]:
        """Returns a valid plan, and an object that keeps its tensors' memory alive."""
        plan = self._plan
        structure = [
            (len(group["params"]), self._moment_keys(group)) for group in self.param_groups
        ]
        device = self._record.device if self._record is not None else self._main_device()
        is_capturing = backends.capturing(device)
        if plan is not None and (keep_alive := plan.pin(self, structure)) is not None:
            if is_capturing:
                self._held_for_graphs.append((plan, keep_alive))
            return plan, keep_alive
        if is_capturing:
            raise RuntimeError(
                "the optimizer cannot plan while a CUDA graph is captured; take one step before "
                "the capture, with a gradient for each parameter that will have one"
            )
        self._check_and_conform_state()
        if self._record is None or self._record.device != self._main_device():
            self._record = optim.new_record(self._main_device())
        snapshot = ModelSnapshot()  # it holds the memory that the new plan reads
        self._plan = StepPlan(self, self._read_state, structure, self._record, snapshot)
        return self._plan, snapshot

    def _parameters(self) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
        position = 0
        for group in self.param_groups:
            names = group.get("param_names", ())
            for i, parameter in enumerate(group["params"]):
                yield names[i] if i < len(names) else f"parameter {position}", parameter, group
                position += 1

    def _main_device(self) -> torch.device:
        devices = (optim.counting_device(_sharding.local(p)) for _, p, _ in self._parameters())
        return next((device for device in devices if device.type != "cpu"), backends.CPU)

    def _check_and_conform_state(self) -> None:
        for name, parameter, group in self._parameters():
            state = self.state.get(parameter, {})
            if state or parameter.grad is not None:
                memory.require_readable(weights := _sharding.local(parameter), name)
                if memory.overlaps_itself(weights):
                    raise ValueError(f"{name} is expanded: its elements share memory. Clone it")
                self._require_complete(state, group, name)
                states.require_fit(state, self._MOMENTS, parameter, name)
        with torch.inference_mode(False), memory.writing(inference=False):
            for _, parameter, group in self._parameters():
                if parameter.grad is not None:
                    self._create_state(parameter, group)
                states.conform_(self.state.get(parameter, {}), self._MOMENTS, parameter)

    def state_dict(self) -> dict[str, Any]:
        """Returns a state that the torch optimizer can load too, with moments of float32 or
        more."""
        with self.register_state_dict_post_hook(lambda _, saved: self._export(saved), prepend=True):
            return super().state_dict()

    def _export(self, saved: dict[str, Any]) -> None:
        """Moves the step counts to the CPU, as torch keeps them unless fused or capturable."""
        for group in saved["param_groups"]:
            for key in () if group.get("fused") or group.get("capturable") else group["params"]:
                if isinstance(count := saved["state"].get(key, {}).get("step"), Tensor):
                    saved["state"][key] = saved["state"][key] | {"step": count.cpu()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the optimizer state. One that does not match raises, and changes nothing.

        Args:
            state_dict: A state of this optimizer, or of the torch optimizer of the same name.
        """
        moments: list[tuple[Tensor, str, Tensor]] = []

        def check(_: Any, saved: dict[str, Any]) -> None:
            moments.extend(self._checked_moments(saved))

        def restore_precision(_: Any) -> None:  # torch casts moments to the parameters' dtypes
            for parameter, key, moment in moments:
                self.state[parameter][key] = moment.to(
                    parameter.device, states.moment_dtype(parameter)
                )

        with ExitStack() as hooks:  # the user's own hooks see what torch's class would show them
            hooks.enter_context(self.register_load_state_dict_pre_hook(check))
            hooks.enter_context(
                self.register_load_state_dict_post_hook(restore_precision, prepend=True)
            )
            super().load_state_dict(state_dict)

    def _checked_moments(self, saved: dict[str, Any]) -> Iterator[tuple[Tensor, str, Tensor]]:
        sizes = [
            [len(g["params"]) for g in groups]
            for groups in (saved["param_groups"], self.param_groups)
        ]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the state's groups have {sizes[0]} parameters, not {sizes[1]}")
        for group in saved["param_groups"]:
            try:
                self._hyper({**_LATER_OPTIONS, **group})
            except KeyError as error:
                raise ValueError(
                    f"the state is not one of {type(self).__name__}: its groups lack {error}"
                ) from None
        keys = [(key, group) for group in saved["param_groups"] for key in group["params"]]
        for (key, group), (name, parameter, _) in zip(keys, self._parameters(), strict=True):
            state = saved["state"].get(key, {})
            self._require_complete(state, group, name)
            states.require_fit(state, self._MOMENTS, parameter, name)
            yield from ((parameter, k, state[k]) for k in self._MOMENTS if state.get(k) is not None)

    def __getstate__(self) -> dict[str, Any]:
        own = {"_max_grad_norm": self._max_grad_norm, "skip_nonfinite": self.skip_nonfinite}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_plan" not in vars(self):  # `load_state_dict` calls this too
            self._forget_plan()


# States of older versions of torch lack these, and get their defaults when they are loaded.
_LATER_OPTIONS = dict.fromkeys(("maximize", "nesterov", "amsgrad", "decoupled_weight_decay"), False)


def scalars(names: Sequence[str], values: Sequence[Any]) -> Sequence[Any]:
    """Checks that each hyperparameter is one number, and converts it unless it is a tensor."""
    if set(map(type, values)) == {float}:
        return values
    for name, value in zip(names, values, strict=True):
        if not hasattr(value, "__float__") or (isinstance(value, Tensor) and value.numel() != 1):
            raise TypeError(f"{name} of a parameter group must be one number, not {value!r}")
    return [value if isinstance(value, Tensor) else float(value) for value in values]


def _tensor_or_none(value: Any) -> Tensor | None:
    return _sharding.local(value) if isinstance(value, Tensor) else None


def _is_own_step(step: Any) -> bool:
    """Whether `step` is not overridden. An override may edit the weights before the EMA's turn."""
    return getattr(step, "__wrapped__", step) is FusedOptimizer.step
