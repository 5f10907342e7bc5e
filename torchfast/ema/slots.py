"""Finds the places where a model keeps its state, by name and through wrappers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule

from torchfast import _text
from torchfast._modules import wrapped_child
from torchfast.ema.internals import is_persistent
from torchfast.ops.watch import Seen


class Slot(NamedTuple):
    owner: nn.Module
    table: str  # "_parameters" or "_buffers"
    key: str
    tensor: Tensor

    def put(self, tensor: Tensor) -> None:
        setattr(self.owner, self.key, tensor)  # an RNN must hear of a new weight


def slots_of(model: nn.Module, seen: Seen | None = None) -> dict[str, Slot]:
    """The parameters and persistent buffers, named as in the unwrapped model's state_dict."""
    seen = seen or Seen()
    slots = {}

    def visit(module: nn.Module, prefix: str) -> None:
        if isinstance(module, ScriptModule):
            raise TypeError(
                f"{prefix[:-1] or 'the model'} is TorchScript; average the eager module"
            )
        for table in ("_parameters", "_buffers"):
            for key, tensor in seen.table(module, table).items():
                if tensor is not None and is_persistent(module, key):
                    slots[prefix + key] = Slot(module, table, key, tensor)
        inner = wrapped_child(module)
        for key, child in seen.table(module, "_modules").items():
            if child is not None:
                visit(child, prefix if key == inner else f"{prefix}{key}.")

    visit(model, "")
    return slots


def require_match(expected: Mapping[str, Any], found: Mapping[str, Any], what: str) -> None:
    """Raises unless the two sets of tensors agree in names, shapes and kind of dtype."""
    both = [(name, expected[name], found[name]) for name in expected if name in found]
    problems = {
        "missing": [name for name in expected if name not in found],
        "not in the average": [name for name in found if name not in expected],
        "of another shape or kind": [
            f"{name} ({_outline(b)}, not {_outline(a)})"
            for name, a, b in both
            if isinstance(a, Tensor) and _outline(a) != _outline(b)
        ],
    }
    if listed := [f"{kind}: {_text.some(names)}" for kind, names in problems.items() if names]:
        raise ValueError(f"{what} does not match the average; " + "; ".join(listed))


def _outline(value: Any) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    kind = "complex" if value.is_complex() else "float" if value.is_floating_point() else "integer"
    return f"{'meta ' * value.is_meta}{kind} {tuple(value.shape)}"
