"""The base class and helpers of the update rules. The reference for csrc/math/rules/rule.h."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

Scalar = float | Tensor
_NUMBERS = {float, int, bool}


class History(NamedTuple):
    """A parameter's step count, and whether it has had a gradient before."""

    steps: Tensor | None  # including this one
    started: Tensor | None  # 0 until the rule sets it, at the first gradient


class Batch(NamedTuple):
    """The lists of weights, gradients and state for one call of a fused optimizer of torch.

    `skip`, if given, is passed to it as `found_inf`.
    """

    weights: list[Tensor]
    gradients: list[Tensor]
    moments: list[list[Tensor]]  # a list for each of the rule's moments
    steps: list[Tensor]
    skip: Tensor | None


@dataclass(eq=False)
class Rule:
    """An update rule with the hyperparameters of one parameter group, which are its fields.

    The kernels select their rule by `name`, and read the fields by name. If no kernel has that
    name, the group is stepped in pure torch.
    """

    name: ClassVar[str]
    moments: ClassVar[tuple[str, ...]] = ()  # their keys in a parameter's optimizer state
    needs_step_count: ClassVar[bool] = False
    takes_sparse_gradients: ClassVar[bool] = False
    structured_fields: ClassVar[tuple[str, ...]] = ()  # non-numeric fields: see `kind`

    lr: Scalar
    weight_decay: Scalar
    maximize: bool

    def __post_init__(self) -> None:
        self.has_tensors = False
        if not _NUMBERS.issuperset(map(type, vars(self).values())):
            self._convert_to_numbers()

    def apply(
        self, weight: Tensor, gradient: Tensor, moments: Sequence[Tensor], history: History
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Returns a parameter's weight and moments after one step of this optimizer formula.

        `history` has the step count. Weight, gradient and moments are all float32, or all float64.
        """
        raise NotImplementedError

    @property
    def kind(self) -> object:
        """A key for the non-numeric structure of this optimizer formula, by default its class.

        The optimizer rebuilds its cached kernels when the key changes.
        """
        return type(self)

    @property
    def needs_started_flag(self) -> bool:
        """Whether each parameter needs a flag that tells if it has had a gradient before.

        It does if the first gradient is treated differently, as by SGD with dampening.
        """
        return False

    @property
    def steps_only_rows(self) -> bool:
        """Whether a step with a sparse gradient can leave most rows of the weight untouched.

        If so, it changes only the gradient's rows, and the rows whose moments are not 0.
        """
        return self.takes_sparse_gradients and is_zero(self.weight_decay)

    @property
    def has_fused_operator(self) -> bool:
        """Whether one of torch's fused optimizer operators supports these hyperparameters."""
        return False

    def apply_fused(self, batch: Batch) -> None:
        """Steps many parameters in place, by one of torch's fused operators."""
        raise NotImplementedError

    def on(self, device: torch.device) -> "Rule":
        """Moves tensor hyperparameters to `device`. For a GPU, CPU tensors become floats."""
        if not self.has_tensors:
            return self
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return dataclasses.replace(self, **{k: moved(v, device) for k, v in tensors.items()})  # type: ignore[arg-type]

    def has_only_numbers_but_lr(self) -> bool:
        """True if no field but `lr` is a tensor, as torch's fused operators require."""
        return not any(isinstance(v, Tensor) for name, v in vars(self).items() if name != "lr")

    def _convert_to_numbers(self) -> None:
        for name, value in list(vars(self).items()):
            if name in self.structured_fields:
                continue
            is_tensor = isinstance(value, Tensor)
            if not hasattr(value, "__float__") or (is_tensor and value.numel() != 1):
                raise TypeError(f"{name} of a parameter group must be one number, not {value!r}")
            if is_tensor:
                self.has_tensors = True
            elif type(value) not in _NUMBERS:
                setattr(self, name, float(value))


def moved(value: Tensor, device: torch.device) -> Scalar:
    """Returns a one-element hyperparameter tensor as a float32 or float64 scalar on `device`.

    A CPU tensor becomes a Python float if `device` is not the CPU.
    """
    if value.is_cpu and device.type != "cpu":
        return float(value)
    dtype = value.dtype if value.dtype is torch.float32 else torch.float64
    return value.detach().to(device).to(dtype).reshape(())


def is_zero(value: Scalar) -> bool:
    """True for the number 0. False for any tensor, since reading it might synchronize."""
    return not isinstance(value, Tensor) and value == 0


def times(coefficient: Scalar, values: Tensor) -> Tensor:
    """Returns `coefficient * values`, with the coefficient first cast to the values' dtype."""
    return (
        coefficient.to(values.dtype) if isinstance(coefficient, Tensor) else coefficient
    ) * values


def with_coupled_decay(gradient: Tensor, weight: Tensor, decay: Scalar) -> Tensor:
    """Returns `gradient + decay * weight`, which is weight decay as an L2 penalty.

    A decay of 0 returns the gradient unchanged, even where the weight is infinite.
    """
    if isinstance(decay, Tensor):
        return torch.where(decay != 0, gradient + times(decay, weight), gradient)
    return gradient if decay == 0 else gradient + times(decay, weight)


def with_decoupled_decay(weight: Tensor, fraction: Scalar) -> Tensor:
    """Shrinks a weight by a fraction of itself. An infinite one, such as a mask of -inf, stays."""
    return weight if is_zero(fraction) else times(1 - fraction, weight)


def spared_from_decay(decayed: Tensor, weight: Tensor, direction: Tensor) -> Tensor:
    """Returns `decayed`, but the undecayed `weight` where the step moves that away from 0.

    The step subtracts `direction`. This is cautious weight decay (Chen et al., 2025).
    """
    return torch.where(weight * direction < 0, weight, decayed)
