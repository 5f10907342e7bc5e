"""The private parts of torch on which watching a model's operators rests.

torch documents dispatch modes and pytrees as its extension points, but under private names.
"""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

__all__ = ["OperatorMode", "tree_map_only", "written_by"]


class OperatorMode(TorchDispatchMode):
    """Sees each aten operator that runs."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wrapper imports torch._dynamo, which takes seconds


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of an operator changes in place."""
    if not op._schema.is_mutable:
        return []
    written: list[Any] = []
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            written += value if isinstance(value, list | tuple) else [value]
    return [tensor for tensor in written if isinstance(tensor, Tensor)]
