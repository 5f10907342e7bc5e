"""The interface that torchfast's optimizers have in common. Their step is in step.py."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchfast.ops.attached import FusingOptimizer
from torchfast.ops.optim.rules import Rule
from torchfast.ops.optim.rules.rule import Scalar
from torchfast.optim import conversion, formats, internals, saving
from torchfast.optim import options as shared
from torchfast.optim.step import Stepper, whole_step


class FusedOptimizer(FusingOptimizer):
    """The base class of torchfast's optimizers.

    It adds to torch's optimizers gradient clipping, skipping of steps, low-precision moments, and
    the update of an attached EMA, all within `step`.
    """

    # This class replaces the `step` of the torch optimizer that follows it in the MRO. A subclass
    # implements `_rule`, and ends its constructor with `_configure`.

    # Moment keys that a state may hold even if the groups' current rules do not use them.
    _MOMENTS: ClassVar[tuple[str, ...]] = ()

    # Shared options that a subclass set before the constructor ran. The constructor's arguments
    # win.
    _early_options: Mapping[str, Any] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Turns a subclass's class attributes such as `max_grad_norm` into the options' defaults.

        The attributes are deleted, since they would hide the properties of the same names.
        """
        super().__init_subclass__(**kwargs)
        for name in shared.NAMES:
            if name in vars(cls) and not isinstance(value := vars(cls)[name], property):
                cls._early_options = {**cls._early_options, name: value}
                delattr(cls, name)

    def _get_option(self, name: str) -> Any:
        is_built = hasattr(self, "param_groups")
        return shared.read(self, name) if is_built else self._early_options.get(name)

    def _set_option(self, name: str, value: Any) -> None:
        if hasattr(self, "param_groups"):
            shared.write(self, name, value)
        else:
            self._early_options = {**self._early_options, name: value}

    def _rule(self, group: Mapping[str, Any]) -> Rule:
        """The update rule of a parameter group, with its present hyperparameters."""
        raise NotImplementedError

    def _groups_for(self, state_dict: dict[str, Any]) -> list[dict[str, Any]]:
        """The parameter groups into which this state is to be loaded."""
        return self.param_groups

    def _adapt_groups(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Returns a `state_dict` that is being loaded, for a subclass to fill in missing options.

        Its parameter groups are already in this optimizer's order. The base class changes nothing.
        """
        return state_dict

    def _moment_keys(self) -> tuple[str, ...]:
        own = (key for group in self.param_groups for key in self._rule(group).moments)
        return tuple(dict.fromkeys((*self._MOMENTS, *own)))

    def _add_default(self, name: str, value: Any) -> None:
        """Adds the option `name` to `defaults`, and to each parameter group that lacks it.

        It is for options that torch's class does not have, which stay out of the groups unless
        used.
        """
        self.defaults[name] = value
        for group in self.param_groups:
            group.setdefault(name, value)

    def _is_cautious(self, group: Mapping[str, Any]) -> bool:
        """Whether the parameter group has `cautious_weight_decay` on.

        A group loaded from torch's state_dict lacks the key, so the optimizer's default applies.
        """
        return bool(group.get("cautious_weight_decay", self.defaults.get("cautious_weight_decay")))

    def _configure(
        self,
        max_grad_norm: Scalar | None,
        skip_nonfinite: bool,
        moments: str = "float32",
        skip_grad_norm: Scalar | None = None,
    ) -> None:
        if formats.named(moments).is_rounded:
            self._add_default(formats.OPTION, moments)
        for group in self.param_groups:
            if formats.OPTION in group:
                formats.check_group(group[formats.OPTION], group, self._rule(group), stacklevel=3)
        skip_limit = shared.checked_limit(skip_grad_norm, "skip_grad_norm")
        given = shared.checked_limit(max_grad_norm), bool(skip_nonfinite), skip_limit
        for name, value in zip(shared.NAMES, given, strict=True):
            # Groups reused from an earlier optimizer may carry the option; the argument overrides
            # it.
            own = [group.get(name) for group in self.param_groups]
            brought = shared.agreed([value if each is None else each for each in own], name)
            setattr(self, name, value if shared.is_on(value) else brought)
        self._stepper, self._attached_emas = Stepper(), []
        self._stepper.sees_only_a_shard = internals.is_built_for_a_shard()
        if any(shared.is_on(shared.read(self, name)) for name in shared.NAMES):
            if self.defaults.get("differentiable"):
                raise ValueError(
                    "differentiable=True takes neither max_grad_norm nor a rule for skipping "
                    "steps (skip_nonfinite, skip_grad_norm)"
                )
            if self._stepper.sees_only_a_shard:
                raise ValueError(shared.ONLY_A_SHARD)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a parameter group, as torch's optimizers do.

        Args:
            param_group: The parameters and their options. The options for clipping and
                skipping are inherited from the other groups, and must not differ.
        """
        if hasattr(self, "_stepper") and isinstance(param_group, dict):
            for name in shared.NAMES:
                value = shared.read(self, name)
                own = param_group[name] if shared.is_on(param_group.get(name)) else value
                shared.agreed([value] * len(self.param_groups) + [own], name)
                if shared.is_on(value) or name in self.defaults:
                    param_group[name] = value
            if formats.OPTION in (whole := self.defaults | param_group):
                formats.check_group(whole[formats.OPTION], whole, self._rule(whole), stacklevel=2)
            self._stepper.notified_listeners = None
        super().add_param_group(param_group)

    @property
    def max_grad_norm(self) -> Any:
        """The global 2-norm that gradients are clipped to: a number, a tensor, or None."""
        return shared.checked_limit(self._get_option("max_grad_norm"))

    @max_grad_norm.setter
    def max_grad_norm(self, value: Scalar | None) -> None:
        self._set_option("max_grad_norm", shared.checked_limit(value))

    @property
    def skip_nonfinite(self) -> bool:
        """Whether a step with a gradient that is not finite is skipped."""
        return bool(self._get_option("skip_nonfinite"))

    @skip_nonfinite.setter
    def skip_nonfinite(self, value: bool) -> None:
        self._set_option("skip_nonfinite", bool(value))

    @property
    def skip_grad_norm(self) -> Any:
        """The global 2-norm above which a step is skipped: a number, a tensor, or None."""
        return shared.checked_limit(self._get_option("skip_grad_norm"), "skip_grad_norm")

    @skip_grad_norm.setter
    def skip_grad_norm(self, value: Scalar | None) -> None:
        self._set_option("skip_grad_norm", shared.checked_limit(value, "skip_grad_norm"))

    @property
    def skipped(self) -> Tensor:
        """Whether the last step was skipped, here or by a GradScaler, as a boolean tensor."""
        return self._stepper.skipped()

    def grad_norms(self) -> Tensor | None:
        """Returns each parameter's part of `grad_norm`, without reading the gradients again.

        Returns:
            A vector on the parameters' device, in the order of the groups, with 0 for a parameter
            that had no gradient. Under FSDP2 all ranks must ask for it.
        """
        return self._stepper.grad_norms()

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, unscaled and before clipping, on the parameters' device.

        It is None unless that step had an option for clipping or skipping. Reading the property
        does not synchronise with the GPU. It is infinite if a GradScaler has skipped the step.
        """
        clips_or_skips = any(shared.is_on(shared.read(self, name)) for name in shared.NAMES)
        return self._stepper.grad_norm(clips_or_skips)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If true, a GradScaler leaves the unscaling and the skipping to `step`.

        Code around the step then sees scaled gradients, so as in torch it is opt-in, except where a
        GradScaler cannot do that work itself: during graph capture, or for float16 gradients.
        """
        self._stepper.has_overflowed |= internals.is_asked_by_scaler()  # `step` resets it
        defaults = self.defaults
        if defaults.get("differentiable"):
            return False
        if (chosen := getattr(self, "_unscales_in_step", None)) is not None:
            return bool(chosen)
        if defaults.get("fused") or defaults.get("capturable") or self._stepper.is_capturing():
            return True
        gradients = (p.grad for group in self.param_groups for p in group["params"])
        has_float16 = any(each is not None and each.dtype is torch.float16 for each in gradients)
        self._stepper.awaits_scale = has_float16 and self._is_step_unobserved()
        return self._stepper.awaits_scale

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self._unscales_in_step = value

    def _is_step_unobserved(self) -> bool:
        """True if no user code, such as a hook, runs between a GradScaler and the fused step."""
        return type(self).step is FusedOptimizer.step and not internals.has_user_hooks(self)

    @whole_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clips the gradients, updates the weights, and updates an attached EMA.

        Args:
            closure: A function that runs the forward and backward passes and returns the loss.

        Returns:
            The closure's loss, or None without a closure.
        """
        if self.defaults.get("differentiable"):
            return internals.without_hooks(super().step.__func__)(self, closure)  # type: ignore[attr-defined]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._stepper.step(self)
        return loss

    def _patch_step_function(self) -> None:
        """torch calls this for each new optimizer, to give a subclass's own `step` its hooks."""
        if not getattr(type(self).step, "hooked", False):
            type(self).step = whole_step(type(self).step, is_overridden=True)  # type: ignore[method-assign]
        super()._patch_step_function()

    def state_dict(self) -> dict[str, Any]:
        """Returns the optimizer's state_dict, which the matching torch optimizer can load too.

        The exception is `moments="packed"`, which stores Adam's two moments in one tensor.
        """

        def export(_: Any, saved: dict[str, Any]) -> None:
            saving.export_(saved, self._moment_keys())
            if internals.is_saved_by_distributed_checkpoint():
                saving.drop_noise_counts_(saved, self, self._rule)

        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def convert_moments(self, moments: formats.FormatName) -> None:
        """Gives all groups another format of the moments, and converts the state at once.

        Args:
            moments: "float32", "bfloat16" or "packed".
        """
        for group in self.param_groups:
            formats.check_group(moments, group, self._rule(group), stacklevel=2)
        with self._stepper.lock:
            self._stepper.cache = None  # it holds the old tensors
            for options in (self.defaults, *self.param_groups):
                options[formats.OPTION] = moments
            for group in self.param_groups:
                format = formats.format_of(moments, self._rule(group))
                for parameter in filter(self.state.get, group["params"]):
                    own = formats.format_for(parameter, format)
                    conversion.convert_(self.state[parameter], self._moment_keys(), own, parameter)

    def state_dict_for_torch(self, device: torch.device | str = "cpu") -> dict[str, Any]:
        """Returns a state that torch's optimizer can load, whatever the format of the moments.

        Args:
            device: Where to put the two bfloat16 tensors that packed moments become, without loss.
        """
        saved = self.state_dict()
        saving.unpack_(saved, device)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the optimizer state. If it does not match, this raises and changes nothing.

        Args:
            state_dict: A state of this optimizer, or of the torch optimizer of the same name. Its
                moments are converted to the format that this optimizer has. If both have
                parameter names, the parameters are matched by name.
        """
        with saving.loading(self, self._rule, self._moment_keys()):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        saving.unwrap_moments_(self)
        if not hasattr(self, "_stepper"):  # `load_state_dict` calls this too
            self._stepper, self._attached_emas = Stepper(), []
            saving.upgrade_pickle_(self)
