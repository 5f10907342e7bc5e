import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from torchfast import RNNFlopMeter, RNNFlops, rnn_flops, rnn_flops_array


@st.composite
def options(draw, sizes, layers):
    kind, hidden = draw(st.sampled_from(["RNN", "GRU", "LSTM"])), draw(sizes)
    chosen = {"input_size": draw(sizes), "hidden_size": hidden, "num_layers": draw(layers)}
    chosen |= {"bidirectional": draw(st.booleans()), "bias": draw(st.booleans())}
    if kind == "LSTM":
        chosen["proj_size"] = draw(st.just(0) | st.integers(0, hidden - 1))
    return kind, chosen


def by_the_table(
    kind, tokens, input_size, hidden_size, num_layers, bidirectional, bias, proj_size=0
):
    """Layer by layer, in Python's integers."""
    gates, plain, biased = {"RNN": (1, 1, 2), "GRU": (3, 7, 6), "LSTM": (4, 8, 8)}[kind]
    directions, output, macs = 1 + bidirectional, proj_size or hidden_size, 0
    for layer in range(num_layers):
        width = directions * output if layer else input_size
        macs += gates * hidden_size * (width + output) + hidden_size * proj_size
    elementwise = num_layers * hidden_size * (plain + biased * bias)
    return RNNFlops(tokens * directions * macs, tokens * directions * elementwise)


@given(options(st.integers(2, 9), st.integers(1, 3)), st.booleans())
def test_each_matrix_weight_is_used_once_per_token(case, batch_first):
    module = getattr(nn, case[0])(**case[1], batch_first=batch_first)
    found = rnn_flops(module, torch.empty(5, 3, module.input_size))
    assert found.macs == 15 * sum(p.numel() for p in module.parameters() if p.ndim == 2)
    assert found == by_the_table(case[0], 15, **case[1])
    assert found.flops == 2 * found.macs


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
def test_the_sum_is_thops_figure(kind, bias):
    thop = pytest.importorskip("thop")
    stack = {} if "Cell" in kind else {"num_layers": 2, "bidirectional": True}
    module = getattr(nn, kind)(10, 20, bias=bias, **stack)
    x = torch.randn(5, 3, 10) if stack else torch.randn(3, 10)
    found = rnn_flops(module, x)
    assert (
        found.macs + found.elementwise
        == thop.profile(nn.Sequential(module), (x,), verbose=False)[0]
    )


def test_every_form_of_input():
    lstm = nn.LSTM(8, 16, 2)
    packed = pack_sequence([torch.empty(n, 8) for n in (5, 3, 2, 1)])
    for input in (packed, (11, 8), [11, 1, 8], torch.Size([1, 11, 8]), torch.empty(11, 8)):
        assert rnn_flops(lstm, input).macs == 39_424
    for lengths in (
        11,
        [5, 3, 2, 1],
        np.array([6, 5], np.uint8)[::-1],
        torch.tensor([11, 0]).int(),
    ):
        assert rnn_flops(lstm, lengths=lengths).macs == 39_424
    assert rnn_flops(lstm, lengths=[]).macs == 0
    assert rnn_flops(nn.GRUCell(3, 4), (3,)).macs == 84
    assert rnn_flops(lstm, lengths=[2**62] * 4).macs == 3584 * 2**64


def test_the_record_prints_and_converts():
    found = rnn_flops(nn.LSTM(10, 20), (5, 3, 10))
    assert found.to_dict() == {"macs": 36_000, "flops": 72_000, "elementwise": 4_800}
    assert str(found).split()[-3:] == ["36,000", "72,000", "4,800"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input": (5, 3, 9)}, "width 8"),
        ({"input": (2, 5, 3, 8)}, "2 or 3 axes"),
        ({"input": pack_sequence([torch.empty(2, 9)])}, "width 8"),
        ({"input": (-5, 8)}, "at least 0"),
        ({"input": 5}, "a tensor, a shape"),
        ({"lengths": [3, -1]}, "at least 0, not -1"),
        ({"lengths": [1.5]}, "integers"),
        ({"lengths": torch.ones(3, dtype=torch.bool)}, "integers"),
        ({}, "either an input or lengths"),
        ({"input": (1, 8), "lengths": 1}, "not both"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rnn_flops(nn.GRU(8, 4), **arguments)


def test_other_modules_are_refused():
    with pytest.raises(TypeError, match="not Linear"):
        rnn_flops(nn.Linear(2, 2), (1, 2))


any_magnitude = st.integers(1, 40).flatmap(lambda bits: st.integers(2, 2**bits))


@given(options(any_magnitude, st.integers(1, 300)), st.just(0) | any_magnitude)
def test_an_array_count_is_exact_or_an_error(device, case, length):
    expected = by_the_table(case[0], length, **case[1])
    lengths = torch.tensor([0, length], device=device)
    if max(expected.flops, expected.elementwise) >= 2**63:
        with pytest.raises(OverflowError):
            rnn_flops_array(case[0], lengths=lengths, **case[1])
    else:
        found = rnn_flops_array(case[0], lengths=lengths, **case[1])
        assert found.flops.tolist() == [0, expected.flops]
        assert found.elementwise.tolist() == [0, expected.elementwise]


def test_the_last_count_that_fits_and_the_first_that_does_not(device):
    def count(length):
        return rnn_flops_array("RNN", 3, 1, torch.tensor(length, device=device), bias=False)

    assert count(2**60 - 1).flops == 2**63 - 8
    with pytest.raises(OverflowError):
        count(2**60)


@pytest.mark.parametrize(
    ("first", "second"),
    [((301, 1), (67,)), ((20_011,), (20_011,)), ((2, 1, 5), (3, 1)), ((), ()), ((0,), (1,))],
)
def test_configurations_broadcast_against_lengths(device, first, second):
    hidden, lengths = np.random.default_rng(0).integers(1, 99, first), torch.randint(70_000, second)
    found = rnn_flops_array("gru", 7, hidden, lengths.to(device), num_layers=2, bidirectional=True)
    hidden = torch.as_tensor(hidden)
    assert torch.equal(found.macs.cpu(), 6 * hidden * (7 + 4 * hidden) * lengths)
    assert torch.equal(found.elementwise.cpu(), 52 * hidden * lengths)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": [3, -1]}, "negative"),
        ({"hidden_size": [4, 0]}, "configuration is invalid"),
        ({"input_size": -1}, "configuration is invalid"),
        ({"num_layers": 0}, "configuration is invalid"),
        ({"bidirectional": 2}, "configuration is invalid"),
        ({"proj_size": 4}, "configuration is invalid"),
        ({"kind": "GRU", "proj_size": 1}, "configuration is invalid"),
        ({"kind": "SRU"}, "one of RNN, GRU, LSTM"),
        ({"hidden_size": [4, 5, 6]}, r"hidden_size \(3,\), lengths \(2,\)"),
        ({"hidden_size": 4.0}, "hidden_size must be integers"),
    ],
)
def test_a_bad_array_is_named(device, change, message):
    bias = torch.tensor(True, device=device)
    good = {"kind": "LSTM", "input_size": 3, "hidden_size": 4, "lengths": [1, 2], "bias": bias}
    with pytest.raises((ValueError, TypeError), match=message):
        rnn_flops_array(**good | change)


def test_the_meter_adds_up_batches(device):
    lstm = nn.LSTM(8, 16, 2, proj_size=3)
    meter, many = RNNFlopMeter(lstm), torch.randint(50, (70_001,), device=device)
    with torch.inference_mode():
        meter.add(many)
    for lengths in (many[::2].int(), many[:0], [4, 5], 2):
        meter.add(lengths)
    assert meter.total() == rnn_flops(lstm, lengths=int(many.sum() + many[::2].sum()) + 11)
    meter.reset()
    assert meter.total().macs == 0


@pytest.mark.parametrize("batches", [[[2**62] * 4], [[2**62]] * 4, [[2**63 - 1], [1]]])
def test_the_meter_never_wraps(device, batches):
    meter = RNNFlopMeter(nn.RNN(1, 1))
    for batch in batches:
        meter.add(torch.tensor(batch, device=device))
    with pytest.raises(OverflowError):
        meter.total()


@pytest.mark.parametrize("compiled", [False, True])
def test_the_meter_refuses_a_negative_length(device, compiled):
    meter = RNNFlopMeter(nn.RNN(1, 1))
    meter.add(torch.tensor([1], device=device))
    add = torch.compile(meter.add, fullgraph=True, backend="aot_eager") if compiled else meter.add
    add(torch.tensor([3, 1], device=device))
    assert meter.total().macs == 10
    with pytest.raises(ValueError, match="length"):
        add(torch.tensor([3, -1], device=device))
        meter.total()
