"""Tells when each of several optimizers has stepped, which makes one update due."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer


class Rounds:
    """A round ends at a step of the optimizer that steps last, once all others have stepped.

    The first round shows which one that is. It then stays the same, so that a step that a scaler
    skips in one optimizer cannot move the updates between the steps of an iteration.

    Attributes:
        is_open: Whether there has been a step since the last round ended.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.is_open = False
        self._optimizers = optimizers
        self._last = 0 if len(optimizers) == 1 else None
        self._stepped: set[int] = set()
        self._skipped: Tensor | None = None
        self._used_gradients: dict[int, Tensor | None] = {}  # only during the first round

    def add_step(self, index: int, skipped: Tensor | None) -> bool:
        """Returns whether this step ends the round. `skipped` is None, or nonzero if it was."""
        if len(self._optimizers) == 1:
            self._skipped = skipped
            return True
        if not self.is_open:
            self._skipped = None if skipped is None else skipped.clone()
        elif skipped is None or self._skipped is None:
            self._skipped = None
        else:
            self._skipped = self._skipped.to(skipped.device) * skipped
        self.is_open = True
        self._stepped.add(index)
        if self._last is None:
            self._find_last(index)
        return index == self._last and len(self._stepped) == len(self._optimizers)

    def end(self) -> Tensor | None:
        """Returns None, or a tensor that is nonzero if all steps of the round were skipped."""
        self.is_open = False
        self._stepped.clear()
        return self._skipped

    def _find_last(self, index: int) -> None:
        self._used_gradients[index] = _a_gradient_of(self._optimizers[index])
        if len(self._stepped) < len(self._optimizers):
            return
        # One that is listed later, and has new gradients, last stepped in an earlier iteration.
        self._last = index
        for later in range(index + 1, len(self._optimizers)):
            gradient = _a_gradient_of(self._optimizers[later])
            if gradient is not None and gradient is not self._used_gradients[later]:
                self._last = later
        self._used_gradients.clear()


def _a_gradient_of(optimizer: Optimizer) -> Tensor | None:
    gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
    return next((gradient for gradient in gradients if gradient is not None), None)
