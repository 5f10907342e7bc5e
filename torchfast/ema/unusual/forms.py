"""Switches averages between eval mode and training form, if `train()` caches or merges weights.

The averages are updated in their *training form* (see modes.py), and used in eval mode.
"""

from contextlib import AbstractContextManager, ExitStack, nullcontext

from torch import nn

from torchfast.ema.unusual import modes


class AverageForms:
    """Switches EMA modules that override `train()` between training mode and eval mode.

    Such modules may cache tables or merge weights in eval mode. So they are updated as in training
    mode, their "training form", and are run in eval mode.

    Attributes:
        edited: The names of the tensors that a change of mode writes. None if the modules need no
            switching, as is nearly always so.
    """

    def __init__(self, averages: list[nn.Module]) -> None:
        self.edited = modes.tensors_edited_by_train(averages[0])
        self._averages = averages
        self._training_forms: list[modes.TrainingForm] = []
        self._unmerged_weights: list[modes.UnmergedWeights] = []
        self._live_model: nn.Module | None = None
        self._live_mode_dependent: list[nn.Module] = []

    def begin(self) -> None:
        """Puts the newly created EMA modules into eval mode.

        If `eval()` would merge weights, that waits until their first use, to avoid rounding error.
        """
        if self.edited:  # merging now, and unmerging for the first update, would round
            self._training_forms = [
                modes.TrainingForm(a, is_fresh_copy=True) for a in self._averages
            ]
        else:
            for average in self._averages:
                average.eval()

    @property
    def must_switch_to_write(self) -> bool:
        return self.edited is not None and not self._training_forms

    def enter_training_form(self) -> None:
        with ExitStack() as stack:
            while self._unmerged_weights:
                stack.enter_context(self._unmerged_weights.pop().restored_after_unmerging())
            self._training_forms = [modes.TrainingForm(average) for average in self._averages]

    def leave_training_form(self) -> None:
        if self._training_forms and self.edited:
            self._unmerged_weights = [modes.UnmergedWeights(a, self.edited) for a in self._averages]
        while self._training_forms:
            self._training_forms.pop().leave()

    def remember_live_model(self, model: nn.Module) -> None:
        if self.edited:
            self._live_model, self._live_mode_dependent = model, modes.mode_dependent(model)

    def live_weights_unmerged(self, model: nn.Module) -> AbstractContextManager[object]:
        """Unmerges the live model's weights for the block, if its `eval()` has merged them."""
        is_known = self._live_model is model
        if not self.edited or (is_known and all(m.training for m in self._live_mode_dependent)):
            return nullcontext()
        with ExitStack() as stack:
            stack.enter_context(modes.exact_merged_weights(model, self.edited))
            stack.enter_context(modes.training_form(model, self.edited))
            return stack.pop_all()
