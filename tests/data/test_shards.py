"""These need mosaicml-streaming, whose pins ask for an environment of its own: .ci/streaming."""

import subprocess

import pictures
import pytest
import torch
from PIL import Image
from support import TORCHRUN

from torchfast.cli import main
from torchfast.data import ADE20kConfig

streaming = pytest.importorskip("streaming")
SMALL = {"base_size": 32, "final_size": 32}


@pytest.fixture
def root(tmp_path):
    for split in ("train", "val", "test"):
        pictures.write(tmp_path / "files", split, 7)
    pictures.pair()[0].convert("L").save(tmp_path / "files/images/train/02.jpg")
    assert (
        main(["data", "convert", f"{tmp_path}/files", f"{tmp_path}/remote", "--shard-mib", "0.004"])
        == 0
    )
    return tmp_path


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_shards_give_the_batches_of_the_files(root, split):
    assert len(list(root.glob(f"remote/{split}/*.mds"))) > 1
    config = ADE20kConfig(remote=root / "remote", local=root / "cache", split=split, **SMALL)
    loaders = [config.loader(2, workers) for workers in (2, 0)]
    files = ADE20kConfig(datadir=root / "files", split=split, **SMALL).loader(2)
    for expected in (list(files), list(files)):
        for loader in loaders:
            torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


def test_a_cache_of_other_shards_is_refused(root):
    ADE20kConfig(remote=root / "remote", local=root / "cache").loader(1)
    assert main(["data", "convert", f"{root}/files", f"{root}/other"]) == 0
    with pytest.raises(ValueError, match="caches other shards"):
        ADE20kConfig(remote=root / "other", local=root / "cache").loader(1)


def test_the_library_reads_what_convert_wrote(root):
    sample = streaming.StreamingDataset(local=f"{root}/remote", split="val", batch_size=1)[3]
    assert (sample["uid"], sample["x"].format, sample["y"].getpixel((0, 0))) == (b"03", "JPEG", 4)


def test_validation_sees_each_sample_once_under_torchrun(root):
    (root / "run.py").write_text(f"""if True:
        import torch.distributed as dist, torchfast
        dist.init_process_group("gloo")
        config = torchfast.data.ADE20kConfig(remote="remote", local="cache", split="val", **{SMALL})
        seen = [int(mask[0, 0]) for _, masks in config.loader(2, 1) for mask in masks]
        assert sorted(sum(torchfast._ranks.gather(seen), [])) == list(range(7))
        dist.destroy_process_group()
    """)
    done = subprocess.run(
        [*TORCHRUN, "run.py"], cwd=root, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr


def test_a_failed_conversion_leaves_nothing_and_overwrites_nothing(root, capsys):
    Image.new("L", (9, 9)).save(root / "files/annotations/train/05.png")
    assert main(["data", "convert", f"{root}/files", f"{root}/other"]) == 1
    assert "05.png" in capsys.readouterr().err and not any((root / "other").iterdir())
    assert main(["data", "convert", f"{root}/files", f"{root}/remote"]) == 1
    assert "exists" in capsys.readouterr().err
    with pytest.raises(FileNotFoundError, match="torchfast data convert"):
        ADE20kConfig(remote=root / "other", local=root / "cache").loader(1)
