"""Turns the layers and BatchNorms of an exported program back into modules, which can be folded.

`torch.export` leaves each layer's tensors in a bare Module of the layer's name, and calls an
operator on them.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from torchfast.common._internals import named_arguments, schema_of
from torchfast.fold import probe
from torchfast.fold.plain import overwrite_module_

_TENSORS = ("weight", "bias", "running_mean", "running_var")


def restore_modules_(program: fx.GraphModule) -> list[nn.Module]:
    """Turns an exported graph's conv, linear and batch_norm operators back into module calls.

    Returns the restored modules, which can then be folded.
    """
    graph, restored = copy.deepcopy(program.graph), {}
    for node in list(graph.nodes):
        is_operator = node.op == "call_function" and hasattr(node.target, "overloadpacket")
        build = _BUILDERS.get(schema_of(node.target).name) if is_operator else None
        if build is None:
            continue
        given = named_arguments(node.target, node.args, node.kwargs)
        nodes = {name: given[name] for name in _TENSORS if given.get(name) is not None}
        if (path := _owner_of(nodes)) is None or (result := _first_result(node)) is None:
            continue
        holder = program.get_submodule(path)
        tensors = {name: getattr(holder, name) for name in nodes}
        if (module := build(node, given | tensors)) is None:
            continue
        if path not in restored and type(holder) is nn.Module and not holder._modules:
            for name in (*holder._parameters, *holder._buffers):
                module._parameters.pop(name, None)
                module._buffers.pop(name, None)
            # Copies, because the program shares its tensors with the model that was exported.
            module._parameters.update(copy.deepcopy(holder._parameters))
            module._buffers.update(copy.deepcopy(holder._buffers))
            if any(tensor.is_meta for tensor in module.state_dict().values()):
                continue
            module.eval()
            overwrite_module_(holder, module)
            restored[path] = repr(module)
        if restored.get(path) != repr(module):  # the same tensors, used with other settings
            continue
        with graph.inserting_before(node):
            call = graph.create_node("call_module", path, (given["input"],))
        result.replace_all_uses_with(call, propagate_meta=True)
        for unused in dict.fromkeys([*node.users, node, *nodes.values()]):
            if not unused.users:
                graph.erase_node(unused)
    if restored:
        modules = {path: program.get_submodule(path) for path in restored}
        for node in graph.find_nodes(op="get_attr"):  # such as num_batches_tracked
            if not node.users and str(node.target).rpartition(".")[0] in modules:
                graph.erase_node(node)
        program.graph = graph
    return [program.get_submodule(path) for path in restored]


def remove_identities_(program: fx.GraphModule) -> None:
    graph = program.graph
    for node in graph.find_nodes(op="call_module"):
        if type(program.get_submodule(node.target)) is nn.Identity:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    program.recompile()


def _owner_of(nodes: dict[str, Any]) -> str | None:
    """Returns the path of the one submodule whose attributes all `nodes` read, or None.

    `nodes` maps an operator's argument names, such as "weight", to fx nodes. Each node must read
    the attribute of that same name.
    """
    owners = {
        str(node.target).removesuffix(f".{name}")
        if node.op == "get_attr" and str(node.target).endswith(f".{name}")
        else None
        for name, node in nodes.items()
    }
    return owners.pop() if len(owners) == 1 else None


def _first_result(node: fx.Node) -> fx.Node | None:
    """Returns the fx node of an operator's first output, or None unless only that one is used."""
    if len(schema_of(node.target).returns) == 1:
        return node
    used = [user for user in node.users if user.users or user.target is not operator.getitem]
    return used[0] if len(used) == 1 and used[0].args[1:] == (0,) else None


def _convolution(node: fx.Node, given: dict[str, Any]) -> nn.Module:
    is_transposed = given.get("transposed", "output_padding" in given)
    first, second, *size = given["weight"].shape
    channels = (first, second * given["groups"])[:: 1 if is_transposed else -1]
    names = ["stride", "padding", "dilation", *["output_padding"] * is_transposed]
    settings = {name: given[name] for name in names}
    settings |= {
        k: v[0] if len(v) == 1 else tuple(v) for k, v in settings.items() if isinstance(v, list)
    }
    kind: Any = probe.CONVS[len(size) - 1 + 3 * is_transposed]
    has_bias = given["bias"] is not None
    return kind(
        *channels, tuple(size), groups=given["groups"], bias=has_bias, device="meta", **settings
    )


def _linear(node: fx.Node, given: dict[str, Any]) -> nn.Module | None:
    if given["weight"].ndim != 2:
        return None
    outputs, inputs = given["weight"].shape
    return nn.Linear(inputs, outputs, given["bias"] is not None, device="meta")


def _batch_norm(node: fx.Node, given: dict[str, Any]) -> nn.Module | None:
    example = given["input"].meta.get("val")
    is_affine = given["weight"] is not None
    if given.get("training") or example is None or is_affine != (given["bias"] is not None):
        return None
    if not 2 <= example.ndim <= 5:
        return None
    kind: Any = probe.NORMS[max(example.ndim - 3, 0)]
    norm = kind(len(given["running_mean"]), given["eps"], affine=is_affine, device="meta")
    norm.num_batches_tracked = None
    return norm


_BUILDERS: dict[str, Callable[[fx.Node, dict[str, Any]], nn.Module | None]] = {
    **{f"aten::conv{kind}{n}d": _convolution for kind in ("", "_transpose") for n in (1, 2, 3)},
    "aten::convolution": _convolution,
    "aten::linear": _linear,
    "aten::batch_norm": _batch_norm,
    "aten::_native_batch_norm_legit_no_training": _batch_norm,
}
