"""ModelEMA."""

import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchfast import _checks
from torchfast._modules import copy_model, like, unwrap
from torchfast.ema.count import UpdateCount
from torchfast.ema.pairing import Pairing, average_dtype
from torchfast.ema.schedules import ExponentialRamp
from torchfast.ema.slots import require_match
from torchfast.ops import backends

_FORMAT = 1


class ModelEMA:
    """An exponential moving average of everything in a model's state_dict.

        ema = ModelEMA(model)
        ema.update(model)  # after each optimizer step
        ema.ema(images)  # a plain copy of the model, in eval mode

    Update n uses the decay `decay * (1 - exp(-n / tau))`; `tau=0` makes it constant.
    """

    def __init__(
        self, model: nn.Module, decay: float = 0.9999, tau: float = 2000, updates: int = 0
    ) -> None:
        self.decay: Callable[[Any], Any] = ExponentialRamp(decay, tau)
        self._count = UpdateCount(_checks.integer("updates", updates))
        self.ema: nn.Module = copy_model(model, _initial_average)
        self.ema.eval()
        self._lock = threading.Lock()
        self._in_graphs: list[object] = []
        self._pairing: Pairing | None = None
        self._paired_with(model)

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
            pairing, pinned = self._paired_with(model)
            if backends.capturing(pairing.device):
                self._in_graphs.append(pinned)  # replays must never write to freed memory
                n = self._count.advance_in_graph()
                pairing.update(n.new_ones(1) - self.decay(n))
            else:
                count = self.updates + 1
                pairing.update([1 - _checks.real("the decay", self.decay(count), 0, 1)])
                self._count.set(count)

    def _paired_with(self, model: nn.Module | None) -> tuple[Pairing, object]:
        """A pairing that is up to date, and the object that keeps its memory alive."""
        pairing = self._pairing
        if model is None:
            if pairing is None:
                raise ValueError("a copied or unpickled ModelEMA has no model; call update(model)")
            model = pairing.model
        while True:
            same = pairing and pairing.model is model and pairing.copies[0] is self.ema
            if pairing and same and (pinned := pairing.watch.pin()) is not None:
                return pairing, pinned
            if pairing and backends.capturing(pairing.device):
                raise RuntimeError("the model has changed; call update() once before the capture")
            pairing = self._pairing = Pairing(model, [self.ema])
            self._count.reserve(pairing.device)

    def update_attr(
        self,
        model: nn.Module,
        include: Collection[str] = (),
        exclude: Collection[str] = ("process_group", "reducer"),
    ) -> None:
        """Copies the model's public attributes, or those in `include`, onto the average."""
        # The average stays in eval mode, and its own methods must not be bound to the model.
        exclude = {*([exclude] if isinstance(exclude, str) else exclude), "training", "forward"}
        include = [include] if isinstance(include, str) else include
        for source in dict.fromkeys([model, unwrap(model)]):
            for name, value in vars(source).items():
                computed = isinstance(value, Tensor) and not value.is_leaf  # as by weight_norm
                wanted = name in include if include else source is unwrap(model)
                if wanted and not name.startswith("_") and name not in exclude and not computed:
                    setattr(self.ema, name, value)

    def state_dict(self) -> dict[str, Any]:
        return {"format": _FORMAT, "updates": self.updates, "ema": self.ema.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` returned. A state that does not fit changes nothing."""
        if state.get("format") != _FORMAT:
            raise ValueError(f"this is not a ModelEMA state of format {_FORMAT}")
        updates = _checks.integer("the state's update count", state["updates"])
        require_match(self.ema.state_dict(), state["ema"], "the state")
        for tensor in self.ema.state_dict(keep_vars=True).values():
            if isinstance(tensor, Tensor) and tensor.dtype != average_dtype(tensor):
                tensor.data = tensor.data.float()
        self.ema.load_state_dict(state["ema"])
        self.updates = updates

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pairing": None, "_lock": None, "_in_graphs": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())


def _initial_average(tensor: Tensor) -> Tensor:
    return like(tensor, tensor.detach().to(average_dtype(tensor), copy=True))
