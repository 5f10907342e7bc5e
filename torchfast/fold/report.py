"""What `fuse_model` did."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torchfast import _text


class Folded(NamedTuple):
    name: str
    into: tuple[str, ...]


class Skipped(NamedTuple):
    name: str
    reason: str


@dataclass(frozen=True)
class FoldReport:
    """Each BatchNorm of the model is in `folded` or in `skipped`."""

    folded: tuple[Folded, ...]
    skipped: tuple[Skipped, ...]
    max_error: float | None  # the largest absolute change of an output; None if not verified

    def to_dict(self) -> dict[str, Any]:
        return {
            "folded": {name: list(into) for name, into in self.folded},
            "skipped": dict(self.skipped),
            "max_error": self.max_error,
        }

    def __str__(self) -> str:
        error = "not verified" if self.max_error is None else f"max error {self.max_error:.1e}"
        title = f"{len(self.folded)} folded, {len(self.skipped)} left, {error}"
        rows = [(name, f"folded into {', '.join(into)}") for name, into in self.folded]
        rows += [(name, f"left: {reason}") for name, reason in self.skipped]
        return _text.table(("BatchNorm", "Result"), rows, title)
