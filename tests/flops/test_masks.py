"""`masked=True`, against the masks themselves, computed for real."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from torchfast import count_flops
from torchfast.dry_run import base
from torchfast.flops import masks

SDPA = F.scaled_dot_product_attention
aten = torch.ops.aten
LOWEST = torch.finfo(torch.float32).min


def meta(*shape, **options):
    return torch.empty(shape, device="meta", dtype=options.pop("dtype", None), **options)


def scores(function, *args, **options):
    """The number of scores that are charged, for heads of width 4."""
    report = count_flops(function, args, strict=True, **{"masked": True} | options)
    assert not report.ignored_masks
    return report.macs / 8


@given(*[st.integers(0, 7)] * 2, *[st.none() | st.integers(-9, 9)] * 2)
def test_a_band_has_the_cells_between_its_diagonals(rows, columns, lowest, highest):
    cells = torch.ones(rows, columns).triu(-99 if lowest is None else lowest)
    cells = cells.tril(99 if highest is None else highest)
    assert masks.band(rows, columns, lowest, highest) == cells.sum()


@given(
    shape=st.sampled_from([(5, 7), (1, 7), (2, 1, 1, 7), (2, 1, 5, 7), (2, 3, 5, 7), (3, 5, 1)]),
    blocked=st.sampled_from([False, float("-inf"), LOWEST, -1e4]),
    causal=st.booleans(),
    seed=st.integers(0, 99),
)
def test_a_mask_that_is_given(shape, blocked, causal, seed):
    allowed = torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < 0.6
    mask = allowed if blocked is False else torch.where(allowed, -3.0, blocked)
    allowed = allowed.expand(2, 3, 5, 7)
    expected = (allowed.tril() if causal else allowed).sum()
    assert scores(SDPA, meta(2, 3, 5, 4), *[meta(2, 3, 7, 4)] * 2, mask, 0.0, causal) == expected
    if not causal:
        real = torch.ones(2, 3, 5, 4), *[torch.ones(2, 3, 7, 4)] * 2
        assert scores(SDPA, *real, mask, method="real") == expected


def documents(n, device, padding):
    mask = torch.zeros(n, n, dtype=torch.bool, device=device)
    for start, stop in ((0, 3), (3, 4), (4, n)):
        mask[start:stop, start:stop] = True
    return mask.tril_()


def with_padding(n, device, padding):
    mask = torch.full((n, n), LOWEST, device=device).triu(1)
    mask = mask[None, None].expand(2, 1, n, n).clone()
    mask[..., :n] = mask[..., :n].masked_fill(padding[:, None, None] == 0, LOWEST)
    return mask


def global_tokens(n, device, padding):
    mask = torch.ones(n, n, device=device).triu(-1).tril(1).bool()
    mask[torch.tensor([0, 5])] = True
    mask[:, ::4] |= True
    return mask.fill_diagonal_(False)


def positions(n, device):
    return torch.arange(n, device=device)


MADE = {
    "window": lambda n, d, _: (positions(n, d)[:, None] - positions(n, d)).abs() <= 2,
    "transposed": lambda n, d, _: (torch.ones(n, n, device=d).triu(2) == 1).T,
    "symmetric": lambda n, d, _: (m := torch.ones(n, n, device=d).tril(2).bool()) & m.T,
    "sliced": lambda n, d, _: torch.ones(3 * n, 2 * n, device=d).tril().bool()[1::3, 2 : n + 2],
    "reshaped": lambda n, d, _: torch.ones(4, n * n // 2, device=d).triu(9).bool().view(2, 1, n, n),
    "repeated": lambda n, d, _: torch.eye(4, device=d).bool().repeat(2, 1, n // 4, n // 4),
    "joined": lambda n, d, _: torch.cat([torch.ones(n, n // 2, device=d).tril() > 0] * 2, 1),
    "bert": lambda n, d, padding: (1.0 - padding[:, None, None].float()) * -1e4,
    "constants": lambda n, d, padding: torch.where(
        padding[:, None, None].bool() & (positions(n, d)[:, None] >= positions(n, d)),
        torch.tensor(0.0, device=d),
        LOWEST,
    ),
    "flattened": lambda *args: (
        with_padding(*args).expand(2, 3, -1, -1).reshape(6, -1).view(2, 3, 12, 12)
    ),
    "torch's": lambda n, d, _: nn.Transformer.generate_square_subsequent_mask(n, d),
    **{make.__name__: make for make in (documents, with_padding, global_tokens)},
}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", MADE)
def test_a_mask_that_a_model_on_meta_makes(name, large, monkeypatch):
    if large:  # so that even these masks are too large to be held, or to be read in one piece
        monkeypatch.setattr(base, "_SMALL", 1)
        monkeypatch.setattr(base.DryRun, "most_known_integers", 1)
        monkeypatch.setattr(masks, "_BLOCK_ELEMENTS", 30)
    padding = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    mask = MADE[name](12, "cpu", padding).expand(2, 3, 12, 12)

    def attend(x, padding):
        return SDPA(x, x, x, MADE[name](12, x.device, padding.to(x.device)))

    expected = (mask if mask.dtype == torch.bool else mask == 0).sum()
    assert scores(attend, meta(2, 3, 12, 4), padding) == expected


def test_a_mask_that_changes_between_layers_is_read_again():
    def attend(x):
        mask = torch.zeros(6, 6, device=x.device)
        first = SDPA(x, x, x, mask)
        mask[2:] = LOWEST
        return first + SDPA(x, x, x, mask)

    assert scores(attend, meta(1, 6, 4)) == 36 + 12


def overwritten(x):
    mask = torch.ones(6, 6, dtype=torch.bool)
    mask[0] = x[0, :, 0] > 0
    return mask


UNKNOWABLE = [
    lambda x: (x @ x.mT)[0] > 0,
    lambda x: torch.rand(6, 6, device=x.device) > 0.5,
    lambda x: torch.empty(6, 6, device=x.device),
    lambda x: torch.zeros(6, 6, device=x.device).add_(x[0, :, 0]),
    overwritten,
]


@pytest.mark.parametrize("make", UNKNOWABLE)
def test_a_mask_without_values_is_reported(make):
    def attend(x):
        return SDPA(x, x, x, make(x))

    with pytest.warns(UserWarning, match="too high, because a mask has no known values"):
        report = count_flops(attend, meta(1, 6, 4), masked=True)
    assert report.ignored_masks == {masks.NO_VALUES: 1} and "masks ignored: 1" in str(report)
    assert report.by_operator["scaled_dot_product_attention"].macs == 36 * 8
    with pytest.raises(ValueError, match="no known values"):
        count_flops(attend, meta(1, 6, 4), masked=True, strict=True)


def test_a_mask_that_depends_on_weights_gets_a_real_run():
    gate, x = nn.Linear(4, 6), torch.randn(1, 6, 4)
    report = count_flops(lambda x: SDPA(x, x, x, gate(x) > 0), x, masked=True, strict=True)
    assert (report.method, report.macs) == ("real", 144 + 8 * (gate(x) > 0).sum())


def test_causal_keeps_its_meaning_and_names_the_mask():
    args = *[meta(1, 6, 4)] * 3, torch.eye(6).bool()
    with pytest.warns(UserWarning, match="only masked=True follows"):
        assert count_flops(SDPA, args, causal=True, strict=True).macs == 36 * 8
    assert scores(SDPA, *args, masked=False) == 36


def test_attention_that_is_written_out_is_reported():
    def attend(x, mask):
        return (x @ x.mT / 2 + mask).softmax(-1) @ x

    with pytest.warns(UserWarning, match="written out"):
        report = count_flops(attend, (meta(2, 6, 4), torch.zeros(6, 6)), masked=True)
    assert report.macs == 72 * 8
    assert scores(lambda x: (x @ x.mT / 2).softmax(-1) @ x, meta(2, 6, 4)) == 72


def test_the_backward_pass_follows_the_mask():
    x = meta(1, 6, 4, requires_grad=True)
    report = count_flops(SDPA, (x, x, x, torch.eye(6).bool()), masked=True, backward=True)
    assert (report.macs, report.backward_macs) == (48, 96)


@pytest.mark.filterwarnings("ignore")
def test_a_causal_bias_has_its_alignment():
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    q, k = torch.ones(1, 1, 2, 4), torch.ones(1, 1, 5, 4)
    assert scores(SDPA, q, k, k, causal_upper_left(2, 5)) == 1 + 2
    assert scores(SDPA, q, k, k, causal_lower_right(2, 5)) == 4 + 5


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("form", ["given", "made on meta", "real"])
def test_flex_attention_follows_its_block_mask(form):
    from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

    code, n = flex_attention.__code__, 300
    document = torch.stack([torch.arange(n) // 270, torch.arange(n) // 100])

    def rule(b, h, row, column):
        return (row >= column) & (document[b, row] == document[b, column])

    given = create_block_mask(rule, 2, None, n, n, "cpu")

    def attend(q, k):
        mask = create_block_mask(rule, 2, None, n, n, q.device) if form == "made on meta" else given
        return torch.compile(flex_attention)(q, k, k, block_mask=mask, enable_gqa=True)

    make = torch.ones if form == "real" else meta
    method = "real" if form == "real" else "shapes"
    found = scores(attend, make(2, 4, n, 4), make(2, 2, n, 4), method=method)
    assert found == create_mask(rule, 2, 4, n, n, "cpu").sum()
    assert flex_attention.__code__ is code


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_attention_costs_each_sequence_apart(causal, monkeypatch):
    # torch has a causal kernel for nested tensors only on GPUs, and its values do not matter here.
    kernel = "torch.nested._internal.ops.jagged_scaled_dot_product_attention"
    if causal:
        monkeypatch.setattr(kernel, lambda query, *args, **kwargs: query * 1)
    layer = nn.Linear(8, 8)

    def attend(x):
        heads = layer(x).unflatten(-1, (2, 4)).transpose(1, 2)
        return SDPA(heads, heads, heads, is_causal=causal).values()

    x = torch.nested.nested_tensor([torch.ones(n, 8) for n in (3, 5)], layout=torch.jagged)
    report = count_flops(attend, x, masked=True, strict=True, backward=True)
    attention = 2 * 8 * (6 + 15 if causal else 9 + 25)
    assert (report.macs, report.backward_macs) == (512 + attention, 512 + 2 * attention)


def visible(rows, columns, left, right):
    """FlashAttention's window, which is aligned at the bottom right."""
    distance = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows)
    return int(((distance >= -left) & (distance <= right)).sum())


@pytest.mark.parametrize(("left", "right"), [(-1, -1), (-1, 0), (2, 0), (1, 2)])
def test_varlen_attention(left, right):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    if "window_size" not in varlen.varlen_attn.__code__.co_varnames:
        pytest.skip("this torch has no windows")
    q, k = (meta(n, 2, 4, dtype=torch.bfloat16, requires_grad=True) for n in (8, 12))
    starts = torch.tensor([0, 3, 8]).int(), torch.tensor([0, 7, 12]).int()

    def attend(q, k, *starts):
        return varlen.varlen_attn(q, k, k, *starts, 5, 7, window_size=(left, right))

    report = count_flops(attend, (q, k, *starts), masked=True, backward=True, strict=True)
    sides = [99 if side < 0 else side for side in (left, right)]
    assert report.macs == 16 * (visible(3, 7, *sides) + visible(5, 5, *sides))
    assert report.backward_macs == 2 * report.macs
    assert count_flops(attend, (q, k, *starts)).macs == 16 * (21 + 25)
    with pytest.warns(UserWarning, match="lengths of sequences have no known values"):
        count_flops(attend, (q, k, *(each.to("meta") for each in starts)))


def test_the_bare_kernels_of_attention():
    q, k = (meta(2, n, 3, 4, dtype=torch.float16) for n in (5, 7))
    bias = torch.zeros(5, 7).index_fill(1, torch.tensor([0]), -torch.inf).half().expand(2, 3, 5, 7)

    def flash(q, k, **window):
        return aten._flash_attention_forward(q, k, k, None, None, 5, 7, 0.0, True, False, **window)

    def efficient(q, k, bias, kind):
        return aten._efficient_attention_forward(q, k, k, bias, None, None, 5, 7, 0.0, kind)

    def cudnn(q, k, bias):
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        return aten._scaled_dot_product_cudnn_attention(q, k, k, bias, False, 0.0, True)

    assert scores(flash, q, k, masked=False) == 6 * 35
    assert scores(flash, q, k) == scores(efficient, q, k, None, 2) == 6 * visible(5, 7, 9, 0)
    assert scores(lambda *x: flash(*x, window_size_left=1), q, k) == 6 * visible(5, 7, 1, 0)
    assert scores(efficient, q, k, None, 1) == scores(cudnn, q, k, None) == 6 * 15
    assert scores(efficient, q, k, bias, 0) == 6 * 30 and scores(cudnn, q, k, bias) == 6 * 10


LLAMA_3_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.mark.parametrize("form", ["plain", "padded", "packed", "flex"])
def test_llama_with_padding_and_packed_documents(form):
    library, n = pytest.importorskip("transformers"), 1024
    attention = "flex_attention" if form == "flex" else "sdpa"
    config = library.LlamaConfig(**LLAMA_3_8B, num_hidden_layers=2, attn_implementation=attention)
    with torch.device("meta"):
        model = library.LlamaForCausalLM(config)
    kwargs, expected = {"use_cache": False}, n * (n + 1) // 2
    if form in ("padded", "flex"):
        kwargs["attention_mask"], expected = (torch.arange(n) > 0)[None].long(), expected - n
    elif form == "packed":
        kwargs["position_ids"], expected = torch.arange(n)[None] % 256, 4 * 256 * 257 // 2
    report = count_flops(model, torch.zeros(1, n).long(), kwargs, masked=True, strict=True)
    name = "flex_attention" if form == "flex" else "scaled_dot_product_attention"
    assert report.by_operator[name].macs == 2 * 2 * 4096 * expected


MISTRAL = """
import torch, transformers, torchfast
with torch.device("meta"):
    model = transformers.MistralForCausalLM(transformers.MistralConfig())
tokens = torch.zeros(1, 32768, dtype=torch.long)
report = torchfast.count_flops(model, tokens, backward=True, masked=True, strict=True)
print(report.model_flops, report.by_operator["scaled_dot_product_attention"].macs)
# getrusage would give the peak of the parent process, if that is higher.
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.slow
def test_mistrals_window_at_32k_tokens_fits_in_2_gb():
    pytest.importorskip("transformers")
    output = subprocess.check_output([sys.executable, "-c", MISTRAL], text=True)
    flops, attention, kilobytes = map(int, output.split())
    assert attention == 32 * 2 * 4096 * sum(min(row + 1, 4096) for row in range(32768))
    assert f"{flops:.2e}" == "1.60e+15" and kilobytes < 2_000_000


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_torchs_transformer_on_meta_may_look_at_its_masks(masked, training):
    padding = torch.arange(16) >= torch.tensor([[16], [10]])
    given = {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(16)}
    given |= {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    with torch.device("meta"):
        model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True).train(training)
    inputs = meta(2, 16, 16), meta(2, 16, 16)
    saved = count_flops(model, inputs).macs - count_flops(model, inputs, given, masked=masked).macs
    assert saved == masked * 32 * (2 * 16 * 6 + 2 * 120)


@pytest.mark.parametrize("option", ["causal", "masked"])
def test_a_mask_that_is_subtracted_from_written_out_scores_is_reported(option):
    def attention(x):
        return (x @ x.mT - 1e9 * torch.ones(5, 5).triu(1)).softmax(-1) @ x

    with pytest.warns(UserWarning, match="too high"):
        assert count_flops(attention, meta(2, 5, 4), **{option: True}).ignored_masks
