"""What a framework's callback needs of a ModelEMA, beyond its public interface."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from torchfast.ema import transfer
from torchfast.ema.applying import Training, differs
from torchfast.ema.attachment import can_follow
from torchfast.ema.conform import copy_from_model_
from torchfast.ema.model_ema import ModelEMA
from torchfast.ema.slots import slots_of


class DirectedEMA:
    """An EMA with its model. The trainer's steps decide when an update is due."""

    def __init__(self, ema: ModelEMA, model: nn.Module) -> None:
        self._ema, self._model, self._engine = ema, model, ema._engine
        self._engine.last_model = model  # an unpickled EMA has none

    def follow(self, optimizers: Sequence[Any]) -> None:
        """Lets the update ride on the steps of these optimizers, where it can."""
        self._ema.detach()
        self._ema._attach(list(filter(can_follow, optimizers)), discovers=False)

    def end_trainer_step(self, has_stepped: bool) -> None:
        """Makes the update for a step of the trainer, unless an optimizer has made it."""
        if self._ema._attachment:
            self._ema._attachment.end_trainer_step(has_stepped)

    @contextmanager
    def evaluating(self, optimizers: Sequence[Any], receives_buffers: bool) -> Iterator[None]:
        """As `applied`, but leaves the training as it would be without the average."""
        training = Training(optimizers, receives_buffers, [])
        with ExitStack() as stack:
            stack.callback(self.adopt, training.kept)
            stack.enter_context(self._ema._applied(0, training))
            yield

    def adopt(self, names: Sequence[str]) -> None:
        """Gives all averages the model's values of these tensors, which an evaluation has set."""
        if names:
            with self._engine.weights() as averages:
                copy_from_model_(names, self._model, averages, self._engine.rules)

    def settled_buffers(self) -> dict[str, Tensor]:
        """Copies of the buffers that equal their average, as those that training leaves alone."""
        live = self._engine.rules.followed(slots_of(self._model))
        with self._engine.weights() as averages:
            own = slots_of(averages[0])
            return {
                name: slot.tensor.detach().clone()
                for name, slot in live.items()
                if slot.table == "_buffers" and name in own
                if not differs(slot.tensor, own[name].tensor)
            }

    def adopt_changed(self, before: Mapping[str, Tensor]) -> None:
        now = slots_of(self._model)
        self.adopt([n for n in before if n in now and differs(now[n].tensor, before[n])])

    def live_weights(self) -> dict[str, Tensor]:
        return transfer.live_weights(self._model, self._engine.rules, self._engine.forms.edited)

    def load_live_weights(self, weights: Mapping[str, Tensor]) -> None:
        transfer.load_live_weights(self._model, weights, self._engine.forms.edited)
