"""count_memory against the CPU allocator's real peak, and against sizes worked out by hand."""

import collections
import copy
import itertools
import json
from functools import partial

import memory_models
import pytest
import torch
import torch.distributed as dist
from allocator import steady_peak
from hypothesis import given
from hypothesis import strategies as st
from support import conv_net, run_python, snapshot, unchanged
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import torchfast
from torchfast import count_memory, largest_batch
from torchfast.memory.batches import largest_fitting

MIB = 2**20
pytestmark = pytest.mark.filterwarnings("error:something outside the model")


class Block(nn.Module):
    def __init__(self, recompute=None):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True)
        self.recompute = recompute

    def forward(self, x):
        if self.recompute is None:
            return self.layer(x)
        return checkpoint(self.layer, x, use_reentrant=self.recompute == "reentrant")


class Tied(nn.Module):
    def __init__(self, recompute=None, frozen=0):
        super().__init__()
        self.words = nn.Embedding(3000, 64)
        self.blocks = nn.Sequential(*(Block(recompute) for _ in range(4)))
        self.blocks[:frozen].requires_grad_(False)

    def forward(self, ids):
        hidden = self.blocks(self.words(ids)).relu_()[:, ::4]
        return F.cross_entropy(
            F.linear(hidden, self.words.weight).flatten(0, 1), ids[:, ::4].flatten()
        )


def ids(length=64):
    return torch.randint(3000, (4, length))


def real_peak(make_model, make_optimizer, x, autocast=None, accumulate=1, wrap=lambda model: model):
    def make_step():
        model, batch = wrap(make_model()), x.clone()
        optimizer = make_optimizer(model.parameters())

        def step():
            optimizer.zero_grad()
            for _ in range(accumulate):
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    loss = model(batch).sum()
                loss.backward()
            optimizer.step()

        return step

    return steady_peak(make_step)


ADAMW = torch.optim.AdamW


@pytest.mark.parametrize(
    ("model", "optimizer", "length", "options"),
    [
        ({}, ADAMW, 64, {}),
        ({}, ADAMW, 4, {}),
        ({}, partial(ADAMW, foreach=True, amsgrad=True), 4, {}),
        ({}, torch.optim.SGD, 4, {"accumulate": 2}),
        ({}, torch.optim.RMSprop, 64, {"autocast": torch.bfloat16}),
        ({"frozen": 2}, partial(torchfast.optim.AdamW, moments="packed"), 64, {}),
        ({"recompute": "plain"}, torchfast.optim.Lion, 128, {"autocast": torch.bfloat16}),
        ({"recompute": "reentrant"}, torchfast.optim.SGD, 128, {}),
    ],
)
def test_the_count_of_a_meta_model_is_within_a_percent_of_the_real_peak(
    model, optimizer, length, options
):
    with torch.device("meta"):
        outline = Tied(**model)
    report = count_memory(
        outline, ids(length), optimizer=optimizer(outline.parameters()), device="cpu", **options
    )
    assert report.peak == pytest.approx(
        real_peak(partial(Tied, **model), optimizer, ids(length), **options), rel=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", memory_models.CASES)
def test_public_architectures(name):
    pytest.importorskip("peft"), pytest.importorskip("timm")
    counted, real = memory_models.counted_and_real(memory_models.CASES[name])
    assert counted == pytest.approx(real, rel=0.01)


def test_the_parts_of_a_small_step_by_hand():
    with torch.device("meta"):
        model = nn.Sequential(
            nn.Linear(512, 512, bias=False), nn.ReLU(), nn.Linear(512, 512, bias=False)
        )
    optimizer, x = torchfast.optim.AdamW(model.parameters()), torch.empty(2048, 512)
    for ema in (True, torchfast.ModelEMA(model)):
        report = count_memory(model, x, optimizer=optimizer, ema=ema)
        assert (report.weights, report.optimizer_state, report.averages) == (
            2 * MIB,
            4 * MIB,
            2 * MIB,
        )
    assert report.device == "cuda" and report.peak_at.phase == "backward"
    assert report.activations == pytest.approx(
        8 * MIB, abs=1024
    )  # the input, and the ReLU's result
    parts = report.to_dict()
    assert report.peak == report.by_module[""] == sum(parts[kind] for kind in report.history)
    assert json.dumps(parts) and "CUDA context" in str(report) and "2048x512" in str(report)
    assert count_memory(model, x, ema=torchfast.ModelEMA(model, device="meta")).peak == 16 * MIB
    pytest.importorskip("matplotlib").use("agg")
    assert "Peak of" in report.plot().axes[0].get_title()


def test_a_gpu_keeps_no_scores_and_boolean_masks_for_dropout():
    class Attention(nn.MultiheadAttention):
        def forward(self, x):
            return checkpoint(super().forward, x, x, x, need_weights=False, use_reentrant=False)[0]

    def peak(model, x, device):
        return count_memory(model, x, optimizer=torch.optim.SGD(model.parameters()), device=device)

    scores, attention = 4 * 2048**2 * 4, (Attention(64, 4, dropout=0.1), torch.zeros(2048, 1, 64))
    assert peak(*attention, "cuda").peak < scores / 8 and peak(*attention, "cpu").peak > 2 * scores
    dropping = nn.Sequential(nn.Linear(1, 1024), nn.Dropout()), torch.zeros(1024, 1)
    saved = [max(peak(*dropping, device).history["activations"]) for device in ("cuda", "cpu")]
    assert saved == pytest.approx([MIB, 4 * MIB], rel=0.01)


def test_nothing_changes_and_the_next_real_step_is_the_same():
    model, x = conv_net(), torch.randn(2, 3, 64, 64)
    model.seen = collections.deque()
    model.register_forward_hook(lambda module, args, output: module.seen.append(output))
    optimizer = ADAMW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    model(x).sum().backward(), optimizer.step()
    before = (
        snapshot(model),
        copy.deepcopy([optimizer.state_dict()["state"], [p.grad for p in model.parameters()]]),
    )
    random = torch.get_rng_state()
    count_memory(model, x, optimizer=optimizer, accumulate=2, shards=2)
    assert unchanged(model, before[0]) and len(model.seen) == scheduler.last_epoch == 1
    torch.testing.assert_close(
        [optimizer.state_dict()["state"], [p.grad for p in model.parameters()]],
        before[1],
        rtol=0,
        atol=0,
    )
    assert torch.equal(random, torch.get_rng_state())


def test_no_cache_keeps_a_tensor_without_values_unnoticed():
    closed = {}

    class Caching(nn.Linear):
        tables = {}  # noqa: RUF012

        def forward(self, x, cache=None):
            table = (self.tables if cache is None else cache()).setdefault(
                0, torch.ones(10**5).sin()
            )
            return super().forward(x) * table

    count_memory(Caching(2, 1), torch.ones(2))
    assert not Caching.tables
    with pytest.warns(UserWarning, match="has kept a tensor"):
        count_memory(Caching(2, 1), (torch.ones(2), lambda: closed))
    assert closed[0].isnan().all()


def test_tensors_that_the_model_does_not_name_count_and_no_layer_is_dropped():
    table, layer = torch.ones(512, 512), nn.Linear(512, 512, bias=False)
    report = count_memory(
        lambda x: x if torch.rand([]) < 0.999 else layer(x @ table), torch.ones(256, 512)
    )
    assert (report.weights, report.peak) == (2 * MIB, 3.5 * MIB) and "LayerDrop" in report.notes[0]


def test_packed_sequences_keep_their_lengths():
    class Packed(nn.GRU):
        def forward(self, x):
            lengths = torch.linspace(len(x), 2, x.shape[1]).long()
            return super().forward(nn.utils.rnn.pack_padded_sequence(x, lengths))[0].data

    make, x = partial(Packed, 64, 64), torch.randn(24, 128, 64)
    report = count_memory(model := make(), x, optimizer=ADAMW(model.parameters()))
    assert report.peak == pytest.approx(real_peak(make, ADAMW, x), rel=0.05)


def test_what_cannot_be_counted_is_named():
    with pytest.raises(ValueError, match="bincount cannot run without values"):
        count_memory(torch.bincount, torch.empty(9, dtype=torch.long, device="meta"))
    with pytest.raises(ValueError, match="sparse=True"):
        count_memory(
            table := nn.Embedding(3000, 2, sparse=True), ids(), optimizer=ADAMW(table.parameters())
        )


def test_values_that_are_guessed_are_named():
    def selecting(x):
        return x[x > 0].clone() if not x.isnan().any() else None

    report = count_memory(selecting, torch.empty(MIB, device="meta"), device="cpu")
    assert report.peak == 12 * MIB and "aten::index" in report.notes[0]
    assert report.method == "guess" and str(report).startswith("Only a guess")
    with pytest.raises(ValueError, match="only a guess"):
        largest_batch(selecting, torch.empty(MIB, device="meta"), budget=2**30)
    loop = lambda x: [x + each for each in x.unique()]  # noqa: E731
    report = count_memory(loop, torch.ones(MIB), method="shapes")
    assert "aten::_unique2" in report.notes[0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_convolution_keeps_the_channels_last(device):
    """So a LayerNorm over the channels needs no copy, and `view` accepts the permuted result."""
    convolution, x = nn.Conv2d(16, 16, 1, bias=False), torch.empty(4, 64, 64, 16)

    def model(x):
        return convolution(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous().view(-1, 16)

    assert model(x).shape == (4 * 64 * 64, 16)
    assert count_memory(model, x, device=device).peak == pytest.approx(2 * MIB, rel=0.01)


class Transcriber(nn.Linear):
    def forward(self, x):
        lengths = torch.full([16], len(x)), torch.full([16], 40)
        return F.ctc_loss(super().forward(x).log_softmax(-1), torch.ones(16, 50).long(), *lengths)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def stack_of(kind, *widths, **options):
    return nn.Sequential(*(kind(*pair, **options) for pair in itertools.pairwise(widths)))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (partial(Transcriber, 8, 8), (200, 16, 8)),
        (partial(stack_of, nn.Conv2d, 8, 8, 8, kernel_size=3), (200, 8, 48, 48)),  # extrapolated
        (partial(Recurrent, 1, 10), (200, 64, 1)),
        (partial(Recurrent, 256, 64, 2), (3, 256, 256)),
        (partial(stack_of, nn.Conv1d, 24, 40, 40, 1, kernel_size=5), (8, 24, 2000)),
        (partial(stack_of, nn.Conv2d, 3, 24, 24, kernel_size=3, stride=2), (16, 3, 96, 96)),
        (partial(stack_of, nn.Conv2d, 16, 16, 16, kernel_size=3), (1, 16, 32, 32)),
        (partial(stack_of, nn.ConvTranspose2d, 64, 32, 3, kernel_size=4, stride=2), (32, 64, 8, 8)),
    ],
)
def test_what_the_kernels_of_the_cpu_allocate_unseen(make, shape):
    report = count_memory(
        model := make(), x := torch.randn(shape), optimizer=ADAMW(model.parameters())
    )
    assert report.peak == pytest.approx(real_peak(make, ADAMW, x), rel=0.05)


@pytest.mark.parametrize(
    ("layer", "call"),
    [
        ({}, {"need_weights": False}),
        ({}, {}),
        ({}, {"average_attn_weights": False}),
        ({}, {"need_weights": False, "key_padding_mask": torch.zeros(2, 256, dtype=torch.bool)}),
        ({}, {"need_weights": False, "key_padding_mask": torch.zeros(2, 256)}),
        ({"bias": False}, {"need_weights": False}),
    ],
)
def test_attention_in_inference_takes_the_path_that_torch_chooses(layer, call):
    def parts():
        attention = nn.MultiheadAttention(128, 8, batch_first=True, **layer).eval()
        return attention, (torch.randn(2, 256, 128),) * 3

    def make_step():
        attention, inputs = parts()
        return torch.no_grad()(lambda: attention(*inputs, **call))

    assert count_memory(*parts(), call).peak == pytest.approx(steady_peak(make_step), rel=0.1)


def test_largest_batch_keeps_a_tensor_that_is_given_twice_as_one():
    x = torch.empty(4, MIB // 4)
    assert largest_batch(torch.add, (x, x), budget=20 * MIB) == 10


def test_ctc_loss_takes_a_single_sequence():
    scores, target = torch.empty(512, 4), torch.ones(255).long()
    report = count_memory(F.ctc_loss, (scores, target, torch.tensor(512), torch.tensor(255)))
    assert report.peak == pytest.approx(MIB, rel=0.02)


@pytest.fixture
def eight_ranks():
    """This backend sends nothing. gloo would add copies of its own, and free them unseen."""
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    yield
    dist.destroy_process_group()


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (8,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def replicated(model, **options):
    model = nn.parallel.DistributedDataParallel(model, **options)
    model.register_comm_hook(None, noop_hook)
    return model


@pytest.mark.usefixtures("eight_ranks")
@pytest.mark.parametrize("length", [4, 64])
@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (sharded, {"shards": 8}),
        (sharded, {"shards": 8, "accumulate": 2}),
        (partial(sharded, mp_policy=MIXED), {"shards": 8, "mp_policy": MIXED}),
        (replicated, {"ddp": True}),
        (partial(replicated, gradient_as_bucket_view=True), {"ddp": "bucket_view"}),
    ],
)
def test_one_rank_under_fsdp2_and_ddp(wrap, options, length):
    model, wrapped, x, batches = Tied(), wrap(Tied()), ids(length), options.get("accumulate", 1)
    report = count_memory(model, x, optimizer=ADAMW(model.parameters()), **options)
    assert report.peak == pytest.approx(real_peak(Tied, ADAMW, x, None, batches, wrap), rel=0.01)
    found = count_memory(wrapped, x, optimizer=ADAMW(wrapped.parameters()), accumulate=batches)
    assert found.peak == report.peak


@pytest.mark.usefixtures("eight_ranks")
def test_muon_keeps_scratch_memory_for_whole_matrices_and_no_copy_of_the_weights():
    def make():
        blocks = stack_of(nn.Linear, *[256] * 5, bias=False)
        return nn.Sequential(collections.OrderedDict(blocks=blocks))

    muon, x = torchfast.optim.Muon, torch.randn(2, 256)
    report = count_memory(model := sharded(make()), x, optimizer=muon(model.parameters()))
    assert report.peak == pytest.approx(real_peak(make, muon, x, wrap=sharded), rel=0.05)
    report = count_memory(model := make(), x, optimizer=muon(model.parameters()), device="cuda")
    assert report.temporaries < 0.05 * report.weights


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    class Recurrent(kind):
        def forward(self, x):
            return super().forward(x)[0]

    make, x = partial(Recurrent, 64, 128, 2), torch.randn(50, 16, 64)
    report = count_memory(model := make(), x, optimizer=ADAMW(model.parameters()))
    assert report.peak == pytest.approx(real_peak(make, ADAMW, x), rel=0.1)


def test_flex_attention_keeps_no_scores():
    from torch.nn.attention.flex_attention import flex_attention

    layer, x = nn.Linear(32, 32), torch.zeros(1, 2, 2048, 32)
    report = count_memory(
        lambda x: flex_attention(layer(x), x, x), x, optimizer=ADAMW(layer.parameters())
    )
    assert x.nbytes * 4 < report.peak < 2 * 2048**2


def test_the_largest_batch_fits_and_the_next_does_not():
    model, budget = conv_net(), 3 * 2**30
    options = {"optimizer": ADAMW(model.parameters()), "device": "cuda"}
    size = largest_batch(model, torch.zeros(2, 3, 64, 64), budget=budget, **options)
    peaks = [
        count_memory(model, torch.empty(n, 3, 64, 64, device="meta"), **options).peak
        for n in (size, size + 1)
    ]
    assert peaks[0] <= budget < peaks[1]
    assert largest_batch(model[0], torch.zeros(2, 3, 64, 64), budget=1000) == 0
    assert largest_batch(nn.BatchNorm1d(4), lambda size: torch.zeros(size, 4), budget=10) == 0


@given(
    lines=st.lists(st.tuples(st.integers(0, 10**6), st.integers(1, 10**4)), min_size=1),
    budget=st.integers(0, 10**7),
    first=st.integers(1, 5000),
)
def test_the_search_is_exact_and_short_on_any_straight_pieces(lines, budget, first):
    asked = []

    def peak_of(size):
        asked.append(size)
        return max(base + slope * size for base, slope in lines)

    expected = max(0, min((budget - base) // slope for base, slope in lines))
    assert largest_fitting(peak_of, budget, first) == expected and len(asked) < 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, "not the model's"),
        ({"device": "mps"}, 'must be "cuda" or "cpu"'),
        ({"autocast": True}, "autocast must be"),
        ({"shards": 0}, "shards must be at least 1"),
        ({"shards": 2, "ddp": True}, "False with shards"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        count_memory(conv_net(), torch.zeros(2, 3, 8, 8), **options)


@pytest.mark.slow
def test_the_first_count_of_a_process_equals_the_second():
    output = run_python("""
        import torch, torchfast
        layers = (torch.nn.TransformerEncoderLayer(64, 4, 128) for _ in range(2))
        model, x = torch.nn.Sequential(*layers).eval(), torch.randn(128, 4, 64)
        print(*(torchfast.count_memory(model, x, device="cuda").peak for _ in range(2)))
    """)
    first, second = output.split()
    assert first == second


def test_a_terabyte_is_counted_without_being_allocated():
    output = run_python("""
        import resource, torch, torchfast
        model = torch.nn.Sequential(*(torch.nn.Linear(2**16, 2**16, 0, "meta") for _ in range(17)))
        optimizer = torch.optim.AdamW(model.parameters())
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        report = torchfast.count_memory(model, torch.empty(9, 2**16), optimizer=optimizer)
        print(report.peak, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """)
    peak, kibibytes = map(int, output.split())
    assert peak > 2**40 and kibibytes < 300_000


@pytest.mark.slow
def test_inference_counts_the_kv_cache():
    pytest.importorskip("transformers")
    with torch.device("meta"):
        model = memory_models.language_model("LlamaForCausalLM", **memory_models.DECODER).eval()
    report = count_memory(model, (), memory_models.tokens(with_labels=False))
    assert report.kv_cache == 3 * 2 * (4 * 128) * (2 * 32) * 4 and not report.gradients
