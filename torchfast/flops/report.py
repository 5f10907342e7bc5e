"""The result types of `count_flops`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from torchfast.common import _checks, _text


@dataclass(frozen=True)
class Flops:
    """The cost of a module with all that it contains, or of an operator.

    Attributes:
        macs: The multiply-accumulates of the forward pass's products and convolutions.
        elementwise: The forward pass's other operations.
        backward_macs: The backward pass's multiply-accumulates, or 0 if it was not counted.
        params: The number of parameters, with torch's quantised ones. Tied ones count once.
        recomputed_macs: The part of `backward_macs` that checkpoints repeat, selective ones too.
    """

    macs: int
    elementwise: int
    backward_macs: int
    params: int
    recomputed_macs: int = field(default=0, kw_only=True)

    @property
    def flops(self) -> int:
        """The FLOPs of the forward pass, which are twice `macs`."""
        return 2 * self.macs

    @property
    def model_flops(self) -> int:
        """The forward and backward FLOPs, without recomputation. MFU is computed from these."""
        return self.hardware_flops - 2 * self.recomputed_macs

    @property
    def hardware_flops(self) -> int:
        """The forward and backward FLOPs, with recomputation. HFU is computed from these."""
        return 2 * (self.macs + self.backward_macs)

    def to_dict(self) -> dict[str, Any]:
        names = "flops", *(each.name for each in fields(Flops)), "model_flops", "hardware_flops"
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class FlopReport(Flops):
    """The result of `count_flops`. It has the totals under the names of `Flops`.

    Attributes:
        method: "shapes" if the model ran without data, or "real" if it computed values.
        uncounted: The number of calls of each operator that has no rule.
        by_module: The cost of each module with its children. The model itself is "".
        by_operator: The cost of each operator.
        ignored_masks: For each reason, the calls of attention that were counted without their mask.
    """

    method: Literal["shapes", "real"]
    uncounted: Mapping[str, int]
    by_module: Mapping[str, Flops] = field(repr=False)
    by_operator: Mapping[str, Flops] = field(repr=False)
    ignored_masks: Mapping[str, int] = field(default_factory=dict, kw_only=True)

    def to_dict(self) -> dict[str, Any]:
        return {
            **super().to_dict(),
            "method": self.method,
            "uncounted": dict(self.uncounted),
            "ignored_masks": dict(self.ignored_masks),
            "by_module": {name: cost.to_dict() for name, cost in self.by_module.items()},
            "by_operator": {name: cost.to_dict() for name, cost in self.by_operator.items()},
        }

    def table(self, depth: int = 1) -> str:
        """Returns a text table of the modules' parameters and operations, `depth` levels deep."""
        _checks.integer("depth", depth)
        header = ["Module", "Params", "MACs", "Share", "Elementwise", "Backward MACs", "Recomputed"]
        rows = []
        for name, cost in self.by_module.items():
            level = name.count(".") + bool(name)
            if level <= depth and any(vars(cost).values()):
                label = "  " * level + (name.rpartition(".")[2] or "(model)")
                share = f"{cost.macs / max(self.macs, 1):6.1%}"
                backward = cost.backward_macs, cost.recomputed_macs
                rows.append([label, cost.params, cost.macs, share, cost.elementwise, *backward])
        columns = len(header) - (not self.backward_macs) - (not self.recomputed_macs)
        how = "from shapes" if self.method == "shapes" else "in a real run"
        title = (
            f"{self.flops / 1e9:,.{3 if self.flops >= 1e7 else 6}f} GFLOPs forward, counted {how}"
        )
        if self.uncounted:
            title += f"; not counted: {_text.some(self.uncounted)}"
        if self.ignored_masks:
            title += f"; masks ignored: {sum(self.ignored_masks.values())}"
        return _text.table(header[:columns], (row[:columns] for row in rows), title)

    def __str__(self) -> str:
        return self.table()
