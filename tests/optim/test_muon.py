"""Muon against its formulas in float64, and against torch's class."""

import copy
import pickle

import emulation
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from optimizers import everything_in, muon_in_float64, orthogonalised, parameters, widened
from support import same_bits
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torchfast
from torchfast.optim import Muon

MATRICES = [(8, 8), (6, 20), (20, 6), (6, 20), (1, 5), (0, 3), (5, 3, 2, 2)]
VECTORS = [(), (7,), (9, 4)]
EXACT = {"product_dtype": torch.float32}


def whole_model(device, dtype=torch.float32, **options):
    torch.manual_seed(0)
    matrices, vectors = (parameters(device, dtype, shapes) for shapes in (MATRICES, VECTORS))
    groups = [{"params": matrices}, {"params": vectors, "rule": "adamw"}]
    return nn.ParameterList(matrices + vectors), Muon(groups, **{"lr": 0.02} | options)


def draw(model, without=()):
    for i, weight in enumerate(model):
        weight.grad = None if i in without else torch.randn(weight.shape).to(weight)


def update_of(gradient, optimizer=Muon, group=None, **options):
    """The orthogonalised gradient."""
    weight = nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    optimizer([{"params": [weight], **(group or {})}], 1, **options).step()
    return -widened(weight)


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("scratch_bytes", [None, 1], ids=["one round", "a round each"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-11)])
def test_a_whole_model_with_one_clip_and_an_average(
    device, nesterov, scratch_bytes, dtype, tolerance
):
    options = {"nesterov": nesterov, "scratch_bytes": scratch_bytes, "product_dtype": dtype}
    model, optimizer = whole_model(device, dtype, max_grad_norm=5, **options)
    ema = torchfast.ModelEMA(model, 0.5, tau=0).attach(optimizer)
    twin = nn.ParameterList(map(widened, model))
    twins_ema, buffers = torchfast.ModelEMA(twin, 0.5, tau=0), {}
    adamw = torch.optim.AdamW(twin[len(MATRICES) :], 0.02, weight_decay=0.1)
    for without in ((1, 8), (), (0, 3), ()):
        draw(model, without)
        for ours, theirs in zip(model, twin, strict=True):
            theirs.grad = None if ours.grad is None else widened(ours.grad)
        norm = nn.utils.clip_grad_norm_(twin, 5)
        muon_in_float64(twin[: len(MATRICES)], buffers, 0.02, nesterov=nesterov)
        adamw.step(), twins_ema.update(), optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
    found = list(map(widened, [*model, *ema.ema]))
    torch.testing.assert_close(found, [*twin, *twins_ema.ema], rtol=tolerance, atol=tolerance)


def test_the_arguments_the_defaults_and_the_state_are_torchs():
    ours, theirs = (parameters("cpu", shapes=[(12, 20), (20, 12)]) for _ in range(2))
    options = {"lr": 0.01, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 4}
    assert Muon(ours).defaults == torch.optim.Muon(theirs).defaults
    source, target = torch.optim.Muon(theirs, **options), Muon(ours)
    for _ in range(2):  # there and back
        draw(stepped := source.param_groups[0]["params"]), source.step()
        target.load_state_dict(copy.deepcopy(source.state_dict()))
        for a, b in zip(target.param_groups[0]["params"], stepped, strict=True):
            a.data, a.grad = b.data.clone(), b.grad
        source.step(), target.step()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-4)
        torch.testing.assert_close(*(each.state_dict()["state"] for each in (source, target)))
        source, target = target, source


@pytest.mark.parametrize("shape", [(64, 256), (256, 64), (96, 96)])
@pytest.mark.parametrize("power", [0, 1, 2, 30])
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 0.01), (torch.float16, 0.4)])
def test_the_error_is_smaller_than_torchs_on_any_spectrum(shape, power, dtype, share):
    left, right = (torch.linalg.qr(torch.randn(n, min(shape)))[0] for n in shape)
    gradient = 1e-4 * left * torch.arange(1.0, min(shape) + 1) ** -power @ right.T
    exact = orthogonalised(gradient.double())
    ours, theirs = update_of(gradient, product_dtype=dtype), update_of(gradient, torch.optim.Muon)
    assert (ours - exact).norm() < share * (theirs - exact).norm()


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 12), st.integers(1, 12)),
    steps=st.integers(0, 9),
    scratch_bytes=st.sampled_from([1, 3000, None]),
)
def test_each_matrix_of_any_stack_is_orthogonalised_by_itself(device, shape, steps, scratch_bytes):
    gradient = torch.randn(shape, dtype=torch.float64, device=device)
    found = update_of(
        gradient, group={"stacked": True}, ns_steps=steps, scratch_bytes=scratch_bytes
    )
    torch.testing.assert_close(
        found, torch.stack([orthogonalised(widened(g), steps) for g in gradient])
    )


@pytest.mark.parametrize(("split", "dim"), [(3, 0), ([6, 3, 3], 0), (2, 1)])
@pytest.mark.parametrize("layout", ["plain", "transposed", "channels last"])
def test_the_parts_of_a_fused_weight_in_any_layout(device, split, dim, layout):
    gradient = torch.randn(12, 8, dtype=torch.float64)
    parts = gradient.chunk(split, dim) if isinstance(split, int) else gradient.split(split, dim)
    laid_out = {
        "plain": gradient,
        "transposed": gradient.T.contiguous().T,
        "channels last": gradient.view(12, 2, 2, 2).contiguous(memory_format=torch.channels_last),
    }[layout]
    found = update_of(laid_out.to(device), group={"split": split, "split_dim": dim})
    torch.testing.assert_close(found.flatten(1), torch.cat(list(map(orthogonalised, parts)), dim))


def test_the_products_of_gpt2s_matrices_take_at_most_three_quarters_of_torchs_flops():
    def flops(kind):
        shapes = (768, 2304), (768, 768), (768, 3072), (3072, 768)
        draw(weights := parameters("meta", shapes=shapes))
        with FlopCounterMode(display=False) as counter:
            kind(weights).step()
        return counter.get_total_flops()

    assert 0.5 < flops(Muon) / flops(torch.optim.Muon) <= 0.75


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("moments", ["float32", "packed"])
def test_narrow_weights_and_moments_stay_near_and_resume_bit_for_bit(device, dtype, moments):
    model, optimizer = whole_model(device, dtype, moments=moments, lr=0.2, **EXACT)
    start, (wide, reference) = widened(model[1]), whole_model(device, lr=0.2, **EXACT)
    for _ in range(3):
        draw(model)
        for a, b in zip(wide, model, strict=True):
            a.grad = b.grad.float()
        optimizer.step(), reference.step()
    assert (widened(model[1]) - widened(wide[1])).norm() < 0.1 * (widened(wide[1]) - start).norm()
    assert optimizer.state[model[1]].get("step", 3) == 3

    resumed, loaded = whole_model(device, dtype, moments=moments, **EXACT)
    resumed.load_state_dict(model.state_dict())
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    runs = optimizer, loaded, pickle.loads(pickle.dumps(optimizer))
    for each in runs:
        torch.manual_seed(1)
        draw([p for group in each.param_groups for p in group["params"]]), each.step()
    for each in runs[1:]:
        assert all(map(same_bits, everything_in(each), everything_in(optimizer)))


def test_steps_smaller_than_a_bfloat16_weights_precision_add_up(device):
    weight = nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16, device=device))
    optimizer, weight.grad = Muon([weight], 1e-3, weight_decay=1), torch.zeros_like(weight)
    for _ in range(100):
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(0.999**100, abs=2e-3)


def test_one_nan_skips_both_rules_and_the_average_without_a_wait(device):
    model, optimizer = whole_model(device, torch.bfloat16, skip_nonfinite=True)
    ema = torchfast.ModelEMA(model).attach(optimizer)
    draw(model), optimizer.step()
    for culprit in (0, -1):
        before = everything_in(optimizer, ema)
        draw(model), model[culprit].grad.fill_(torch.nan)
        with emulation.no_waits(device):
            optimizer.step()
        assert optimizer.skipped and all(map(same_bits, everything_in(optimizer, ema), before))
    draw(model), optimizer.step()
    assert not optimizer.skipped and all(t.isfinite().all() for t in everything_in(optimizer, ema))


def test_replays_under_a_scaler_and_a_schedule_equal_plain_steps(device):
    lr, scaler = torch.tensor(0.02, device=device), torch.amp.GradScaler(device.type, 64)
    (plain, reference), (model, optimizer) = (
        whole_model(device, lr=lr, fused=fused, max_grad_norm=5, **EXACT) for fused in (None, True)
    )
    emas = [torchfast.ModelEMA(m).attach(o) for m, o in ((model, optimizer), (plain, reference))]
    graph, capture = emulation.graph_on(device)
    scaler.scale(torch.ones((), device=device))
    for step in range(5):
        draw(plain), lr.mul_(0.8)
        for weight, twin in zip(model, plain, strict=True):
            weight.grad = (weight.grad if step else torch.empty_like(weight)).copy_(64 * twin.grad)
        if step == 1:
            with capture:
                scaler.step(optimizer)
        model[0].grad.fill_(torch.inf) if step == 3 else reference.step()
        graph.replay() if step else (scaler.step(optimizer), scaler.update())
    torch.testing.assert_close(everything_in(optimizer, emas[0]), everything_in(reference, emas[1]))


def test_a_step_allocates_no_more_than_its_limit_and_only_once():
    from allocator import steady_peak

    def make_step(limit):
        draw(weights := parameters("cpu", shapes=[(64, 256)] * 40))
        return Muon(weights, scratch_bytes=limit).step

    model = 3 * 40 * 64 * 256 * 4
    assert model + 500_000 < steady_peak(lambda: make_step(1_000_000)) < model + 1_010_000


def test_options_and_weights_may_change_between_steps(device):
    [weight] = parameters(device, torch.float64, [(4, 9)])
    optimizer = Muon([weight], 1, weight_decay=0, momentum=0)
    for steps in (5, 2, 2):
        optimizer.param_groups[0]["ns_steps"], weight.data = steps, torch.zeros_like(weight)
        draw([weight]), optimizer.step()
        torch.testing.assert_close(-widened(weight), orthogonalised(widened(weight.grad), steps))


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"params": torch.ones(3)}, r'parameter 1 is .* shape \(3,\).*"rule": "adamw"'),
        ({"params": torch.ones(3, 3, dtype=torch.cfloat)}, "real matrices"),
        ({"rule": "adam"}, 'must be "muon" or "adamw"'),
        ({"use_muon": False}, 'write "rule"'),
        ({"split": 3}, "4 rows, which cannot be split into 3"),
        ({"split": [1, 1], "split_dim": 1}, "5 columns"),
        ({"split": 0}, "split must be at least 1"),
        ({"adjust_lr_fn": "rms"}, "adjust_lr_fn must be one of"),
        ({"ns_steps": 100}, "less than 100"),
    ],
)
def test_a_group_that_does_not_fit_is_refused(group, message):
    optimizer = Muon([torch.ones(2, 2)])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": torch.ones(4, 5)} | group)
    assert len(optimizer.param_groups) == 1


def test_a_sparse_gradient_or_a_state_of_other_rules_changes_nothing(device):
    model, optimizer = whole_model(device)
    draw(model), optimizer.step()
    before, saved = everything_in(optimizer), optimizer.state_dict()
    model[2].grad = model[2].grad.to_sparse()
    with pytest.raises(RuntimeError, match="cannot take the sparse gradient"):
        optimizer.step()
    saved["param_groups"][0]["rule"] = "adamw"
    with pytest.raises(ValueError, match="has the rule adamw, not muon"):
        optimizer.load_state_dict(saved)
    assert all(map(same_bits, everything_in(optimizer), before))
