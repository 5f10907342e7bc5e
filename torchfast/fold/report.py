"""What `fuse_model` did."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torchfast.common import _text


class Folded(NamedTuple):
    """The name of a folded BatchNorm, and the names of the layers that absorbed it."""

    name: str
    into: tuple[str, ...]


class Skipped(NamedTuple):
    """Names a BatchNorm that was not folded, or a module whose layers were not merged, and why."""

    name: str
    reason: str


class Merged(NamedTuple):
    """A report row for a layer made by merging: its name, and the modules and tensors it replaces.

    It also has the parameter counts, and the multiply-adds (MACs) of one call, before and after.
    """

    name: str
    parts: tuple[str, ...]
    macs_before: int
    macs_after: int
    parameters_before: int
    parameters_after: int


@dataclass(frozen=True)
class FoldReport:
    """The result of `fuse_model`. Each BatchNorm of the model is in `folded` or in `skipped`.

    Attributes:
        folded: The name of each folded BatchNorm, and the layers that absorbed it. With
            `state`, only merged layers are known, so the list may be empty.
        skipped: The name of each other BatchNorm, and the reason.
        max_error: The largest absolute change of an output; None if it was not verified.
        merged: With `reparameterize`, the new layers.
        unmerged: With `reparameterize`, the blocks whose linear branches stay apart.
        further_merges: Without `reparameterize`, how many merges that option would try.
        further_folds: Without `reparameterize`, how many skipped BatchNorms it would remove.
        verified_on: The inputs on which the outputs were compared.
    """

    folded: tuple[Folded, ...]
    skipped: tuple[Skipped, ...]
    max_error: float | None
    merged: tuple[Merged, ...] = ()
    unmerged: tuple[Skipped, ...] = ()
    further_merges: int = 0
    further_folds: int = 0
    verified_on: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as plain values that can be written as JSON."""
        return {
            "folded": {name: list(into) for name, into in self.folded},
            "skipped": dict(self.skipped),
            "max_error": self.max_error,
            "merged": [each._asdict() | {"parts": list(each.parts)} for each in self.merged],
            "unmerged": [each._asdict() for each in self.unmerged],
            "further_merges": self.further_merges,
            "further_folds": self.further_folds,
            "verified_on": list(self.verified_on),
        }

    def __str__(self) -> str:
        error = "not verified" if self.max_error is None else f"max error {self.max_error:.1e}"
        merges = f"{len(self.merged)} merged, " * bool(self.merged)
        title = f"{len(self.folded)} folded, {len(self.skipped)} left, {merges}{error}"
        rows = [
            (name, f"folded into {', '.join(into)}" if into else "folded")
            for name, into in self.folded
        ]
        rows += [(name, f"left: {reason}") for name, reason in self.skipped]
        sections = [_text.table(("BatchNorm", "Result"), rows, title) if rows else title]
        if self.merged:
            sections.append(self._table_of_merges())
        if self.unmerged:
            sections.append(_text.table(("Block", "Why its branches stay"), self.unmerged))
        if self.verified_on:
            sections.append(f"Verified on {', and on '.join(self.verified_on)}.")
        if self.further_merges or self.further_folds:
            sections.append(
                f"reparameterize=True would make up to {self.further_merges} merges of linear "
                f"steps, and take out up to {self.further_folds} more BatchNorms."
            )
        return "\n\n".join(sections)

    def _table_of_merges(self) -> str:
        header = "Merged layer", "Replaces", "MACs before", "after", "Parameters before", "after"
        rows: list[Any] = [(name, _text.some(parts, 3), *n) for name, parts, *n in self.merged]
        totals = [sum(row[column] for row in rows) for column in range(2, len(header))]
        return _text.table(header, [*rows, ("all merges", "", *totals)])
