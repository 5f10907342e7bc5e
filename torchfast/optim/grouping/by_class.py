"""The roles that follow from the classes of a model's layers, without running it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from torchfast.common._reach import leaves_in
from torchfast.optim.grouping import roles
from torchfast.optim.grouping.roles import Layout, Role

Modules = Mapping[nn.Module, list[str]]

_CONVS = nn.modules.conv._ConvNd
_HEAD = re.compile(r"(?:^|[._])(?:heads?|classifier|score)(?=$|[._])[^.]*")
_WEIGHTS = "weight", "weight_v", "weight_orig", "original", "original1"  # also under weight_norm


def role_by_class(parameter: Tensor, key: str, layers: Sequence[nn.Module]) -> Role:
    """Chooses Muon or AdamW for a parameter from its shape, its name and the class of its layer.

    `layers` are the modules that hold the parameter, and `key` is its name in the first of them.
    """
    layer, kind = layers[0], type(layers[0]).__name__
    if roles.is_vector(parameter) or "bias" in key or key == "A_log":
        return roles.VECTOR
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm) or kind.endswith("Norm"):
        return roles.VECTOR
    if any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in layers):
        return roles.EMBEDDING
    if isinstance(layer, _CONVS) and key in _WEIGHTS:
        return roles.DEPTHWISE if layer.groups > 1 and parameter.shape[1] == 1 else roles.FILTER
    if parameter.ndim == 2 and _is_matrix_of(layer, key):
        return roles.hidden(Layout(transposed=_is_transposed_linear(layer)))
    # transformers notes the layout on each module of experts that its kernels can run.
    if parameter.ndim == 3 and key.endswith("_proj") and "is_transposed" in vars(layer):
        takes_turns = key == "gate_up_proj" and not vars(layer).get("is_concatenated", True)
        role = roles.hidden(Layout(stacked=True, transposed=vars(layer)["is_transposed"]))
        return role._replace(interleaves=1 + takes_turns)
    return Role("adamw", "in no layer of a known class; an example would show what it does")


def _is_matrix_of(layer: nn.Module, key: str) -> bool:
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase):
        return "weight" in key
    return key in _WEIGHTS and (isinstance(layer, nn.Linear) or _is_transposed_linear(layer))


def _is_transposed_linear(module: nn.Module) -> bool:
    """Whether `module` is transformers' `Conv1D`: GPT-2's linear layer with a transposed weight."""
    return any(
        kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
        for kind in type(module).__mro__
    )


def _trained_layers(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.Linear | _CONVS) or _is_transposed_linear(module)
        if any(parameter.requires_grad for parameter in module.parameters())
    ]


def first_conv(model: nn.Module) -> nn.Module | None:
    """The first conv, if it has as few input channels as an image."""
    conv = next((each for each in model.modules() if isinstance(each, _CONVS)), None)
    return conv if conv is not None and conv.in_channels <= roles.MOST_COLOURS else None


def declared_outputs(model: Any) -> set[nn.Module]:
    """The output layers that a model of transformers or timm names itself."""
    for method in ("get_output_embeddings", "get_classifier"):
        found = getattr(model, method, lambda: None)()
        if named := [each for each in leaves_in(found) if isinstance(each, nn.Module)]:
            return {part for each in named for part in each.modules()}
    return set()


def possible_outputs(model: nn.Module, modules: Modules) -> set[nn.Module]:
    """The layers that may be outputs: the last of the model, of its parts and of its heads."""
    if found := declared_outputs(model):
        return found
    layers = _trained_layers(model)
    heads = {
        path[: match.end()]: layer
        for layer in layers
        for path in modules.get(layer, [])[:1]
        for match in _HEAD.finditer(path)
    }
    is_bare = getattr(model, "base_model", None) is model  # a model of transformers without a head
    last = [] if heads or is_bare else layers[-1:]
    return {*heads.values(), *last, *_last_layers_of_parts(model)}


def _last_layers_of_parts(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the likely output layers of the model's children, such as a decoder or auxiliary head.

    A child's declared output layers come first, and otherwise its last trained linear or
    convolution layer is considered. The children of a ModuleDict are treated as whole models.
    """
    for part in () if isinstance(model, nn.Sequential) else model.children():
        last, is_model = _trained_layers(part)[-1:], isinstance(model, nn.ModuleDict)
        is_block = isinstance(part, nn.Sequential | nn.ModuleList | nn.MultiheadAttention)
        ends_with_layer = last and last[0] in set(part.children())
        if declared := declared_outputs(part):
            yield from declared
        elif (is_model and last != [part]) or (ends_with_layer and not is_block):
            yield from last
