"""Lists a model's parameters and buffers with their names and owners, ignoring wrappers."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule

from torchfast.common import _text
from torchfast.common._wrappers import wrapped_child
from torchfast.ema.internals import non_persistent_keys
from torchfast.ops.change_detection import ModelSnapshot


class Slot(NamedTuple):
    """A parameter or buffer, with the module and the key under which it is registered."""

    owner: nn.Module
    table: str  # "_parameters" or "_buffers"
    key: str
    tensor: Tensor

    def put(self, tensor: Tensor) -> None:
        setattr(self.owner, self.key, tensor)  # an RNN tracks its weights in `__setattr__`


def slots_of(model: nn.Module, snapshot: ModelSnapshot | None = None) -> dict[str, Slot]:
    """The parameters and persistent buffers, named as in the unwrapped model's state_dict."""
    snapshot = snapshot or ModelSnapshot()
    slots = {}

    def visit(module: nn.Module, prefix: str) -> None:
        if isinstance(module, ScriptModule):
            raise TypeError(
                f"{prefix[:-1] or 'the model'} is TorchScript; average the eager module"
            )
        for table in ("_parameters", "_buffers"):
            for key, tensor in snapshot.table(module, table).items():
                if table == "_buffers" and key in (unsaved := non_persistent_keys(module)):
                    snapshot.disregard(module, table, key, while_in=unsaved)
                elif tensor is not None:
                    slots[prefix + key] = Slot(module, table, key, tensor)
        inner = wrapped_child(module)
        for key, child in snapshot.table(module, "_modules").items():
            if child is not None:
                visit(child, prefix if key == inner else f"{prefix}{key}.")

    visit(model, "")
    return slots


def require_match(
    expected: Mapping[str, Any],
    found: Mapping[str, Any],
    what: str,
    resizable: Collection[str] = (),
) -> None:
    """Raises ValueError unless the tensors `found` match an EMA's tensors, `expected`.

    They must agree in names, in kind of dtype (float, complex or integer), and in shape unless the
    name is in `resizable`. `what` names the origin of `found` in the message.
    """
    problems = {
        "missing": [name for name in expected if name not in found],
        "not in the average": [name for name in found if name not in expected],
        "of another shape or kind": [
            f"{name} ({_describe(found[name])}, not {_describe(expected[name])})"
            for name in mismatched(expected, found, resizable)
        ],
    }
    if listed := [f"{kind}: {_text.some(names)}" for kind, names in problems.items() if names]:
        raise ValueError(f"{what} does not match the average; " + "; ".join(listed))


def mismatched(
    expected: Mapping[str, Any], found: Mapping[str, Any], resizable: Collection[str] = ()
) -> list[str]:
    """Returns the names that are in both dicts of tensors, but whose tensors do not match.

    They differ in kind (float, complex, integer, or on the meta device), or in shape if the name is
    not in `resizable`.
    """
    return [
        name
        for name, tensor in expected.items()
        if name in found and isinstance(tensor, Tensor)
        if _kind(tensor) != _kind(found[name])
        or (tensor.shape != found[name].shape and name not in resizable)
    ]


def buffer_names(slots: Mapping[str, Slot]) -> set[str]:
    """Returns the names of the buffers among a model's parameters and buffers, `slots`.

    Unlike parameters, buffers may be resized, as those of quantisation observers are.
    """
    return {name for name, slot in slots.items() if slot.table == "_buffers"}


def _kind(value: Any) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    kind = "complex" if value.is_complex() else "float" if value.is_floating_point() else "integer"
    return "meta " * value.is_meta + kind


def _describe(value: Any) -> str:
    return f"{_kind(value)} {tuple(value.shape)}" if isinstance(value, Tensor) else _kind(value)
