"""Keeps a folded model usable with the tools of the library that it came from."""

import inspect
from collections.abc import Collection

from torch import fx, nn

from torchfast.common._copying import copy_model
from torchfast.common._reach import tensors_in
from torchfast.common._running import Example, state_restored
from torchfast.common._wrappers import unwrap
from torchfast.fold.merge.tracing import bind, raising_function
from torchfast.fold.verify import run_in_eval_mode, same_results

# The folding methods of timm, ultralytics and models derived from RepVGG.
_FOLDING_METHODS = ("fuse", "reparameterize", "switch_to_deploy")
_CANNOT_SAVE = (
    "save_pretrained cannot store a folded model: from_pretrained would build the BatchNorms and "
    "the branches again, without their weights. Save the original model, and fold it after "
    "loading; or save the folded model with torch.save, torch.export or ONNX"
)


def disable_folding_methods_(
    model: nn.Module, changed: Collection[nn.Module], dropped: Collection[str]
) -> None:
    """Makes methods such as timm's `fuse` no-ops on modules that contain a `changed` module.

    Most of these methods assume that a conv before a BatchNorm has no bias, but folding adds one.
    The top-level model's `fuse` still sets the submodules at the paths in `dropped` to None.
    """
    kinds = {type(module) for module in model.modules()}
    methods = {kind: [name for name in _FOLDING_METHODS if hasattr(kind, name)] for kind in kinds}
    for module in model.modules() if any(methods.values()) else ():
        if methods[type(module)] and any(part in changed for part in module.modules()):
            for name in methods[type(module)]:
                _disable_method(
                    module, name, dropped if module is unwrap(model) and name == "fuse" else ()
                )


def _disable_method(module: nn.Module, name: str, dropped: Collection[str]) -> None:
    if not inspect.ismethod(method := getattr(module, name)):
        return
    parameters = inspect.signature(method).parameters.values()
    if all(isinstance(each.default, int) for each in parameters):  # others may do more than fold
        code = fx.Graph()
        owner = code.placeholder("module_")
        for each in parameters:
            code.placeholder(each.name, default_value=each.default)
        for parent, _, key in (path.rpartition(".") for path in dropped):
            holder = code.call_method("get_submodule", (owner, parent))
            code.call_method("add_module", (holder, key, None))
        code.output(owner)
        setattr(module, name, bind(code, module))


def children_dropped_by_own_fold(model: nn.Module, example: Example) -> list[str]:
    """Returns the submodules that `model.fuse()` sets to None, such as a training-only head.

    `fuse` runs on a copy. It may also drop a submodule whose weights it has folded into another,
    which must stay here. So the result is empty unless the unfolded model gives the same first
    output without the dropped submodules.
    """
    if not inspect.isfunction(method := getattr(type(model), "fuse", None)):
        return []
    quiet = {"verbose": False} if "verbose" in inspect.signature(method).parameters else {}
    copied = copy_model(model)
    before = [path for path, _ in copied.named_modules()]
    try:
        method(copied, **quiet)
    except Exception:  # the method needs arguments, or does something other than folding
        return []
    parents = dict(copied.named_modules())
    places = ((path, *path.rpartition(".")[::2]) for path in before[1:])
    dropped = [
        path
        for path, parent, key in places
        if parent in parents and getattr(parents[parent], key, False) is None
    ]
    return dropped if dropped and _runs_without(model, dropped, example) else []


def _runs_without(model: nn.Module, dropped: list[str], example: Example) -> bool:
    expected = next(tensors_in(run_in_eval_mode(model, example)), None)
    with state_restored(model):
        for parent, _, key in (path.rpartition(".") for path in dropped):
            model.get_submodule(parent).add_module(key, None)
        try:
            found = next(tensors_in(run_in_eval_mode(model, example)), None)
        except Exception:
            return False
    return same_results(model, expected, found)


def refuse_save_pretrained_(model: nn.Module, changed: Collection[nn.Module]) -> None:
    """Makes `save_pretrained` raise on each module that contains a module `changed` by folding.

    `from_pretrained` would build the unfolded architecture, which the saved weights do not fit.
    """
    kinds = {kind for kind in set(map(type, model.modules())) if hasattr(kind, "save_pretrained")}
    for module in model.modules() if kinds else ():
        if type(module) in kinds and any(part in changed for part in module.modules()):
            code = fx.Graph()
            refuse = code.placeholder("refuse_")
            code.placeholder("*args"), code.placeholder("**kwargs")
            code.output(code.call_method("__call__", (refuse,)))
            vars(module)["save_pretrained"] = bind(code, raising_function(_CANNOT_SAVE))
