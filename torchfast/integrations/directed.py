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
    """Wraps a `ModelEMA` and its model for a trainer's callback, which decides when it updates."""

    def __init__(self, ema: ModelEMA, model: nn.Module) -> None:
        self._ema, self._model, self._engine = ema, model, ema._engine
        self._engine.last_model = model  # an unpickled EMA has none

    def follow(self, optimizers: Sequence[Any]) -> None:
        """Attaches the EMA to those of the optimizers that support it."""
        self._ema.detach()
        self._ema._attach(list(filter(can_follow, optimizers)), discovers=False)

    def end_trainer_step(self, has_stepped: bool) -> None:
        """Updates the EMA after a trainer's step, unless an optimizer's step has done so."""
        if self._ema._attachment:
            self._ema._attachment.end_trainer_step(has_stepped)

    @contextmanager
    def evaluating(self, optimizers: Sequence[Any], receives_buffers: bool) -> Iterator[None]:
        """Loads the EMA's weights into the model for a `with` block, without affecting training.

        Unlike after `ModelEMA.applied`, training continues as if no average had been loaded. The
        `eval` and `train` of any `optimizers` act on the saved training weights, and
        `receives_buffers` says that DDP broadcasts another rank's buffers to this one.
        """
        training = Training(optimizers, receives_buffers, [])
        with ExitStack() as stack:
            stack.callback(self.copy_to_averages, training.kept)
            stack.enter_context(self._ema._applied(0, training))
            yield

    def copy_to_averages(self, names: Sequence[str]) -> None:
        """Overwrites the tensors `names` in each of the EMA's averaged models with the model's own.

        This keeps values that were written to the model during an evaluation.
        """
        if names:
            with self._engine.weights() as averages:
                copy_from_model_(names, self._model, averages, self._engine.rules)

    def buffers_equal_to_average(self) -> dict[str, Tensor]:
        """Returns copies of the buffers that equal their average, such as those never trained."""
        live = self._engine.rules.followed(slots_of(self._model))
        with self._engine.weights() as averages:
            own = slots_of(averages[0])
            return {
                name: slot.tensor.detach().clone()
                for name, slot in live.items()
                if slot.table == "_buffers" and name in own
                if not differs(slot.tensor, own[name].tensor)
            }

    def copy_changed_to_averages(self, before: Mapping[str, Tensor]) -> None:
        now = slots_of(self._model)
        self.copy_to_averages([n for n in before if n in now and differs(now[n].tensor, before[n])])

    def live_weights(self) -> dict[str, Tensor]:
        return transfer.live_weights(self._model, self._engine.rules, self._engine.forms.edited)

    def load_live_weights(self, weights: Mapping[str, Tensor]) -> None:
        transfer.load_live_weights(self._model, weights, self._engine.forms.edited)
