"""Saved-tensor hooks that save a way to recompute a tensor, in place of the tensor."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfast.fold.training import internals
from torchfast.ops.internals import version_of


class Recipe(NamedTuple):
    """How to recompute a tensor in backward instead of saving it: `function(source, *arguments)`.

    `source` is stored as the saved-tensor hook packed it, and is unpacked first.
    """

    function: Callable[..., Tensor]
    source: "Saved"
    arguments: tuple[Any, ...]


class Saved(NamedTuple):
    tensor: Tensor  # with a recipe, an empty tensor that shares the original's version counter
    version: int
    recipe: Recipe | None = None
    view: tuple[Any, ...] | None = None  # the arguments of `as_strided`, for a view of the result


class Recomputing(torch.autograd.graph.saved_tensors_hooks):
    """Saved-tensor hooks for one forward pass, which recompute chosen tensors in backward.

    `recompute_on_backward` chooses a tensor. All others are saved as usual.
    """

    def __init__(self) -> None:
        # By id: a weak reference to the tensor, its address, and what is saved in its place.
        self._recomputable: dict[int, tuple[weakref.ref[Tensor], Any, Saved]] = {}
        super().__init__(self, unpack)

    def __exit__(self, *args: object) -> None:
        super().__exit__(*args)
        self._recomputable.clear()  # autograd keeps this object until the backward pass
        del self.pack_hook

    def recompute_on_backward(
        self, tensor: Tensor, function: Callable[..., Tensor], source: Tensor, *arguments: Any
    ) -> None:
        """Makes backward recompute `tensor` as `function(source, *arguments)`, not save it.

        Does nothing while other saved-tensor hooks, such as a checkpoint's, are active.
        """
        if internals.pack_hook() is not self:  # other hooks, such as a checkpoint's, are active
            return
        counter, recomputable, key = tensor.detach(), self._recomputable, id(tensor)
        counter.data = counter.new_empty(0)
        saved = Saved(counter, version_of(tensor), Recipe(function, self(source), arguments))
        recomputable[key] = (
            weakref.ref(tensor, lambda _: recomputable.pop(key, None)),
            _memory_of(tensor),
            saved,
        )

    @internals.never_compiled
    def __call__(self, tensor: Tensor) -> Saved:
        """The pack hook: returns what autograd stores for backward in place of `tensor`.

        That is a way to recompute it, if the tensor or its base was registered for that and has not
        changed since. Otherwise it is the tensor, with its version.
        """
        base = internals.base_of(tensor)
        whole = tensor if base is None else base
        if found := self._recomputable.get(id(whole)):
            _, address, saved = found
            if version_of(whole) == saved.version and _memory_of(whole) == address:
                if base is None:
                    return saved
                if tensor.dtype is base.dtype and not tensor.is_neg():
                    return saved._replace(
                        view=(tensor.shape, tensor.stride(), tensor.storage_offset())
                    )
        # Detaching avoids a cycle with `grad_fn`. A leaf is kept, as its `.data` may be replaced.
        return Saved(tensor if tensor.is_leaf else tensor.detach(), version_of(tensor))


def _memory_of(tensor: Tensor) -> tuple[int, bool]:
    """Returns the tensor's address and whether its storage is resizable, to detect hidden changes.

    Sharing a storage with numpy makes it non-resizable. Writes by numpy change no version counter.
    """
    return tensor.data_ptr(), tensor.untyped_storage().resizable()


@internals.never_compiled
def unpack(saved: Saved) -> Tensor:
    tensor, version, recipe, view = saved
    if version_of(tensor) != version:  # autograd leaves this check to the hooks
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {tensor.dtype} tensor is at version {version_of(tensor)}; expected "
            f"version {version} instead"
        )
    if recipe is None:
        return tensor
    values = recipe.function(unpack(recipe.source).detach(), *recipe.arguments)
    return values if view is None else values.as_strided(*view)
