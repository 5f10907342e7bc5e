"""What the narrow formats of the moments compute, against float32 and the format's description."""

import math

import emulation
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from optimizers import NARROW, Pair, everything_in, parameters, widened
from support import bits, same_bits
from torch import nn

import torchfast
from torchfast.ops.optim import packing
from torchfast.ops.optim.moments import PACKED_KEY
from torchfast.optim import SGD, Adam, AdamW, Lion

each_format = pytest.mark.parametrize("moments", NARROW)
SIZE = 2048
IS_OUTLIER = torch.arange(SIZE) % 32 == 0
# The size of Gaussian gradients at each step.
STREAMS = {
    "even": lambda step: 1e-4,
    "tiny": lambda step: 1e-7,
    "huge": lambda step: 1e3,
    "outliers": lambda step: torch.where(IS_OUTLIER, 1e-1, 1e-4),
    "falling": lambda step: 1e-3 if step < 500 else 1e-4,
    "rare": lambda step: 1e-3 * (torch.rand(SIZE) < 0.01),
}


def updates(gradients, formats, kind=Adam, device="cpu", **options):
    """For each format, the update of each step, at a learning rate of 1."""
    weights = [nn.Parameter(torch.zeros_like(gradients[0], device=device)) for _ in formats]
    groups = [{"params": [w], "moments": name} for w, name in zip(weights, formats, strict=True)]
    optimizer, found = kind(groups, 1, **options), []
    for gradient in gradients:
        for weight in weights:
            weight.data.zero_()
            weight.grad = gradient.to(device)
        optimizer.step()
        found.append(torch.stack(weights).detach())
    return torch.stack(found, 1).cpu()


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.95, 0.999)])
def test_the_updates_have_the_size_of_float32s(stream, betas):
    gradients = [torch.randn(SIZE) * STREAMS[stream](step) for step in range(2500)]
    exact, *narrow = updates(gradients, ["float32", *NARROW], betas=betas)[:, -100:, ~IS_OUTLIER]
    for found, most in zip(narrow, (0.03, 0.25), strict=True):
        assert 0.9 < found.norm() / exact.norm() < 1.2
        assert (found - exact).norm() / exact.norm() < most


@pytest.mark.parametrize("moments", NARROW)
def test_gradients_that_come_with_any_period_give_updates_of_the_right_size(moments):
    """Noise from the golden ratio nearly repeats after 21, 34 and 55 steps, and would fail."""
    periods = torch.tensor([*range(2, 66), 89, 100, 128, 144])[:, None]
    gradient, weights = torch.linspace(1, 2, 64), [nn.Parameter(torch.zeros(68, 64)) for _ in "ab"]
    optimizer = Adam([{"params": weights[0]}, {"params": weights[1], "moments": moments}])
    for step in range(8000):
        weights[0].grad = weights[1].grad = gradient * (step % periods == 0)
        optimizer.step()
    assert (weights[1].mean(1) / weights[0].mean(1) - 1).abs().max() < 0.05


def test_each_word_means_what_the_manual_says():
    words = torch.arange(-(2**15), 2**15).short()
    first, second = packing.unpack(words.view(torch.bfloat16))
    word = words.long() & 0xFFFF
    r, s = word >> 6 & 511, word & 63
    unit = 2 ** torch.where(r < 456, r // 8 - 44, r - 443).double()
    root = unit * torch.where(r < 456, 1 + r % 8 / 8, 1)
    size = 2 ** (s // 8 - 4.0) * (1 + s % 8 / 8) - 1 / 16
    is_number = r <= 507
    assert torch.equal(first[is_number], ((-1) ** (word >> 15) * size * unit).float()[is_number])
    assert torch.equal(second[is_number], root.square().float()[is_number])
    assert first[~is_number].isnan().all() and second[~is_number].isnan().all()
    for moment in (first[is_number], second[is_number]):
        assert torch.equal(moment.bfloat16().float(), moment)
    assert words.view(torch.bfloat16)[is_number].isfinite().all()


@pytest.mark.parametrize("noise", [(0, 0), (-1, -1)], ids=["least", "most"])
def test_packing_what_was_unpacked_gives_the_same_word(noise):
    words = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    words = words[(bits(words) >> 6 & 511) <= 507]
    again = packing.pack(*packing.unpack(words), *torch.tensor(noise, dtype=torch.int32))
    assert same_bits(again, words)


@given(root=st.floats(2.0**-40, 2.0**50), ratio=st.floats(-7, 7))
def test_stochastic_packing_has_no_bias(root, ratio):
    count = 1 << 14
    first, second = torch.full((count,), ratio * root), torch.full((count,), root**2)
    noise = torch.randperm(count).int() << 18, torch.arange(count).int() << 18
    found = packing.unpack(packing.pack(first, second, *noise))
    assert found[1].double().sqrt().mean() == pytest.approx(root, rel=1e-3)
    assert found[0].double().mean() == pytest.approx(ratio * root, abs=0.01 * root)


@each_format
@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD, nesterov", "SGD, dampened"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_clipped_run_stays_near_torchs_in_float64(device, name, moments, dtype):
    ours = parameters(device, dtype)
    start, pair = widened(ours[-1]), Pair(name, ours, 10, moments=moments)
    pair.step(10)
    pair.step(2, without=(2, 5))
    found, expected = widened(ours[-1]) - start, pair.theirs[-1].detach() - start
    most = 0.06 if moments == "packed" and "Adam" in name else 0.005
    assert 0 < (found - expected).norm() / expected.norm() < most


KINDS = {
    "AdamW": lambda weights, **options: AdamW(weights, 0.01, **options),
    "SGD": lambda weights, **options: SGD(weights, 0.01, 0.9, **options),
    "Lion": lambda weights, **options: Lion(weights, 0.01, **options),
}


@each_format
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_kernels_and_the_twin_round_alike(device, kind, moments, dtype):
    def run(place):
        torch.manual_seed(0)
        model = nn.ParameterList([torch.randn(9, 8, 7, 9).to(place, dtype)])
        model.to(memory_format=torch.channels_last)
        optimizer = KINDS[kind](model, moments=moments)
        ema = torchfast.ModelEMA(model, 0.5, tau=0).attach(optimizer)
        for _ in range(4):
            model[0].grad = torch.empty_like(model[0]).copy_(torch.randn(model[0].shape))
            optimizer.step()
        return [tensor.cpu() for tensor in everything_in(optimizer, ema)]

    found = run(device)
    with torchfast.use_backend("torch"):
        expected = run("cpu")
    for a, b in zip(found, expected, strict=True):  # the last bit of a root can tip a rounding
        assert a.dtype == b.dtype and a.isclose(b, atol=1e-6).float().mean() > 0.999


@pytest.mark.parametrize(
    ("kind", "sizes"), [("AdamW", (8, 4, 2)), ("SGD", (4, 2, 2)), ("Lion", (4, 2, 2))]
)
def test_each_group_has_the_bytes_of_its_format(device, kind, sizes):
    weights = parameters(device, torch.bfloat16, [(5, 3)] * 4)
    groups = [{"params": weights[:1], "moments": "float32"}, {"params": weights[1:2]}]
    optimizer = KINDS[kind](groups, moments="bfloat16")
    optimizer.add_param_group({"params": weights[2], "moments": "packed"})
    optimizer.add_param_group({"params": weights[3]})
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    for weight, size in zip(weights, (*sizes, sizes[1]), strict=True):
        stored = [value for key, value in optimizer.state[weight].items() if key != "step"]
        assert all(type(each) is torch.Tensor and each.shape == weight.shape for each in stored)
        assert sum(each.itemsize for each in stored) == size
    assert torchfast.backend(device) == "torch" or not optimizer._stepper.cache.kernels.rest


@each_format
@pytest.mark.parametrize("kind", [Adam, SGD])
def test_weights_without_further_gradients_come_to_rest(device, kind, moments):
    gradients = [torch.randn(256) for _ in range(20)] + [torch.zeros(256)] * 300
    options = {"momentum": 0.9} if kind is SGD else {}
    exact, found = updates(gradients, ["float32", moments], kind, device, **options)
    assert found[-1].abs().max() < 1e-9
    assert found[20:].sum(0).norm() / exact[20:].sum(0).norm() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("moments", "eps"),
    [("bfloat16", 1e-8), ("bfloat16", 1e-30), ("packed", 1e-8), ("packed", 1e-12)],
)
def test_no_size_of_gradient_gives_a_huge_update(device, moments, eps):
    sizes = 10.0 ** torch.arange(-18, 19).repeat_interleave(64)
    steady = [sizes * torch.randn_like(sizes) for _ in range(60)]
    gradients = steady + [torch.zeros_like(sizes), torch.randn_like(sizes) * 1e-3] * 20
    exact, found = updates(gradients, ["float32", moments], device=device, eps=eps)
    assert found.abs().max() < 2.5
    by_size = [each.unflatten(1, (-1, 64)).norm(dim=(0, 2)) for each in (found, exact)]
    assert (by_size[0] < 1.5 * by_size[1] + 1e-3).all()


@each_format
@pytest.mark.parametrize("kind", [Adam, Lion])
def test_values_that_are_not_finite_behave_as_in_float32(device, kind, moments):
    """The square of 1e30 overflows, which stops that weight for good."""
    odd = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -3e38, 0, 1]).repeat(9)
    gradients = [torch.ones_like(odd), odd, torch.ones_like(odd), torch.ones_like(odd)]
    exact, found = updates(gradients, ["float32", moments], kind, device)
    assert torch.equal(found.isnan(), exact.isnan()) and torch.equal(found == 0, exact == 0)


@each_format
def test_skipping_scaling_and_replays_equal_plain_steps(device, moments):
    def make(**options):
        torch.manual_seed(0)
        model = nn.ParameterList(parameters(device, torch.bfloat16))
        optimizer = AdamW(model, 0.01, moments=moments, skip_nonfinite=True, **options)
        return model, optimizer, torchfast.ModelEMA(model).attach(optimizer)

    (plain, *reference), (model, optimizer, ema) = make(), make(fused=True)
    scaler, (graph, capture) = torch.amp.GradScaler(device.type, 64), emulation.graph_on(device)
    scaler.scale(torch.ones((), device=device))
    for step in range(5):
        for weight, twin in zip(model, plain, strict=True):
            twin.grad = torch.randn_like(twin)
            weight.grad = (weight.grad if step else torch.empty_like(weight)).copy_(64 * twin.grad)
        if step == 1:
            with capture:
                scaler.step(optimizer)
        if step == 3:
            model[-1].grad[0] = math.inf
        else:
            reference[0].step()
        graph.replay() if step else (scaler.step(optimizer), scaler.update())
    assert all(map(same_bits, everything_in(optimizer, ema), everything_in(*reference)))


@each_format
def test_sparse_gradients_give_what_dense_ones_do(device, moments):
    def run(sparse):
        torch.manual_seed(0)
        table = nn.Embedding(9, 4, sparse=sparse).to(device)
        optimizer = SGD(table.parameters(), 0.1, 0.9, moments=moments)
        for rows in ([1, 2], [2, 7], [0]):
            optimizer.zero_grad()
            table(torch.tensor(rows, device=device)).square().sum().backward()
            optimizer.step()
        return table.weight, optimizer.state_dict()["state"]

    torch.testing.assert_close(run(True), run(False))


def test_amsgrad_takes_bfloat16_and_complex_parameters_stay_wide(device):
    pair = Pair("AdamW, amsgrad", parameters(device), moments="bfloat16")
    pair.step(5)
    torch.testing.assert_close(widened(pair.ours[-1]), pair.theirs[-1].detach(), atol=1e-3, rtol=0)
    pair = Pair("AdamW", parameters(device, torch.complex64), moments="packed")
    pair.step(3)
    pair.check()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moments": "int8"}, 'must be "float32", "bfloat16" or "packed"'),
        ({"moments": torch.bfloat16}, 'must be "float32", "bfloat16" or "packed"'),
        ({"moments": "packed", "amsgrad": True}, 'amsgrad. Use moments="bfloat16"'),
        ({"moments": "packed", "betas": (0.9, 0.9999)}, 'too small. Use moments="bfloat16"'),
        ({"moments": "packed", "betas": (0.9, 0.8)}, 'too small. Use moments="bfloat16"'),
        ({"moments": "packed", "betas": (0.995, 0.999)}, 'beta1=0.995. Use moments="bfloat16"'),
        ({"moments": "packed", "eps": 1e-15}, 'to keep. Use moments="bfloat16"'),
        ({"moments": "bfloat16", "differentiable": True}, "needs float32 moments"),
    ],
)
def test_what_a_format_cannot_do_is_refused(options, message):
    first, second = parameters("cpu", shapes=[(2,), (2,)])
    with pytest.raises(ValueError, match=message):
        AdamW([first], **options)
    with pytest.raises(ValueError, match=message):
        AdamW([{"params": [first], **options}])
    with pytest.raises(ValueError, match=message):
        (optimizer := AdamW([first])).add_param_group({"params": [second], **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("betas", [(0.9, 0.9995), (0.8, 0.999), (0.95, 0.9997), (0.0, 0.9999)])
def test_the_betas_at_the_limit_of_packing_give_updates_of_the_right_size(betas):
    """Gradients that grow by beta2 / beta1 in each step give the largest first moment."""
    for growth, most in ((1, 0.02), (betas[1] / (betas[0] or 0.9), 0.1)):
        gradients = [torch.linspace(1, 2, SIZE) * 1e-7 * growth**step for step in range(80)]
        exact, found = updates(gradients, ["float32", "packed"], betas=betas)
        assert found.sum() / exact.sum() == pytest.approx(1, abs=most)


@pytest.mark.parametrize("options", [{"betas": (0.9, 0.9999)}, {"eps": 1e-15}])
def test_a_packed_state_with_refused_options_takes_no_step_and_opens_as_bfloat16(device, options):
    weights = parameters(device)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    (packed := AdamW(weights, moments="packed")).step()
    packed.param_groups[0].update(
        options
    )  # as a scheduler does, or the state of an earlier version
    saved, before = packed.state_dict(), everything_in(packed)
    (loaded := AdamW(weights, moments="packed")).load_state_dict(saved)
    for optimizer in (packed, loaded):
        with pytest.raises(ValueError, match=r'convert_moments\("bfloat16"\)'):
            optimizer.step()
        assert all(map(same_bits, everything_in(optimizer), before))
    (opened := AdamW(weights, moments="bfloat16")).load_state_dict(saved)
    loaded.convert_moments("bfloat16")
    torch.testing.assert_close(opened.state_dict()["state"], loaded.state_dict()["state"])
    opened.step()
    assert not same_bits(weights[-1], before[len(weights) - 1])
    with pytest.raises(ValueError, match='Use moments="bfloat16"'):
        AdamW(weights, moments="packed").load_state_dict(opened.state_dict())


def test_a_beta1_that_makes_packing_noisy_gets_a_warning():
    weights, options = parameters("cpu"), {"betas": (0.99, 0.999)}
    with pytest.warns(UserWarning, match='Use moments="bfloat16"') as caught:
        AdamW(weights, moments="packed", **options)
    assert caught[0].filename == __file__
    saved = AdamW(weights, moments="bfloat16", **options).state_dict()
    with pytest.warns(UserWarning, match='Use moments="bfloat16"'):
        AdamW(weights, moments="packed").load_state_dict(saved)


def test_a_step_of_meta_tensors_makes_the_state():
    (weight := nn.Parameter(torch.empty(3, 2, device="meta"))).sum().backward()
    (optimizer := AdamW([weight], moments="packed", max_grad_norm=1)).step()
    assert optimizer.state[weight][PACKED_KEY].shape == (3, 2)
