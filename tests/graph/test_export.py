import copy
import functools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SAVED, conv_net, run_python, snapshot, unchanged
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchfast
from torchfast import export_graphs, graph
from torchfast.cli import main


class Odd(nn.Module):
    """In-place writes into views, literals, a plain attribute, a checkpoint, and unused weights."""

    def __init__(self):
        super().__init__()
        self.a, self.unused, self.mask = nn.Linear(4, 4), nn.Linear(2, 2), torch.rand(4)

    def forward(self, x):
        y = checkpoint(lambda x: self.a(x).tanh(), x, use_reentrant=False) * self.mask
        y[:, :2] += torch.tensor([1.5, -0.25])
        y = nn.functional.dropout(y.masked_fill(x > 9, -torch.inf).relu_(), 0.5, self.training)
        return {"y": y.t(), "best": y.argmax(1), "again": self.a(y).sum()}


CASES = {
    "conv-BN": lambda: (conv_net(), torch.randn(2, 3, 8, 8)),
    "channels last": lambda: (conv_net().eval(), torch.randn(2, 8, 8, 3).permute(0, 3, 1, 2)),
    "LSTM": lambda: (nn.LSTM(4, 5, 2, bidirectional=True), torch.randn(3, 2, 4)),
    "transformer": lambda: (
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        torch.randn(2, 5, 8),
    ),
    "odd": lambda: (Odd(), torch.randn(3, 4)),
}


def flat(output):
    return list(torchfast.common._reach.tensors_in(output))


@pytest.mark.parametrize("case", CASES)
def test_loaded_graphs_reproduce_outputs_and_gradients(case, tmp_path):
    model, x = CASES[case]()
    twin, before, random = copy.deepcopy(model), snapshot(model), torch.get_rng_state()
    records = export_graphs(model, x.requires_grad_(), directory=tmp_path)
    assert unchanged(model, before) and torch.equal(random, torch.get_rng_state())
    assert [record.role for record in records] == ["infer", "forward", "backward"]
    infer, forward, backward = (graph.load(record.path) for record in records)

    expected = flat(copy.deepcopy(model).eval()(x))
    torch.testing.assert_close(list(infer(*infer.inputs_from(model, x))), expected)
    torch.manual_seed(1)
    expected = flat(twin(x))
    torch.manual_seed(1)
    found = forward(*forward.inputs_from(model, x))
    torch.testing.assert_close(list(found[: len(expected)]), expected)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())

    roots = [output for output in expected if output.requires_grad]
    seeds = [torch.randn_like(root) for root in roots]
    torch.autograd.backward(roots, seeds)
    named = dict(twin.named_parameters()) | {"argument 0": x}
    sources = [value.source for value in backward.outputs]
    torch.testing.assert_close(
        dict(zip(sources, backward(*found[len(expected) :], *seeds), strict=True)),
        {f"gradient of {name}": t.grad for name, t in named.items() if t.grad is not None},
    )
    count = torchfast.count_flops(model, x, backward=True)
    assert [record.flops for record in records] == [
        count.flops,
        count.flops,
        2 * count.backward_macs,
    ]


def test_the_saved_bytes_are_those_that_autograd_keeps(tmp_path):
    model, x, kept = conv_net(), torch.randn(2, 3, 8, 8), {}
    own = {tensor.data_ptr() for tensor in model.state_dict().values()}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), id):
        model(x)
    records = export_graphs(model, x, directory=tmp_path)
    assert records[1].saved_bytes == sum(t.nbytes for at, t in kept.items() if at not in own)
    assert f"{records[1].saved_bytes:,}" in str(records) and records.to_dict()["infer"]["flops"]


@pytest.mark.slow
def test_files_are_stable_hold_no_weights_and_run_in_another_process(tmp_path):
    paths = [r.path for r in export_graphs(conv_net(), torch.randn(2, 3, 8, 8), directory=tmp_path)]
    for path in paths:
        assert re.fullmatch(
            r"Sequential/(infer|forward|backward)_\w{1,50}_[0-9a-f]{16}\.txt",
            str(path.relative_to(tmp_path)),
        )
    run_python(f"""
        import torch, torchfast
        from torch import nn
        for path in {list(map(str, paths))}:
            graph = torchfast.graph.load(path)
            for value, found in zip(graph.outputs, graph(*graph.example_inputs()), strict=True):
                assert found.shape == value.shape and found.isfinite().all()
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3, bias=False)
        x = torch.ones(2, 3, 8, 8)
        torchfast.export_graphs(nn.Sequential(*layers), x, directory={str(tmp_path)!r})
    """)
    assert set(tmp_path.glob("*/*")) == set(paths)
    export_graphs(conv_net(), torch.randn(3, 3, 8, 8), directory=tmp_path)
    assert len(list(tmp_path.glob("*/*"))) == 6


@pytest.mark.slow
@given(
    name=st.sampled_from(["..", "../x", "/tmp/x", "a\\b", "", "é" * 300])
    | st.text("./\\a\n'", max_size=5)
)
def test_names_stay_text_and_stay_in_the_directory(name, tmp_path):
    model = type(name, (nn.Module,), {"forward": lambda self, x: x * next(self.buffers())})()
    model.register_buffer(key := "b" + name.replace(".", ""), torch.ones(1))
    [record] = export_graphs(model, torch.ones(1), directory=tmp_path)
    assert record.path.resolve().parents[1] == tmp_path
    assert graph.load(record.path).inputs[0].source == key


class Branching(nn.Linear):
    def forward(self, x):
        x = super().forward(x).relu()
        if x.sum() > 0:
            x = nn.functional.dropout(x.sin(), 0.5)
        return x


def test_what_cannot_be_captured_is_named_by_its_line(tmp_path):
    with pytest.raises(ValueError, match=r"test_export\.py:\d+, `if x\.sum\(\) > 0:`.*values"):
        export_graphs(Branching(3, 3), torch.ones(2, 3), directory=tmp_path)
    assert not any(tmp_path.iterdir())


class Calling(nn.Linear):
    def __init__(self, function):
        super().__init__(3, 3)
        self.function = function

    def forward(self, x, **others):
        return self.function(super().forward(x), **others)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y: setattr(y, "data", y.data.sign()) or y, r"assignment to \.data"),
        (
            lambda y: checkpoint(lambda y: nn.functional.dropout(y).sin(), y, use_reentrant=False),
            "random numbers",
        ),
    ],
)
def test_what_a_graph_would_get_wrong_is_refused(function, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export_graphs(Calling(function), torch.ones(2, 3), directory=tmp_path)


def test_an_encoder_with_a_padding_mask_exports(tmp_path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True), 1)
    x, mask = torch.randn(1, 3, 8), {"src_key_padding_mask": torch.tensor([[False, False, True]])}
    infer = graph.load(export_graphs(model, x, mask, directory=tmp_path)[0].path)
    torch.testing.assert_close(infer(*infer.inputs_from(model, x, mask))[0], model(x, **mask))


def test_keywords_keep_their_names_and_caches_their_values(tmp_path):
    table = functools.lru_cache(lambda: torch.arange(3))
    model, (x, a, b) = Calling(lambda y, a, b: y * a + b + table()), torch.randn(3, 2, 3)
    infer = graph.load(export_graphs(model, x, {"a": a, "b": b}, directory=tmp_path)[0].path)
    [found] = infer(*infer.inputs_from(model, x, {"b": b, "a": a}))
    assert found.tolist() == model(x, a=a, b=b).tolist()


@pytest.mark.slow
def test_the_compile_backend_writes_each_subgraph_and_changes_nothing(tmp_path, monkeypatch):
    def run(model, rows):
        torch.manual_seed(0)
        output = model(torch.randn(rows, 3))
        return output, torch.autograd.grad(output.sum(), list(model.parameters()))

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TORCHFAST_SUBGRAPH_DIR", raising=False)
    compiled = torch.compile(model := Branching(3, 3), backend="torchfast_export")
    run(compiled, 4)
    assert not any(tmp_path.iterdir())
    monkeypatch.setenv("TORCHFAST_SUBGRAPH_DIR", "out")
    for rows in (4, 5):  # the second makes the size dynamic
        torch.testing.assert_close(run(compiled, rows), run(model, rows), rtol=0, atol=0)
    graphs = [graph.load(path) for path in tmp_path.glob("out/Branching/*")]
    assert {g.role for g in graphs} == {"infer", "forward", "backward"}
    assert {g.outputs[0].shape for g in graphs if g.role == "forward"} >= {(4, 3), (5, 3)}
    assert any(tmp_path.glob("out/Branching/backward*cos*"))
    assert all(len(g(*g.example_inputs())) == len(g.outputs) for g in graphs)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import os", "only assignments"),
        ("t = open('made', 'w')", "must be an input, output, constant or operator"),
        ("t = aten.relu.default(open('made', 'w'))", "neither a literal"),
        ("t = os.path.exists('made')", "not one of torch's operators"),
        ("t = aten.from_file.default('made', True, 4)", "not an operator that a graph can use"),
        ("t = aten.__class__.__init__()", "not an operator that a graph can use"),
        ("t = aten.relu.default(torch.load)", "not a dtype"),
        ("t = aten.relu.default(", "line 2"),
        ("", "truncated"),
    ],
)
def test_a_file_is_never_run_as_code(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "g.txt").write_text(f"graph(format=1, role='infer')\n{line}\n")
    with pytest.raises(ValueError, match=message):
        graph.load("g.txt")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_opens_also_as_windows_saves_it(tmp_path, version):
    text = (SAVED / f"graph-{version}.txt").read_text()
    (tmp_path / "g.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    weight, bias, x = inputs = (loaded := graph.load(tmp_path / "g.txt")).example_inputs()
    torch.testing.assert_close(loaded(*inputs)[0], (x @ weight.T + bias).relu())
    with pytest.raises(ValueError, match=r"pt_input_2 must be torch\.float32 of \(1, 2\)"):
        loaded(weight, bias, x.double())


def test_the_command_writes_three_graphs(tmp_path, capsys):
    assert main(["graph", "support:conv_net", "--input", "2,3,8,8", "--out", str(tmp_path)]) == 0
    output, paths = capsys.readouterr().out, list(tmp_path.glob("*/*.txt"))
    assert len(paths) == 3 and all(str(path) in output for path in paths)


def test_attention_on_the_meta_device_saves_what_it_does_on_the_cpu(tmp_path):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (nn.TransformerEncoderLayer(16, 2, 16, 0.0) for _ in range(2))

        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(
                self.second, self.first(x), use_reentrant=False
            )

    def saved(device):
        x = torch.zeros(512, 1, 16, device=device)
        return torchfast.export_graphs(Checkpointed().to(device), x, directory=tmp_path)[
            1
        ].saved_bytes

    assert saved("meta") == saved("cpu") < 2 * 512**2 * 4
