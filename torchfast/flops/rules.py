"""Maps each operator to its cost formula: the built-in tables, and rules that users register."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from torchfast.common import _checks
from torchfast.common._internals import is_pointwise, out_of_place_name, qualified_name, schema_of
from torchfast.flops import costs
from torchfast.flops.costs import Cost, Rule

# The tables list operators by name, without the underscore of in-place variants. Unlisted operators
# that torch tags as pointwise count per output element; views and factories are free. Attention
# depends on masks, so its operators are in `attention.py`.
_ATEN: dict[Rule, str] = {
    costs.product: "mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2",
    costs.added_product: "addmm baddbmm addbmm addmv _addmm_activation",
    costs.grouped_product: "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2",
    costs.packed_product(operand=0, axis=-1): """
        _weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int4pack_mm_with_scales_and_zeros
        _weight_int8pack_mm _dyn_quant_matmul_4bit _mixed_dtypes_linear
        _sparse_semi_structured_linear
    """,
    costs.packed_product(operand=1, axis=0): "_cslt_sparse_mm",
    costs.packed_product(operand=2, axis=0): "_sparse_semi_structured_mm",
    costs.packed_product(operand=3, axis=0): "_sparse_semi_structured_addmm",
    costs.convolution: "convolution _convolution convolution_overrideable",
    costs.backend_convolution(transposed=False): """
        cudnn_convolution cudnn_convolution_relu cudnn_convolution_add_relu miopen_convolution
        mkldnn_convolution _slow_conv2d_forward
    """,
    costs.backend_convolution(transposed=True): """
        cudnn_convolution_transpose miopen_convolution_transpose
    """,
    costs.convolution_backward: "convolution_backward",
    costs.fourier_transform(per_point=5): "_fft_c2c",
    costs.fourier_transform(per_point=2.5): "_fft_r2c _fft_c2r",
    costs.triangular_solve: "linalg_solve_triangular",
    costs.legacy_triangular_solve: "triangular_solve",
    costs.inverse: "linalg_inv_ex",
    costs.general_solve: "_linalg_solve_ex",
    costs.trilinear: "_trilinear",
    costs.embedding_bag: "_embedding_bag _embedding_bag_forward_only",
    costs.quantized_rnn("LSTM"): "quantized_lstm",
    costs.quantized_rnn("GRU"): "quantized_gru",
    costs.multi_head_attention: "_native_multi_head_attention",
    costs.encoder_layer: "_transformer_encoder_layer_fwd",
    costs.per_output: """
        hardswish hardsigmoid hardtanh hardshrink softshrink elu celu gelu glu silu mish softplus
        leaky_relu rrelu_with_noise _prelu_kernel log_sigmoid_forward threshold floor_divide addr
        polar complex grid_sampler_2d grid_sampler_3d cudnn_grid_sampler affine_grid_generator
        upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa linalg_cross
    """,
    costs.per_input: """
        sum nansum mean prod amax amin aminmax max min argmax argmin var std var_mean std_mean norm
        linalg_vector_norm logsumexp cumsum cumprod cummax cummin logcumsumexp trace renorm
        _softmax _safe_softmax _masked_softmax _log_softmax _weight_norm_interface _fused_rms_norm
        native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit
        _native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update
        native_layer_norm native_group_norm avg_pool2d avg_pool3d _adaptive_avg_pool2d
        _adaptive_avg_pool3d max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
        adaptive_max_pool3d col2im mse_loss smooth_l1_loss huber_loss binary_cross_entropy
        binary_cross_entropy_with_logits quantized_batch_norm quantized_max_pool1d
        quantized_max_pool2d quantized_max_pool3d _fused_moving_avg_obs_fq_helper
        fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
    """,
    costs.free: """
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
        _linalg_check_errors
        fill zero resize set empty_like zeros_like ones_like full_like rand_like randn_like
        new_empty new_empty_strided new_zeros new_ones new_full bernoulli uniform normal random
        exponential multinomial native_dropout nll_loss_forward nll_loss2d_forward
        _pack_padded_sequence _cudnn_rnn_flatten_weight _use_cudnn_rnn_flatten_weight
        _nested_tensor_from_mask_left_aligned record_stream
        _sparse_coo_tensor_with_dims_and_tensors quantize_per_tensor quantize_per_channel
        quantize_per_tensor_dynamic dequantize int_repr q_scale q_zero_point qscheme
        _nested_get_offsets _nested_get_lengths _nested_get_ragged_idx _nested_get_min_seqlen
        _nested_get_max_seqlen _nested_get_jagged_dummy
    """,
}
_TORCHVISION: dict[Rule, str] = {
    costs.deformable_convolution: "deform_conv2d",
    costs.deformable_convolution_backward: "_deform_conv2d_backward",
    costs.suppression: "nms",
    costs.per_output: "roi_align roi_pool ps_roi_align ps_roi_pool",
    costs.free: """
        _roi_align_backward _roi_pool_backward _ps_roi_align_backward _ps_roi_pool_backward
    """,
}
_QUANTIZED: dict[Rule, str] = {
    costs.packed_product(operand=0, axis=-1): """
        matmul linear linear_relu linear_leaky_relu linear_tanh linear_dynamic linear_relu_dynamic
        linear_dynamic_fp16 linear_relu_dynamic_fp16
    """,
    costs.quantized_convolution: "conv2d_add conv2d_add_relu "
    + " ".join(
        f"conv{n}d conv{n}d_relu conv{n}d_dynamic conv_transpose{n}d conv_transpose{n}d_dynamic"
        for n in (1, 2, 3)
    ),
    costs.quantized_rnn("LSTM"): "quantized_lstm_cell_dynamic",
    costs.quantized_rnn("GRU"): "quantized_gru_cell_dynamic",
    costs.quantized_rnn("RNN"): "quantized_rnn_tanh_cell_dynamic quantized_rnn_relu_cell_dynamic",
    costs.embedding_bag: "embedding_bag_byte embedding_bag_4bit",
    costs.per_output: """
        add add_relu add_scalar add_scalar_relu mul mul_relu mul_scalar mul_scalar_relu celu clamp
        elu hardswish leaky_relu prelu relu6 sigmoid threshold
    """,
    costs.per_input: """
        batch_norm batch_norm_relu batch_norm1d batch_norm1d_relu batch_norm2d batch_norm2d_relu
        batch_norm3d batch_norm3d_relu group_norm instance_norm layer_norm softmax max_pool1d
        max_pool2d
    """,
    costs.free: "cat cat_relu dropout embedding_byte embedding_4bit",
}
_TABLES = {"aten": _ATEN, "torchvision": _TORCHVISION, "quantized": _QUANTIZED}
_TABLES["torchfast"] = {
    costs.per_input: "batch_norm_act",
    costs.free: "batch_norm_act_apply batch_norm_act_backward",
}
_BUILT_IN = {
    (library, name): rule
    for library, table in _TABLES.items()
    for rule, names in table.items()
    for name in names.split()
}
_MATRIX_WORK = ("mm", "linear_", "conv", "attention", "rnn", "lstm", "gru", "dist", "linalg")


@functools.cache
def built_in_rule(op: Any) -> Rule | None:
    name = out_of_place_name(op)
    if (op.namespace, name) in _BUILT_IN:
        return _BUILT_IN[op.namespace, name]
    if op.namespace != "aten":
        return costs.free if op.namespace in ("profiler", "prim") else None
    takes_tensors = any("Tensor" in str(a.type) and not a.is_out for a in schema_of(op).arguments)
    if op.is_view or torch.Tag.inplace_view in op.tags or not takes_tensors:
        return costs.free
    if name.startswith("__") or is_pointwise(op):
        return costs.per_output
    # Only the matrix work of the backward pass is reported.
    plain = not any(word in name.replace("bilinear", "") for word in _MATRIX_WORK)
    return costs.free if "backward" in name and plain else None


_user_rules: OrderedDict[int, tuple[Any, Callable[..., Any]]] = OrderedDict()


def register_flop_rule(target: Any, rule: Callable[..., int | Cost]) -> RemovableHandle:
    """Tells `count_flops` the cost of an operator, or of all that a class of modules does.

    For an operator (`torch.ops.library.name`, or "library::name") the rule is called with
    `(args, kwargs, output)`, and for a module class with `(module, args, kwargs, output)`. It
    returns the MACs, or `(macs, elementwise)`, and should read only shapes. The handle that is
    returned has `remove()`, and is a context manager.

        with register_flop_rule(MyTritonLinear, lambda m, args, kwargs, y: y.numel() * m.width):
            report = count_flops(model, x)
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
    """Returns the registered rules by module class or operator name. The latest one wins."""
    return {target: functools.partial(_checked, rule) for target, rule in _user_rules.values()}


def _checked(rule: Callable[..., Any], *args: Any) -> Cost:
    result = rule(*args)
    macs, elementwise = result if isinstance(result, tuple) else (result, 0)
    return _checks.integer("a rule's macs", macs), _checks.integer("a rule's count", elementwise)
