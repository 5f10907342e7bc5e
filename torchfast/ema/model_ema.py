"""ModelEMA."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchfast import _checks, _sharding
from torchfast._modules import public_attributes, require_module, unwrap
from torchfast.ema import state as states
from torchfast.ema import transfer
from torchfast.ema.cadence import Cadence, as_schedule
from torchfast.ema.count import UpdateCount
from torchfast.ema.pairing import Pairing
from torchfast.ema.recipe import Policy, Recipe
from torchfast.ema.schedules import Schedule
from torchfast.ema.stepping import StepListener
from torchfast.ops import backends


class ModelEMA:
    """An exponential moving average of everything in a model's state_dict.

        ema = ModelEMA(model)
        ema.update(model)  # after each optimizer step
        ema.ema(images)  # a plain copy of the model, in eval mode

    Args:
        decay: A number, which is ramped up as `decay * (1 - exp(-n / tau))`; a schedule, which is
            used as it is; or a list of either, for several averages.
        tau: The length of that ramp. 0 makes the decay constant.
        updates: The count to begin with.
        start: Up to this update the average follows the model. The schedule begins after it.
        every: The average moves at every Nth update only, by the N decays compounded.
        policy: "average", "copy" or "ignore" by name pattern, or as a function of name and tensor.
        trainable_only: Shares all but the trainable parameters with the model.
        skip_nonfinite: Leaves out a step with non-finite weights, and counts it in `skipped`.
        dtype: float32, float64, or bfloat16, which is rounded stochastically.
        device: Where the average is kept.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: float | Schedule | Sequence[float | Schedule] = 0.9999,
        tau: float = 2000,
        updates: int = 0,
        *,
        start: int = 0,
        every: int = 1,
        policy: Policy | None = None,
        trainable_only: bool = False,
        skip_nonfinite: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        require_module(model)
        _sharding.reshard(model)
        self._cadence = Cadence.of(decay, tau, start, every)
        self._count = UpdateCount(_checks.integer("updates", updates))
        self._recipe = Recipe.of(model, policy, trainable_only, dtype)
        self._guard = skip_nonfinite
        self.skipped = 0
        self.emas = [self._recipe.first_average(model, device) for _ in self._cadence.decays]
        self._forget_model()
        self._paired_with(model)

    def _forget_model(self) -> None:
        """Sets everything that a copy or a pickle goes without."""
        self._lock = threading.Lock()
        self._in_graphs: list[object] = []
        self._pairing: Pairing | None = None
        self._listener: StepListener | None = None
        self._is_applied = False

    @property
    def ema(self) -> nn.Module:
        return self.emas[0]

    @ema.setter
    def ema(self, average: nn.Module) -> None:
        self.emas[0] = average

    @property
    def decays(self) -> tuple[Schedule, ...]:
        return tuple(self._cadence.decays)

    @property
    def decay(self) -> Schedule:
        return self._cadence.decays[0]

    @decay.setter
    def decay(self, decay: float | Schedule) -> None:
        self._cadence.decays[0] = as_schedule(decay)

    @property
    def updates(self) -> int:
        return self._count.get()

    @updates.setter
    def updates(self, value: int) -> None:
        self._count.set(_checks.integer("updates", value))

    def update(self, model: nn.Module | None = None) -> None:
        """Counts an update, and moves the average towards `model` (by default the last one)."""
        if torch.compiler.is_compiling():  # the plan is not traceable, and needs no compiling
            return torch.compiler.disable(self._update)(model)
        return self._update(model)

    def _update(self, model: nn.Module | None) -> None:
        with self._lock:
            self._refuse_while_applied()
            pairing, pinned = self._paired_with(model)
            dithered = self._recipe.dtype is torch.bfloat16
            if backends.capturing(pairing.device):
                if self._guard:
                    raise RuntimeError("skip_nonfinite cannot be used inside a CUDA graph")
                self._in_graphs.append(pinned)  # replays must never write to freed memory
                n = self._count.advance_in_graph()
                pairing.update(self._cadence.weights_in_graph(n), n if dithered else -1, False)
                return
            count = self.updates + 1
            weights = self._cadence.weights(count)
            if weights and not pairing.update(weights, count if dithered else -1, self._guard):
                self.skipped += 1
            else:
                self._count.set(count)

    def _paired_with(self, model: nn.Module | None) -> tuple[Pairing, object]:
        """A pairing that is up to date, and the object that keeps its memory alive."""
        pairing = self._pairing
        if model is None:
            if pairing is None:
                raise ValueError("a copied or unpickled ModelEMA has no model; call update(model)")
            model = pairing.model
        while True:
            same = pairing and pairing.model is model and pairing.copies == self.emas
            if pairing and same and (pinned := pairing.watch.pin()) is not None:
                return pairing, pinned
            if pairing and backends.capturing(pairing.device):
                raise RuntimeError("the model has changed; call update() once before the capture")
            require_module(model)
            _sharding.reshard(model)
            pairing = self._pairing = Pairing(model, self.emas, self._recipe)
            self._count.reserve(pairing.device)

    def attach(self, optimizer: torch.optim.Optimizer) -> "ModelEMA":
        """Updates after each step that `optimizer` really takes, until `detach`."""
        if self._listener:
            raise ValueError("the EMA is attached already, and would update twice; detach() it")
        self._listener = StepListener(optimizer, self._refuse_while_applied, self.update)
        return self

    def detach(self) -> None:
        if self._listener:
            self._listener.remove()
        self._listener = None

    @contextmanager
    def applied(self, index: int = 0) -> Iterator[nn.Module]:
        """Puts an average into the live model, and afterwards the live weights, bit for bit."""
        with ExitStack() as stack:
            with self._lock:
                self._refuse_while_applied()
                model = self._paired_with(None)[0].model
                stack.callback(setattr, self, "_is_applied", False)
                self._is_applied = True
                stack.enter_context(transfer.lent(self.emas[index], model, self._recipe))
            yield model

    def copy_to(self, model: nn.Module, index: int = 0) -> None:
        """Overwrites the weights of `model` with an average."""
        require_module(model)
        with self._lock:
            if self._pairing and unwrap(model) is unwrap(self._pairing.model):
                self._refuse_while_applied()
            transfer.copy_into(self.emas[index], model, self._recipe)

    def _refuse_while_applied(self) -> None:
        if self._is_applied:
            raise RuntimeError(
                "inside `with ema.applied()` the model holds the average, not its live weights; "
                "update, step, save or load after the block"
            )

    def update_attr(
        self,
        model: nn.Module,
        include: Collection[str] = (),
        exclude: Collection[str] = ("process_group", "reducer"),
    ) -> None:
        """Copies the model's public attributes, or those in `include`, onto the averages."""
        for source in dict.fromkeys([model, unwrap(model)] if include else [unwrap(model)]):
            for name, value in public_attributes(source, include, exclude).items():
                computed = isinstance(value, Tensor) and not value.is_leaf  # as by weight_norm
                # The average stays in eval mode, and its methods must not be bound to the model.
                if name not in ("training", "forward") and not computed:
                    for average in self.emas:
                        setattr(average, name, value)

    def _state(self) -> states.State:
        self._refuse_while_applied()
        averages = [states.weights_of(average, self._recipe) for average in self.emas]
        return states.State(averages, self.updates, self.skipped, self._cadence)

    def state_dict(self) -> dict[str, Any]:
        """The averages, the counts and the schedules."""
        return self._state().to_dict()

    def load_state_dict(self, state: Mapping[str, Any], updates: int | None = None) -> None:
        """Restores what `state_dict` returned, or a model's state_dict with the count `updates`.

        A state that does not fit changes nothing.
        """
        with self._lock:
            new = states.read(state, updates, self._state(), self._recipe)
            for weights, average in zip(new.averages, self.emas, strict=True):
                states.write(weights, average, self._recipe)
            self.updates, self.skipped, self._cadence = new.updates, new.skipped, new.cadence

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_while_applied()
        transient = ("_lock", "_in_graphs", "_pairing", "_listener")
        return {name: value for name, value in vars(self).items() if name not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_model()
