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
        ({"format": 2}, "upgrade"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TrainerDesc.from_dict(settings)
