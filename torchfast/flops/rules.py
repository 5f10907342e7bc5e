"""What each operator costs.

A rule takes an operator's `(args, kwargs, output)` and returns `(macs, elementwise)`.
"""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from torchfast import _checks
from torchfast._internals import operands, qualified_name, schema_of

Cost = tuple[int, int]
Rule = Callable[[Any, Any, Any], Cost]


def free(args: Any, kwargs: Any, output: Any) -> Cost:
    return 0, 0


def _floats_in(values: Any) -> int:
    """The size of the first tensor. Arithmetic on indices and masks is not counted."""
    first = operands(values)[0]
    return first.numel() if first.is_floating_point() or first.is_complex() else 0


def _per_output(args: Any, kwargs: Any, output: Any) -> Cost:
    return 0, _floats_in(output) if isinstance(output, Tensor | tuple) else 0


def per_input(args: Any, kwargs: Any, output: Any) -> Cost:
    return 0, _floats_in(args[0] if args else kwargs["input"])


def _product(args: Any, kwargs: Any, output: Any) -> Cost:
    """a (..., m, k) or (k) times b (..., k, n) or (k)."""
    a, b = args[:2]
    return a.numel() * (b.shape[-1] if b.ndim > 1 else 1), 0


def _added_product(args: Any, kwargs: Any, output: Any) -> Cost:
    return _product(args[1:], kwargs, output)[0], output.numel()


def _grouped_product(args: Any, kwargs: Any, output: Any) -> Cost:
    a, b = args[:2]  # if only `a` has a group axis, the groups share out the columns of `b`
    return math.prod(a.shape[-b.ndim :]) * b.shape[-1], 0


def _convolution_macs(input: Tensor, weight: Tensor, output: Tensor, transposed: bool) -> int:
    return (input if transposed else output).numel() * math.prod(weight.shape[1:])


def _convolution(args: Any, kwargs: Any, output: Any) -> Cost:
    input, weight, bias = args[:3]
    return _convolution_macs(input, weight, output, args[6]), output.numel() * (bias is not None)


def _convolution_backward(args: Any, kwargs: Any, output: Any) -> Cost:
    gradient, input, weight = args[:3]
    return _convolution_macs(input, weight, gradient, args[7]) * sum(args[10][:2]), 0


def _trilinear(args: Any, kwargs: Any, output: Any) -> Cost:
    """Bilinear: two contractions, of which the first sums the axes that the third tensor lacks."""
    shapes = [list(tensor.shape) for tensor in args[:3]]
    for shape, missing in zip(shapes, args[3:6], strict=True):
        for axis in sorted(missing):
            shape.insert(axis, 1)
    first = torch.broadcast_shapes(shapes[0], shapes[1])
    kept = [1 if axis in args[6] and axis in args[5] else n for axis, n in enumerate(first)]
    return math.prod(first) + math.prod(torch.broadcast_shapes(kept, shapes[2])), 0


def _embedding_bag(args: Any, kwargs: Any, output: Any) -> Cost:
    return 0, args[1].numel() * args[0].shape[1]


def _attention(args: Any, kwargs: Any, output: Any) -> Cost:
    query, key, value = args[:3]
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return scores * (query.shape[-1] + value.shape[-1]), scores


def _attention_backward(args: Any, kwargs: Any, output: Any) -> Cost:
    return 2 * _attention(args[1:], kwargs, output)[0], 0


def _multi_head_attention(args: Any, kwargs: Any, output: Any) -> Cost:
    query, key, _, width, heads = args[:5]
    pairs = math.prod(query.shape[:-1]) * key.shape[-2]
    projected = 2 * (query.numel() + key.numel())
    return (projected + 2 * pairs) * width, projected + heads * pairs


def _encoder_layer(args: Any, kwargs: Any, output: Any) -> Cost:
    x, width, heads = args[:3]
    macs, elementwise = _multi_head_attention((x, x, x, width, heads), kwargs, output)
    hidden = x.numel() // width * len(args[14])
    return macs + 2 * hidden * width, elementwise + 2 * hidden + 5 * x.numel()


_SDPA = """_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"""

# By the names of aten operators, without the underscore of their in-place forms. All that torch
# tags as pointwise count per output element, and views and factories are free.
_TABLE: dict[Rule, str] = {
    _product: "mm bmm mv dot vdot _int_mm _scaled_mm",
    _added_product: "addmm baddbmm addbmm addmv _addmm_activation",
    _grouped_product: "_grouped_mm",
    _convolution: "convolution _convolution",
    _convolution_backward: "convolution_backward",
    _trilinear: "_trilinear",
    _embedding_bag: "_embedding_bag _embedding_bag_forward_only",
    _attention: _SDPA,
    _attention_backward: " ".join(f"{name}_backward" for name in _SDPA.split()),
    _multi_head_attention: "_native_multi_head_attention",
    _encoder_layer: "_transformer_encoder_layer_fwd",
    _per_output: """
        hardswish hardsigmoid hardtanh hardshrink softshrink elu celu gelu glu silu mish softplus
        leaky_relu rrelu_with_noise _prelu_kernel log_sigmoid_forward threshold floor_divide addr
        polar complex grid_sampler_2d grid_sampler_3d cudnn_grid_sampler affine_grid_generator
        upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa linalg_cross
    """,
    per_input: """
        sum nansum mean prod amax amin aminmax max min argmax argmin var std var_mean std_mean norm
        linalg_vector_norm logsumexp cumsum cumprod cummax cummin logcumsumexp trace renorm
        _softmax _safe_softmax _masked_softmax _log_softmax _weight_norm_interface _fused_rms_norm
        native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit
        _native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update
        native_layer_norm native_group_norm avg_pool2d avg_pool3d _adaptive_avg_pool2d
        _adaptive_avg_pool3d max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
        adaptive_max_pool3d col2im mse_loss smooth_l1_loss huber_loss binary_cross_entropy
        binary_cross_entropy_with_logits
    """,
    free: """
        clone copy _to_copy _unsafe_view lift_fresh_copy cat stack unsafe_split
        unsafe_split_with_sizes repeat repeat_interleave roll flip rot90 tril triu diag_embed
        pixel_shuffle pixel_unshuffle channel_shuffle im2col constant_pad_nd reflection_pad1d
        reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d max_unpool2d max_unpool3d
        embedding embedding_renorm index _unsafe_index index_select index_put _index_put_impl
        index_copy index_fill index_add gather scatter scatter_add scatter_reduce take where
        masked_fill masked_select masked_scatter slice_scatter select_scatter nonzero sort topk
        unique_dim _unique2 unique_consecutive bincount histc bucketize searchsorted isin any all
        equal allclose is_nonzero is_same_size _local_scalar_dense _assert_async _is_all_true
        fill zero resize set empty_like zeros_like ones_like full_like rand_like randn_like
        new_empty new_empty_strided new_zeros new_ones new_full bernoulli uniform normal random
        exponential multinomial native_dropout nll_loss_forward nll_loss2d_forward
        _pack_padded_sequence _cudnn_rnn_flatten_weight _use_cudnn_rnn_flatten_weight
        _nested_tensor_from_mask_left_aligned record_stream
        _sparse_coo_tensor_with_dims_and_tensors
    """,
}
_BUILT_IN = {name: rule for rule, names in _TABLE.items() for name in names.split()}
_MATRIX_WORK = ("mm", "linear_", "conv", "attention", "rnn", "lstm", "gru", "dist", "linalg")


@functools.cache
def built_in_rule(op: Any) -> Rule | None:
    if op.namespace != "aten":
        return free if op.namespace in ("profiler", "prim") else None
    name = op.overloadpacket.__name__
    name = name if name.endswith("__") else name.removesuffix("_")
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    takes_tensors = any("Tensor" in str(a.type) and not a.is_out for a in schema_of(op).arguments)
    if op.is_view or torch.Tag.inplace_view in op.tags or not takes_tensors:
        return free
    packet = getattr(torch.ops.aten, name, op.overloadpacket)
    if name.startswith("__") or any(
        torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads()
    ):
        return _per_output
    # Only the matrix work of the backward pass is reported.
    plain = not any(word in name.replace("bilinear", "") for word in _MATRIX_WORK)
    return free if "backward" in name and plain else None


_user_rules: OrderedDict[int, tuple[Any, Callable[..., Any]]] = OrderedDict()


def register_flop_rule(target: Any, rule: Callable[..., int | Cost]) -> RemovableHandle:
    """Tells `count_flops` the cost of an operator, or of all that a class of modules does.

    For an operator (`torch.ops.library.name`, or "library::name") the rule is called with
    `(args, kwargs, output)`, and for a module class with `(module, args, kwargs, output)`. It
    returns the MACs, or `(macs, elementwise)`, and should read only shapes. The handle that is
    returned has `remove()`, and is a context manager.
    """
    if not (isinstance(target, type) and issubclass(target, nn.Module)):
        target = qualified_name(target, target)
        if not isinstance(target, str) or "::" not in target:
            raise TypeError(f"target must be a module class or an operator, not {target!r}")
    if not callable(rule):
        raise TypeError(f"rule must be a function, not {rule!r}")
    handle = RemovableHandle(_user_rules)
    _user_rules[handle.id] = target, rule
    return handle


def user_rules() -> dict[Any, Callable[..., Cost]]:
    """By module class or operator name. A later rule replaces an earlier one."""
    return {target: functools.partial(_checked, rule) for target, rule in _user_rules.values()}


def _checked(rule: Callable[..., Any], *args: Any) -> Cost:
    result = rule(*args)
    macs, elementwise = result if isinstance(result, tuple) else (result, 0)
    return _checks.integer("a rule's macs", macs), _checks.integer("a rule's count", elementwise)
