"""Low-precision, sparse, quantised and vision operators, against their plain equivalents."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import flop_registry

from torchfast import count_flops
from torchfast.flops import attention, costs, rules

aten = torch.ops.aten
FP8, FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
M, K, N = 32, 128, 64


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def macs(function, *args):
    return count_flops(function, args, strict=True).macs


def test_every_operator_with_a_rule_in_torch_has_one_here():
    import torch.nn.attention.varlen

    packets = [op for op in flop_registry if isinstance(op, torch._ops.OpOverloadPacket)]
    others = {str(op) for op in flop_registry if op not in packets}
    assert len(packets) > 20 and others <= {"flex_attention", "flex_attention_backward"}
    for packet in packets:
        rule = rules.built_in_rule(packet.default)
        assert packet._qualified_op_name in attention.OPERATORS or rule not in (None, costs.free)


def test_scaled_products():
    one = meta(dtype=torch.float32)
    a, b = meta(M, K, dtype=FP8), meta(N, K, dtype=FP8).T
    whole = F.ScalingType.TensorWise
    assert macs(torch._scaled_mm, a, b, one, one) == M * K * N
    assert macs(lambda a, b, s: F.scaled_mm(a, b, s, whole, s, whole), a, b, one) == M * K * N


def test_packed_fp4_has_two_values_in_each_element():
    a, b = meta(128, K // 2, dtype=FP4), meta(128, K // 2, dtype=FP4).T
    scale = meta(128, K // 16, dtype=FP8)
    assert macs(torch._scaled_mm, a, b, scale, scale, None, None, torch.bfloat16) == 128 * K * 128
    holder = nn.Identity()
    holder.weight = nn.Parameter(a, requires_grad=False)
    assert count_flops(holder, meta(1)).params == 128 * K


def test_scaled_grouped_products():
    a, b = meta(M, K, dtype=FP8), meta(4, N, K, dtype=FP8).mT
    scales = meta(M, dtype=torch.float32), meta(4, N, dtype=torch.float32)
    ends = meta(4, dtype=torch.int32)
    assert macs(torch._scaled_grouped_mm, a, b, *scales, ends) == M * K * N


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("a", "b", "groups"),
    [((M, K), (4, K, N), 1), ((4, M, K), (K, N), 1), ((4, M, K), (4, K, N), 4)],
)
def test_grouped_products_in_any_dtype(a, b, groups, dtype):
    a, b = (torch.ones(shape, dtype=dtype, requires_grad=True) for shape in (a, b))
    ends = None if groups == 4 else torch.arange(1, 5).int() * (M if a.ndim == 2 else N) // 4
    for method in ("shapes", "real"):
        report = count_flops(torch._grouped_mm, (a, b, ends), backward=True, method=method)
        assert (report.macs, report.backward_macs) == (groups * M * K * N, 2 * groups * M * K * N)


def test_integer_weights():
    x = torch.ones(M, K, dtype=torch.bfloat16)
    int8 = torch.ones(N, K, dtype=torch.int8)
    int4 = aten._convert_weight_to_int4pack_for_cpu(int8.int(), 2)
    assert macs(aten._weight_int8pack_mm, x, int8, x.new_ones(N)) == M * K * N
    assert macs(aten._weight_int4pack_mm_for_cpu, x, int4, 32, x.new_ones(4, N, 2)) == M * K * N
    on_gpu = meta(N // 8, K // 32, 32, 1, dtype=torch.int32)
    assert macs(aten._weight_int4pack_mm, meta(M, K), on_gpu, 32, meta(4, N, 2)) == M * K * N


def test_products_with_2_of_4_sparse_weights_cost_as_dense_ones():
    half, index = meta(N, K // 2), meta(N, K // 16, dtype=torch.int16)
    assert macs(aten._sparse_semi_structured_linear, meta(M, K), half, index) == M * K * N
    assert macs(aten._sparse_semi_structured_mm, half, index, meta(K, M)) == M * K * N
    assert macs(aten._sparse_semi_structured_addmm, meta(N), half, index, meta(K, M)) == M * K * N
    assert macs(aten._cslt_sparse_mm, meta(N, K * 9 // 16), meta(K, M)) == M * K * N


def test_fourier_transforms():
    x = torch.ones(3, 8, 16)
    for function, argument, expected in [
        (torch.fft.fft, x.cfloat(), 5 * 384 * 4),
        (torch.fft.rfft2, x, 2.5 * 384 * 7),
        (torch.fft.irfft2, torch.fft.rfft2(x), 2.5 * 384 * 7),
    ]:
        for method in ("shapes", "real"):
            report = count_flops(function, argument, strict=True, method=method)
            assert (report.macs, report.elementwise) == (0, expected)


@pytest.mark.parametrize("method", ["shapes", "real"])
def test_a_deformable_convolution_has_the_macs_of_a_plain_one(method):
    ops = pytest.importorskip("torchvision.ops")
    x, options = torch.ones(1, 4, 8, 8, requires_grad=True), {"padding": 1, "groups": 2}
    plain = count_flops(nn.Conv2d(4, 6, 3, **options), x, backward=True)
    layer, offsets = ops.DeformConv2d(4, 6, 3, **options), torch.zeros(1, 18, 8, 8)
    report = count_flops(layer, (x, offsets), backward=True, strict=True, method=method)
    assert (report.macs, report.backward_macs) == (plain.macs, plain.backward_macs) == (6912, 13824)
    assert report.elementwise == 64 * 36 + plain.elementwise


def test_the_operators_of_a_detection_head():
    ops = pytest.importorskip("torchvision.ops")
    boxes, x = torch.tensor([[0.0, 0, 4, 4]] * 5), torch.ones(1, 3, 8, 8, requires_grad=True)
    report = count_flops(ops.roi_align, (x, [boxes], 2), strict=True, backward=True)
    assert report.by_operator["torchvision::roi_align"].elementwise == 5 * 3 * 4
    assert count_flops(ops.nms, (boxes, torch.ones(5), 0.5), strict=True).elementwise == 10


def same_counts(quantised, plain, x):
    found, expected = (count_flops(model, x, strict=True) for model in (quantised, plain))
    return (found.macs, found.params) == (expected.macs, expected.params) and found.params > 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "layer",
    [
        nn.Linear(8, 6),
        nn.LSTM(8, 6, 2, bidirectional=True),
        nn.GRU(8, 6, 3),
        nn.LSTMCell(8, 6),
        nn.GRUCell(8, 6),
        nn.RNNCell(8, 6),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_dynamically_quantised_layers(layer):
    model = nn.Sequential(layer)
    x = torch.ones(5, 3, 8) if isinstance(layer, nn.RNNBase) else torch.ones(5, 8)
    assert same_counts(torch.ao.quantization.quantize_dynamic(model), model, x)


@pytest.mark.filterwarnings("ignore")
def test_a_statically_quantised_model():
    ao, x = torch.ao.quantization, torch.randn(2, 4, 8, 8)
    layers = nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)
    layers += nn.ConvTranspose2d(6, 2, 2, stride=2), nn.Flatten(), nn.Linear(72, 3)
    model = nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub()).eval()
    model.qconfig = ao.default_qconfig
    observed = ao.prepare(model)
    assert count_flops(observed, x).macs == count_flops(model, x).macs
    observed(x)
    assert same_counts(ao.convert(observed), model, x)


def test_solves_and_inverses():
    def macs(function, *args):
        return count_flops(function, args, strict=True).macs

    matrices, sides = torch.eye(6).repeat(2, 1, 1), torch.ones(2, 6, 4)
    substitution = 2 * 4 * sum(range(6))
    assert (
        macs(lambda a, b: torch.linalg.solve_triangular(a, b, upper=False), matrices, sides)
        == substitution
    )
    assert macs(torch.linalg.solve, matrices, sides) == 2 * 6**3 // 3 + 2 * substitution
    assert macs(torch.linalg.inv, matrices) == 2 * 6**3


def test_control_flow_counts_the_work_that_runs():
    from torch._higher_order_ops.scan import scan

    weight, x = torch.randn(8, 8), torch.ones(5, 8)

    def branching(x):
        return torch.cond(x.sum() > 0, lambda x: x @ weight, lambda x: x @ weight @ weight, (x,))

    def looping(x):
        return torch.while_loop(
            lambda i, x: i < 3, lambda i, x: (i + 1, x @ weight), (torch.tensor(0), x)
        )

    def scanning(x):
        return scan(lambda state, row: (state @ weight + row, state.clone()), x[0], x)[1]

    found = [count_flops(f, y).macs for f, y in ((branching, x), (branching, -x), (looping, x))]
    assert found == [320, 640, 960]
    report = count_flops(scanning, x.clone().requires_grad_(), backward=True)
    assert (report.macs, report.method) == (320, "shapes") and report.backward_macs


def test_a_complex_product_is_four_real_ones():
    a, b = torch.ones(3, 4, dtype=torch.cfloat), torch.ones(4, 5, dtype=torch.cfloat)
    assert count_flops(torch.mm, (a, b)).macs == 4 * count_flops(torch.mm, (a.real, b.real)).macs
