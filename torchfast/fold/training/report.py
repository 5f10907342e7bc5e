"""What `fuse_for_training_` did."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from torchfast.common import _text
from torchfast.fold.training import internals


class FusedNorm(NamedTuple):
    """How one BatchNorm is fused on the example, in its train or eval mode at that time.

    Attributes:
        name: Its name in the model.
        method: "fold", "covariance" or "kernel"; None if the BatchNorm is not fused.
        activation: The name of the activation that is fused with it, if any.
        reason: Why this method was chosen, or why the BatchNorm is not fused.
        bytes_saved: How much less the forward pass keeps for the backward pass.
    """

    name: str
    method: str | None
    activation: str | None
    reason: str
    bytes_saved: int


@dataclass(frozen=True)
class TrainingFusionReport:
    """The result of `fuse_for_training_`.

        print(report.bytes_saved, [layer.method for layer in report.layers])

    Attributes:
        layers: For each BatchNorm its `name`, `method`, `activation`, `reason` and `bytes_saved`.
            The method is "fold", "covariance", "kernel" or None. Each forward pass chooses the
            method again, from the current sizes and train or eval modes.
    """

    layers: tuple[FusedNorm, ...]
    _calls: Mapping[nn.Module, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def bytes_saved(self) -> int:
        """How many fewer bytes autograd saves for backward on the example, over all BatchNorms."""
        return sum(layer.bytes_saved for layer in self.layers)

    def remove(self) -> None:
        """Undoes the fusion, so that the model runs unfused again."""
        for module, call in self._calls.items():
            if internals.call_of(module) is call:
                internals.set_call(module, None)

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as plain values that can be written as JSON."""
        return {"layers": [each._asdict() for each in self.layers], "bytes_saved": self.bytes_saved}

    def __reduce__(self) -> Any:
        return type(self), (self.layers,)  # a copy of the model is not fused

    def __str__(self) -> str:
        rows = [
            (name, method or "none", activation or "", f"{saved / 2**10:,.0f}", reason)
            for name, method, activation, reason, saved in self.layers
        ]
        count = sum(layer.method is not None for layer in self.layers)
        return (
            f"{_text.table(('BatchNorm', 'Method', 'Activation', 'KiB saved', 'Why'), rows)}\n"
            f"{count} of {len(rows)} BatchNorms are fused, which saves "
            f"{self.bytes_saved / 2**20:,.1f} MiB on the example. Each forward pass chooses the "
            "methods again, from its own sizes.\n"
            "Nothing is fused in copies of the model, or under torch.compile, DataParallel or "
            "torch.func."
        )
