"""`fuse_model`, which records a run of a model, plans the folds, applies and verifies them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

import torch
from torch import fx, nn

from torchfast.common._contents import refuse_tensors
from torchfast.common._running import Example, collector_paused, protected_run
from torchfast.common._wrappers import named_modules, require_module
from torchfast.fold.folding import Folding, Request
from torchfast.fold.loading import Loading, loaded_copy
from torchfast.fold.plain import overwrite_module_, shallow_copy
from torchfast.fold.report import FoldReport
from torchfast.fold.trial import Trial, verified_trial

Model = TypeVar("Model", bound=nn.Module)


@protected_run()
def fuse_model(
    model: Model,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    inplace: bool = False,
    verify: bool = True,
    exclude: Iterable[str | nn.Module] = (),
    more_examples: Iterable[tuple[Any, Mapping[str, Any] | None]] = (),
    reparameterize: bool | Literal["all"] = False,
    state: Mapping[str, Any] | None = None,
) -> tuple[Model, FoldReport]:
    """Folds every BatchNorm that a run of `model(*args, **kwargs)` shows to be foldable.

        fused, report = fuse_model(model, images, reparameterize=True)
        print(report)

    Args:
        model: The model to fold. It is folded as in eval mode, whichever mode it is in.
        args: An example input: a tensor, or a tuple of the positional arguments. The folds are
            checked only on the code paths that the examples take.
        kwargs: The keyword arguments of the example.
        inplace: Change `model` itself instead of a copy. After an error it is unchanged.
        verify: Compare the outputs with the original's, and raise ValueError if they differ on an
            example. A fold that is wrong only for other values or another size is left out.
        exclude: Modules, or their names, that must not change. Their submodules are excluded too.
        more_examples: Further `(args, kwargs)` pairs, which cover further code paths.
        reparameterize: Also merge linear branches into one layer, and fold BatchNorms across sums,
            averages and splits. This changes the keys of the folded model's `state_dict`.
            "all" also merges through padding and products, and may merge more in any version.
            It keeps only the results of `forward`: it also folds a BatchNorm into the next layer,
            which changes the features that a submodule or another method returns.
        state: The `state_dict` of a folded or merged model, of any version. The result gets the
            structure that its keys show, and its values. Nothing is verified then.

    Returns:
        The folded model in eval mode, and a `FoldReport` that says where each BatchNorm went or why
        it was left.
    """
    examples = [Example.of(args, kwargs), *map(_further_example, more_examples)]
    require_module(model)
    if isinstance(reparameterize, str) and reparameterize != "all":
        raise ValueError(f'reparameterize must be False, True or "all", not {reparameterize!r}')
    excluded = dict.fromkeys(_excluded(model, exclude), "was excluded")
    refuse_tensors(model, lambda t: t.is_meta, "is on the meta device; folding needs the values")
    request = Request(examples, excluded, reparameterize)

    with torch.inference_mode(False), collector_paused():
        if state is not None:
            loading = loaded_copy(model, request, state)
            if inplace:
                with _restored_on_error(model):
                    (loading := Loading(model, loading.request, loading.state)).load()
            return loading.model, loading.report
        trial = verified_trial(model, request) if verify else Trial(model, request)
        report = trial.report
        if not inplace:
            return trial.folding.model, report
        request, unstorable = trial.request, trial.folding.unstorable
        del trial
        with _restored_on_error(model):
            Folding(model, request).fold(report, unstorable)
        return model, report


@contextmanager
def _restored_on_error(model: nn.Module) -> Iterator[None]:
    """Restores the class and attributes of each module of `model` if the `with` block raises.

    Tensor values need no backup, since folding writes them last.
    """
    saved = {module: shallow_copy(module) for module in model.modules()}
    try:
        yield
    except BaseException:
        for module, before in saved.items():
            overwrite_module_(module, before)
            if isinstance(module, fx.GraphModule):
                module.recompile()
        raise


def _further_example(pair: Any) -> Example:
    if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], Mapping | None)):
        raise TypeError("each of more_examples must be a pair (args, kwargs); kwargs may be None")
    return Example.of(*pair)


def _excluded(model: nn.Module, exclude: Iterable[str | nn.Module]) -> set[str]:
    if exclude == ():
        return set()
    names = named_modules(model)
    modules: dict[Any, nn.Module] = {name: m for m, aliases in names.items() for name in aliases}
    modules |= {module: module for module in model.modules()}
    found = set()
    for item in [exclude] if isinstance(exclude, str | nn.Module) else exclude:
        if item not in modules:
            what = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
            raise ValueError(f"exclude has {what}, which is not a submodule of the model")
        found |= {names[module][0] for module in named_modules(modules[item])}
    return found
