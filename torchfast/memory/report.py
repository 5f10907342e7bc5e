"""What `count_memory` found."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from torchfast.common import _text
from torchfast.memory.timeline import Timeline

_KINDS = {
    "weights": "Weights and buffers",
    "averages": "Averages",
    "optimizer_state": "Optimizer state",
    "gradients": "Gradients",
    "kv_cache": "KV cache",
    "activations": "Saved activations",
    "temporaries": "Temporaries",
}
_LEFT_OUT = {
    "cuda": "Left out: the CUDA context, the workspaces of cuBLAS, cuDNN and NCCL, fragmentation.",
    "cpu": "Left out: Python, the libraries and their workspaces, the batches in a loader.",
}


class Place(NamedTuple):
    phase: str  # "forward", "backward" or "optimizer"
    module: str
    operator: str


class Allocation(NamedTuple):
    name: str  # of the tensor, or of the operator that made it
    module: str
    kind: str  # the field of the report that it is part of
    bytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype | None


@dataclass(frozen=True)
class MemoryReport:
    """The peak of a step, and its parts at that moment, in bytes.

    Attributes:
        peak: The sum of the next seven.
        weights: Parameters and buffers.
        gradients: Those of the parameters, and DDP's buckets.
        optimizer_state: The moments, and the scratch memory that an optimizer keeps.
        averages: Those of an EMA.
        activations: The inputs, and what the forward pass leaves for the backward pass.
        kv_cache: In inference, the cache that the model returns.
        temporaries: All else.
        peak_at: The phase, the module and the operator of the peak.
        device: Whose kernels were assumed.
        is_training: Whether there was an optimizer.
        method: "shapes" if nothing was computed, "real" if the passes were, and "guess" if sizes
            depend on values that were not known. A guess can be far off.
        notes: What was left out or guessed.
        by_module: Each module's bytes at the peak, with its children's. The model itself is "".
        largest: The ten largest tensors at the peak.
        history: For each part, its bytes at each operator of the step.
        phases: The phase of each of those operators.
    """

    peak: int
    weights: int
    gradients: int
    optimizer_state: int
    averages: int
    activations: int
    kv_cache: int
    temporaries: int
    peak_at: Place
    device: str
    is_training: bool
    method: Literal["shapes", "real", "guess"]
    notes: tuple[str, ...]
    by_module: Mapping[str, int] = field(repr=False)
    largest: tuple[Allocation, ...] = field(repr=False)
    history: Mapping[str, Sequence[int]] = field(repr=False, compare=False)
    phases: Sequence[str] = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("peak", *_KINDS, "device", "method")},
            "peak_at": self.peak_at._asdict(),
            "notes": list(self.notes),
            "by_module": dict(self.by_module),
            "largest": [each._asdict() | {"dtype": str(each.dtype)} for each in self.largest],
        }

    def __str__(self) -> str:
        phase, module, operator = self.peak_at
        place = "the optimizer's step" if phase == "optimizer" else f"the {phase} pass"
        place += f" of {module}" * bool(module) + f", at {operator}" * bool(operator)
        work = "A training step" if self.is_training else "Inference"
        titles = _KINDS | ({} if self.is_training else {"activations": "Inputs and outputs"})
        parts = [
            (title, in_units(now), f"{now / max(self.peak, 1):.0%}", in_units(most))
            for kind, title in titles.items()
            for now, most in [(getattr(self, kind), max(self.history[kind]))]
            if most
        ]
        parents = {name.rpartition(".")[0] for name in self.by_module if name}
        leaves = Counter({k: v for k, v in self.by_module.items() if k not in parents})
        tensors = [
            (each.name, each.module, "x".join(map(str, each.shape)), in_units(each.bytes))
            for each in self.largest[:5]
        ]
        title = f"{work} on {self.device} peaks at {in_units(self.peak)}, in {place}"
        if self.method == "guess":
            title = f"Only a guess, since sizes depend on values that are not known. {title}"
        tables = (
            _text.table(("Part", "At the peak", "Share", "At its most"), parts, title),
            _text.table(
                ("Largest modules", "At the peak"),
                [(k, in_units(v)) for k, v in leaves.most_common(3)],
            ),
            _text.table(("Largest tensors", "Module", "Shape", "Size"), tensors),
        )
        return "\n\n".join([*tables, "\n".join(self.notes)])

    def plot(self, axes: Any = None) -> Any:
        """Draws the memory over the step. It needs matplotlib.

        Args:
            axes: Where to draw; by default a new figure.

        Returns:
            The figure.
        """
        from matplotlib import pyplot

        axes = axes or pyplot.subplots(figsize=(9, 4), layout="constrained")[1]
        unit, name = _unit_for(self.peak)
        shown = {
            title: self.history[kind] for kind, title in _KINDS.items() if any(self.history[kind])
        }
        # An optimizer may step in a few operators, so each phase gets a tenth of the width at
        # least.
        counts = Counter(self.phases)
        edges = np.cumsum(
            [0, *(max(1, len(self.phases) / 10 / counts[each]) for each in self.phases)]
        )
        levels = np.array([[*each, each[-1]] for each in shown.values()]) / unit
        axes.stackplot(edges, levels, labels=shown, step="post")
        starts = [edges[self.phases.index(phase)] for phase in counts]
        axes.set_xticks(starts, list(counts), horizontalalignment="left")
        axes.axhline(self.peak / unit, color="black", linewidth=0.8, linestyle="--")
        axes.set(ylabel=name, xlabel="operators", title=f"Peak of {in_units(self.peak)}")
        axes.margins(x=0)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), reverse=True, frameon=False)
        return axes.figure


def _unit_for(size: float) -> tuple[int, str]:
    return (2**30, "GiB") if size >= 2**30 else (2**20, "MiB") if size >= 2**20 else (2**10, "KiB")


def in_units(size: float) -> str:
    unit, name = _unit_for(size)
    return f"{size / unit:,.2f} {name}"


def report_of(
    timeline: Timeline, device: str, is_training: bool, method: Any, notes: list[str]
) -> MemoryReport:
    end, history = len(timeline.moments), {kind: timeline.history(kind) for kind in _KINDS}
    totals = np.sum([*history.values()], 0)
    moment = int(totals.argmax())
    live = [b for b in timeline.blocks if b.born <= moment < (end if b.freed is None else b.freed)]
    by_module = Counter[str]()
    for block in live:
        path = block.module.split(".") if block.module else []
        for depth in range(len(path) + 1):
            by_module[".".join(path[:depth])] += block.bytes
    return MemoryReport(
        int(totals[moment]),
        **{kind: int(each[moment]) for kind, each in history.items()},
        peak_at=Place(*timeline.moments[moment]),
        device=device,
        is_training=is_training,
        method=method,
        notes=(*notes, _LEFT_OUT[device]),
        by_module=dict(by_module.most_common()),
        largest=tuple(
            Allocation(b.name, b.module, b.kind, b.bytes, b.shape, b.dtype)
            for b in heapq.nlargest(10, live, key=lambda block: block.bytes)
        ),
        history=history,
        phases=[phase for phase, _, _ in timeline.moments],
    )
