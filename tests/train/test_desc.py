import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchfast.train import TrainerDesc


@given(text=st.text(min_size=1), suffix=st.sampled_from([".toml", ".json"]))
def test_a_description_round_trips_whatever_its_text(tmp_path, text, suffix):
    desc = TrainerDesc(
        trainer="sharded_tables",
        fetch={text: text, "loss": "a.b"},
        ema={"decay": 1e-7},
        dump={"directory": text, "fields": [text], "decimals": 0, "converter": ["a b", text]},
        copy={"sources": ["a"], "destinations": ["b"]},
    )
    desc.to_file(path := tmp_path / f"desc{suffix}")
    assert TrainerDesc.from_file(path) == desc and 'trainer = "sharded_tables"' in str(desc)


def test_paddles_names_are_aliases():
    names = "Multi", "DistMulti", "Pipeline", "PSGPU", "HeterXpu", "HeterPipeline"
    assert " ".join(TrainerDesc(trainer=f"{name}Trainer").trainer for name in names) == (
        "hogwild data_parallel pipeline sharded_tables host_tables host_pipeline"
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"worker": 2}, "did you mean 'workers'"),
        ({"ema": {"decai": 1}}, "did you mean 'decay'"),
        ({"ema": {"decay": 2}}, "between 0 and 1"),
        ({"trainer": "pipline"}, "did you mean 'pipeline'"),
        ({"microbatches": 2}, "data_parallel cannot honour microbatches"),
        ({"trainer": "hogwild", "device": "cuda"}, "hogwild cannot honour device"),
        ({"trainer": "pipeline", "counters": {"tables": ["a"]}}, "cannot honour counters"),
        ({"trainer": "host_pipeline", "devices": ["cuda:0", "cpu"]}, "cpu first"),
        ({"infer": True, "ema": {}}, "no meaning with infer"),
        ({"resume": True}, "need a checkpoint_dir"),
        ({"workers": 0}, "greater than 0"),
        ({"check_nan": "loss"}, "must be a list"),
        ({"copy": {"sources": ["a", "b"], "destinations": ["c"]}}, "2 sources for 1 destinations"),
        ({"dump": {"directory": "a", "fields": ["b"], "tag": "../c"}}, "the tag"),
        ({"dump": {"directory": "a", "fields": ["b"], "converter": "gzip -9"}}, "must be a list"),
        ({"trainer": "sharded_tables", "compile": True}, "cannot honour compile"),
        ({"infer": True, "accumulate": 2}, "no meaning with infer"),
        ({"max_grad_norm": 0}, "greater than 0"),
        ({"precision": "fp16", "check_nan": ["0.weight.grad"]}, "no gradients with fp16"),
        ({"format": 2}, "upgrade"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TrainerDesc.from_dict(settings)


def read(folder, name, text):
    (folder / name).write_text(text)
    return TrainerDesc.from_file(folder / name)


def test_yaml_is_read_as_version_1_2(tmp_path):
    pytest.importorskip("ruamel.yaml")
    text = """
    epochs: 010
    device: 0
    workers:
    progress: no
    ema: {tau: 2e3}
    check_nan: &names [no, loss]
    dump: {directory: on, fields: *names}
    """
    dump, names = {"directory": "on", "fields": ["no", "loss"]}, ["no", "loss"]
    assert read(tmp_path, "a.yaml", text) == TrainerDesc(
        epochs=10, device="0", progress=False, ema={"tau": 2000}, check_nan=names, dump=dump
    )
    assert read(tmp_path, "a.yaml", "epochs: 2e3\ncheckpoint_dir: 2024-01-01") == TrainerDesc(
        epochs=2000, checkpoint_dir="2024-01-01"
    )
    assert read(tmp_path, "a.yaml", "ema: null").ema is None
    assert read(tmp_path, "a.yaml", "ema: {}").ema == read(tmp_path, "a.toml", "[ema]").ema


def doubling(form):
    lines = [f"a{n + 1}: &a{n + 1} {form.replace('X', f'*a{n}')}" for n in range(40)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


BAD_FILES = [
    ("a.yaml", "ema: {decay: 0.9}\nema: {tau: 5}", "duplicate key"),
    ("a.yaml", "ema:\n  # decay: 0.9\n", r"write `ema: \{\}`"),
    ("a.yaml", doubling("[X, X]"), "aliases expanded"),
    ("a.yaml", doubling("{<<: [X, X]}"), "aliases expanded"),
    ("a.yaml", "epochs: &a [*a]", "aliases expanded"),
    ("a.yaml", "[" * 100_000, "32 levels"),
    ("a.yaml", "\n" * 200_000, "128 KiB"),
    ("a.toml", "a." * 100_000 + "a = 1", "32 parts"),
    ("a.toml", "[" + '"a" . ' * 100_000 + "a]", "32 parts"),
    ("a.toml", "a.b.c = 1\n" * 20_000, "30,000 of the characters"),
    ("a.json", "[" + "1," * 400_000 + "1]", "expected the keys"),
    ("a.json", '{"' + "k" * 900_000 + '": 1}', "is not a valid key"),
]


@pytest.mark.parametrize(("name", "text", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_gets_a_short_refusal(tmp_path, name, text, message):
    pytest.importorskip("ruamel.yaml")
    with pytest.raises(ValueError, match=message) as refusal:
        read(tmp_path, name, text)
    assert name in str(refusal.value) and len(str(refusal.value)) < 1000
