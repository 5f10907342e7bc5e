"""What `count_flops` found."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from torchfast import _checks, _text


@dataclass(frozen=True)
class Flops:
    """The cost of a module with all that it contains, or of an operator."""

    macs: int
    elementwise: int
    backward_macs: int  # 0 unless the backward pass was counted
    params: int

    @property
    def flops(self) -> int:
        return 2 * self.macs

    def to_dict(self) -> dict[str, Any]:
        counts = Flops(self.macs, self.elementwise, self.backward_macs, self.params)
        return {"flops": self.flops, **asdict(counts)}


@dataclass(frozen=True)
class FlopReport(Flops):
    method: Literal["shapes", "real"]  # whether only shapes flowed, or the model was really run
    uncounted: Mapping[str, int]  # the number of calls of each operator that has no rule
    by_module: Mapping[str, Flops] = field(repr=False)  # the model itself is ""
    by_operator: Mapping[str, Flops] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            **super().to_dict(),
            "method": self.method,
            "uncounted": dict(self.uncounted),
            "by_module": {name: cost.to_dict() for name, cost in self.by_module.items()},
            "by_operator": {name: cost.to_dict() for name, cost in self.by_operator.items()},
        }

    def table(self, depth: int = 1) -> str:
        """The tree of modules, down to `depth` levels below the model."""
        _checks.integer("depth", depth)
        header = ["Module", "Params", "MACs", "Share", "Elementwise", "Backward MACs"]
        rows = []
        for name, cost in self.by_module.items():
            level = name.count(".") + bool(name)
            if level <= depth and any(vars(cost).values()):
                label = "  " * level + (name.rpartition(".")[2] or "(model)")
                share = f"{cost.macs / max(self.macs, 1):6.1%}"
                rows.append(
                    [label, cost.params, cost.macs, share, cost.elementwise, cost.backward_macs]
                )
        columns = len(header) - (not self.backward_macs)
        how = "from shapes" if self.method == "shapes" else "in a real run"
        title = (
            f"{self.flops / 1e9:,.{3 if self.flops >= 1e7 else 6}f} GFLOPs forward, counted {how}"
        )
        if self.uncounted:
            title += f"; not counted: {_text.some(self.uncounted)}"
        return _text.table(header[:columns], (row[:columns] for row in rows), title)

    def __str__(self) -> str:
        return self.table()
