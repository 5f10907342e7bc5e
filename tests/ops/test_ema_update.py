import itertools
from math import inf, nan

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, Wrapped, same_bits

import torchfast
from torchfast import ema_update_
from torchfast.ops import backends, library
from torchfast.ops.ema.blend import EmaStep, Track, blend_track_
from torchfast.ops.ema.update import EmaKernels

SIZES = [0, 1, 7, 63, 64, 255, 256, 257, 1134, 32769, 100_003]


def assert_moved(average, old, source, decay):
    """Against float64: one rounding to the average's dtype, and three in the arithmetic.

    The stochastic rounding to 16 bits can be off by a whole step."""
    old, source = old.double(), source.double()
    expected = old + (1 - decay) * (source - old)
    limits = torch.finfo(average.dtype)
    arithmetic = min(limits.eps, torch.finfo(torch.float32).eps)
    allowed = limits.eps / (1 if limits.bits == 16 else 2) * (expected.abs() + limits.tiny)
    allowed += 2 * arithmetic * (old.abs() + source.abs())
    assert ((average.double() - expected).abs() <= allowed).all()


def test_all_dtype_pairs_and_sizes_in_one_list_match_float64(device, monkeypatch):
    cases = list(itertools.product(FLOATS, FLOATS, SIZES))
    averages = [torch.randn(n + 1, device=device).to(a)[1:] for a, _, n in cases]
    sources = [torch.randn(n + 3, device=device).to(s)[3:] for _, s, n in cases]
    before = [average.clone() for average in averages]
    monkeypatch.setattr(library, "_calls", itertools.count(5))
    ema_update_(averages, sources, 0.7)
    for i, (average, old, source) in enumerate(zip(averages, before, sources, strict=True)):
        assert_moved(average, old, source, 0.7)
        blend_track_(Track(source, (old,), salt=i), EmaStep([1 - 0.7], noise=5))
        assert same_bits(average, old)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_sixteen_bit_average_follows_steps_below_its_precision(device, dtype, as_tensor):
    average, source = (
        torch.full((4096,), value, dtype=dtype, device=device) for value in (1, 1.25)
    )
    decay = torch.tensor(0.999, device=device) if as_tensor else 0.999
    for _ in range(300):
        ema_update_([average], [source], decay)
    assert average.float().mean().item() == pytest.approx(1.25 - 0.25 * 0.999**300, abs=0.002)


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_never_enters_and_an_average_that_is_not_finite_takes_the_source(device, dtype):
    average = torch.tensor([1, nan, inf, -inf, 1, inf] * 50, dtype=dtype, device=device)
    source = torch.tensor([nan, 2, 2, inf, inf, nan] * 50, dtype=dtype, device=device)
    ema_update_([average], [source], 0.9)
    assert average.tolist() == [1, 2, 2, inf, inf, inf] * 50


def test_a_sixteen_bit_dtensor_is_averaged(process_group):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    ones = torch.ones(8, 4, dtype=torch.bfloat16)
    average = distribute_tensor(ones, init_device_mesh("cpu", (1,)), [Shard(0)])
    ema_update_([average], [2 * average], 0.5)
    assert set(average.full_tensor().flatten().tolist()) == {1.5}


def test_ordinary_tensors_are_not_left_to_the_twin(device):
    image = torch.randn(2, 3, 1, 4, device=device).to(memory_format=torch.channels_last)
    tracks = [Track(image.to(s), (image.clone().to(a),)) for a in FLOATS for s in FLOATS]
    tracks.append(Track(image > 0, (image < 0,), copy=True))
    native = torchfast.backend(device) == "native"
    assert len(EmaKernels(tracks).rest) == (0 if native else len(tracks))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("decay", [0.1, 0.9999])
def test_equal_values_keep_their_bits(device, dtype, decay):
    limits = torch.finfo(dtype)
    special = [float("inf"), -float("inf"), -0.0, 0.0, 0.1, limits.min, limits.tiny / 4]
    source = torch.tensor(special * 50, dtype=dtype, device=device)
    average = source.clone()
    ema_update_([average], [source], decay)
    assert same_bits(average, source)


def test_decay_zero_copies_and_decay_one_keeps(device):
    average = torch.tensor([float("nan"), float("inf"), 1e30, 0.0], device=device)
    source = torch.tensor([1.0, 2.0, 1e-30, -0.0], device=device)
    ema_update_([source], [average], 1)
    ema_update_([average], [source], 0)
    assert same_bits(average, torch.tensor([1.0, 2.0, 1e-30, -0.0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_conversions_agree_with_torch_on_every_value_and_tie(device, dtype):
    every = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    wide = torch.empty(len(every), device=device)
    ema_update_([wide], [every], 0)
    torch.testing.assert_close(wide, every.float(), rtol=0, atol=0, equal_nan=True)

    ties = (wide[:-1] / 2 + wide[1:] / 2).view(torch.int32)
    values = torch.cat([wide, *((ties + i).view(torch.float32) for i in (-1, 0, 1))])
    values = torch.cat([values, torch.tensor([65519.9, 65520.0, 3.4e38], device=device)])
    narrow = torch.empty_like(values, dtype=dtype)
    ema_update_([narrow], [values], 0)
    torch.testing.assert_close(narrow, values.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_float64_is_rounded_to_half_once(device):
    values = np.array([1 + 2**-11 + 2**-40, 1 + 3 * 2**-11 - 2**-40, 1e300, 2**-25 + 2**-60])
    values = np.concatenate([values, -values])
    average = torch.zeros(8, dtype=torch.float16, device=device)
    ema_update_([average], [torch.tensor(values, device=device)], 0)
    with np.errstate(over="ignore"):
        assert average.tolist() == values.astype(np.float16).tolist()


VIEWS = {
    "whole": lambda base: base[:24].view(2, 3, 4),
    "offset": lambda base: base[5:29].view(2, 3, 4),
    "permuted": lambda base: base[:24].view(4, 2, 3).permute(1, 2, 0),
    "strided": lambda base: base[::2].view(2, 3, 4),
    "negated": lambda base: torch._neg_view(base[:24].view(2, 3, 4)),
}
pair_kinds = st.tuples(*[st.sampled_from(FLOATS), st.sampled_from(list(VIEWS))] * 2)


@given(kinds=st.lists(pair_kinds, max_size=5), decay=st.floats(0, 1))
def test_any_layouts_match_float64_and_touch_nothing_else(device, kinds, decay):
    bases = [torch.randn(48, device=device).to(kind[0]) for kind in kinds]
    averages = [VIEWS[kind[1]](base) for kind, base in zip(kinds, bases, strict=True)]
    sources = [VIEWS[view](torch.randn(48, device=device).to(s)) for _, _, s, view in kinds]
    before = [base.clone() for base in bases]
    ema_update_(averages, sources, decay)
    for kind, base, old, average, source in zip(
        kinds, bases, before, averages, sources, strict=True
    ):
        assert_moved(average, VIEWS[kind[1]](old), source, decay)
        VIEWS[kind[1]](old).copy_(average)
        assert same_bits(base, old)


def test_a_pair_given_twice_moves_once(device):
    average, source = torch.zeros(3, device=device), torch.ones(3, device=device)
    ema_update_([average, average.detach()], [source, source.detach()], 0.9)
    assert average.tolist() == pytest.approx([0.1] * 3)


def test_overlapping_pairs_are_applied_in_order(device):
    a, b = torch.zeros(70_000, device=device), torch.zeros(70_000, device=device)
    ema_update_([a, b, a[:1]], [torch.ones_like(a), a, torch.ones(1, device=device)], 0.5)
    assert (a[0], set(a[1:].tolist()), set(b.tolist())) == (0.75, {0.5}, {0.25})


def test_a_remembered_plan_is_not_used_for_other_tensors(device):
    base, source = torch.zeros(8, device=device), torch.ones(8, device=device)
    for size in (2, 2, 4):
        ema_update_([base[:size]], [source[:size]], 0.5)
    assert base.tolist() == [0.875] * 2 + [0.5] * 2 + [0] * 4


def test_odd_tensors_take_the_torch_path_beside_ordinary_ones(device):
    def full(value, **options):
        return torch.full((5,), value, **{"device": device, **options})

    with torch.inference_mode():
        made_for_inference = full(0.0)
    averages = [full(0.0), Wrapped(full(0.0)), full(0.0), full(0j), made_for_inference]
    sources = [full(1.0), Wrapped(full(1.0)), full(1.0)[:1].expand(5), full(1 + 0j), full(1.0)]
    ema_update_([*averages, full(0.0, device="meta")], [*sources, full(1.0, device="meta")], 0.75)
    assert [vars(a).get("inner", a).tolist() for a in averages] == [[0.25] * 5] * 5


def test_backward_notices_the_write(device):
    weight = torch.ones(3, device=device, requires_grad=True)
    loss = (weight * weight).sum()
    ema_update_([weight], [torch.zeros(3, device=device)], 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def freed(tensor):
    view = tensor.repeat(2)[len(tensor) :]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda t: t[:2], ValueError, r"averages\[1\] has shape \(2,\)"),
        (lambda t: t.long(), TypeError, r"averages\[1\] is torch.int64"),
        (lambda t: t.tolist(), TypeError, r"averages\[1\] must be a tensor"),
        (lambda t: t[:1].expand(3), ValueError, r"averages\[1\] is expanded"),
        (lambda t: t.to_sparse(), TypeError, r"averages\[1\] is a sparse"),
        (lambda t: t.to("meta"), ValueError, r"averages\[1\] is on meta"),
        (freed, ValueError, r"storage of averages\[1\] was freed"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_is_written(device, spoil, error, message):
    good, source = torch.zeros(3, device=device), torch.ones(3, device=device)
    with pytest.raises(error, match=message):
        ema_update_([good, spoil(good.clone())], [source, source], 0.5)
    assert not good.any()


@pytest.mark.parametrize("decay", [-0.1, 1.5, float("nan"), "0.9", True, torch.ones(2)])
def test_a_bad_decay_is_refused(decay):
    with pytest.raises((ValueError, TypeError), match="decay must be"):
        ema_update_([torch.zeros(1)], [torch.ones(1)], decay)


def test_lists_of_unequal_length_and_bare_tensors_are_refused():
    with pytest.raises(ValueError, match="1 averages for 0 tensors"):
        ema_update_([torch.zeros(1)], [], 0.5)
    with pytest.raises(TypeError, match="lists of tensors"):
        ema_update_(torch.zeros(2, 2), torch.ones(2, 2), 0.5)


def test_the_registered_ops_pass_opcheck(device):
    def tensors():
        return [torch.randn(5, device=device), torch.randn(2, 3, device=device).half()]

    decay = torch.tensor(0.9, dtype=torch.float64)
    counts = torch.zeros(2, dtype=torch.int64, device=device), torch.arange(4, device=device)
    for name, args in [("ema_update_", (tensors(), tensors(), decay)), ("add_tokens_", counts)]:
        results = torch.library.opcheck(getattr(torch.ops.torchfast, name).default, args)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_changing_decay_compiles_to_one_graph(device, compiler):
    torch.compiler.reset()
    compiled = torch.compile(ema_update_, fullgraph=True, backend=compiler)
    average, expected = torch.zeros(4, device=device), 0.0
    for decay in np.linspace(0.5, 0.99, 12).tolist():  # more than the limit of recompilations
        compiled([average], [torch.ones(4, device=device)], decay)
        expected += (1 - decay) * (1 - expected)
    assert average.tolist() == pytest.approx([expected] * 4)


def test_every_instruction_set_and_thread_count_gives_the_same_bits(monkeypatch):
    module, threads = backends.load_cpu().module, torch.get_num_threads()
    pairs = [(torch.randn(70_001).to(a), torch.randn(70_001).to(s)) for a in FLOATS for s in FLOATS]
    results = []
    try:
        for isa, count in itertools.product(module.available_isas(), (1, 3)):
            module.set_isa(isa)
            torch.set_num_threads(count)
            monkeypatch.setattr(library, "_calls", itertools.count())
            results.append([average.clone() for average, _ in pairs])
            with torchfast.use_backend("native"):
                ema_update_(results[-1], [source for _, source in pairs], 0.99)
    finally:
        module.set_isa(module.available_isas()[-1])
        torch.set_num_threads(threads)
    assert all(all(map(same_bits, result, results[0])) for result in results)


@pytest.mark.slow
def test_a_tensor_of_more_than_2_to_the_31_elements():
    average = torch.zeros(2**31 + 9, dtype=torch.bfloat16)
    with torchfast.use_backend("native"):
        ema_update_([average], [torch.ones_like(average)], 0.5)
    assert [float(x) for x in torch.aminmax(average)] == [0.5, 0.5]


def test_under_compile_only_a_decay_on_the_device_is_captured():
    ops = torch.ops.torchfast
    assert torch.Tag.cudagraph_unsafe in ops.ema_update_.default.tags
    assert torch.Tag.cudagraph_unsafe not in ops.ema_update_capturable_.default.tags


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("as_tensor", [False, True])
def test_cuda_graphs_of_the_compiler_follow_the_decay(as_tensor):
    torch.compiler.reset()
    average, source = (torch.nn.Parameter(torch.full((9,), x).cuda(), False) for x in (0.0, 1.0))
    step, expected = torch.compile(ema_update_, mode="reduce-overhead", fullgraph=True), 0.0
    for decay in np.linspace(0.5, 0.99, 6).tolist():
        torch.compiler.cudagraph_mark_step_begin()
        step([average], [source], torch.tensor(decay).cuda() if as_tensor else decay)
        expected += (1 - decay) * (1 - expected)
    assert average.tolist() == pytest.approx([expected] * 9)
