"""These need mosaicml-streaming, whose pins ask for an environment of its own: .ci/streaming."""

import contextlib
import shutil
import subprocess
import sys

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
        assert sorted(sum(torchfast.common._ranks.gather(seen), [])) == list(range(7))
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


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def arguments(root, out="again"):
    return ["data", "convert", f"{root}/files", f"{root}/{out}", "--shard-mib", "0.004"]


@contextlib.contextmanager
def stopped_conversion(root, split, index):
    """A real process that waits before one sample, and gets SIGKILL when the block ends."""
    code = f"""if True:
        import sys
        from torchfast.cli import main
        from torchfast.data.folder import Folder
        read = Folder.__getitem__
        def read_or_wait(self, index):
            if (self.images[0].parent.name, index) == {(split, index)}:
                print("waiting", flush=True)
                sys.stdin.read()
            return read(self, index)
        Folder.__getitem__ = read_or_wait
        main({arguments(root)})
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as process:
        try:
            assert "waiting\n" in process.stdout
            yield
        finally:
            process.kill()


@pytest.mark.slow
def test_a_killed_conversion_goes_on_from_its_last_shard(root, capsys):
    with stopped_conversion(root, "val", 6):
        assert main(arguments(root)) == 1
        assert "another process is writing" in capsys.readouterr().err
        assert main([*arguments(root), "--split", "test"]) == 0  # and it spares the running draft
    assert not (root / "again/val").exists()
    kept = {path.name: path.stat().st_mtime_ns for path in root.glob("again/.partial-val/*/*.mds")}
    assert main(arguments(root)) == 0
    assert kept and all((root / "again/val" / n).stat().st_mtime_ns == kept[n] for n in kept)
    assert contents(root / "again") == contents(root / "remote")


@pytest.mark.slow
def test_a_draft_is_not_trusted_further_than_it_is_whole_and_current(root):
    with stopped_conversion(root, "train", 6):
        pass
    shutil.copytree(root / "again", root / "changed")
    max(root.glob("again/.partial-train/shards/*.mds")).write_bytes(b"cut")
    assert main(arguments(root)) == 0
    assert contents(root / "again") == contents(root / "remote")
    pictures.pair(99)[0].save(root / "files/images/train/00.jpg")
    assert main(arguments(root, "changed")) == main(arguments(root, "fresh")) == 0
    assert contents(root / "changed") == contents(root / "fresh")


def test_a_finished_conversion_is_kept_and_abandoned_drafts_go(root, capsys):
    (root / "remote/.partial-mine").mkdir()
    (root / "remote/.partial-mine/notes").write_text("mine")
    before = contents(root / "remote")
    for name in (".partial-test", ".partial-x1_y2z3w"):
        (root / "remote" / name / "shards").mkdir(parents=True)
    assert main(arguments(root, "remote")) == 0
    assert capsys.readouterr().out.count("7 of them from an earlier run") == 3
    assert contents(root / "remote") == before


@pytest.mark.parametrize("lost", ["source.sha256", "index.json", "shard.00001.mds"])
def test_an_incomplete_split_is_refused_before_anything_is_written(root, capsys, lost):
    shutil.rmtree(root / "remote/train")
    (root / "remote/val" / lost).unlink()
    before = contents(root / "remote")
    assert main(arguments(root, "remote")) == 1
    assert "val exists" in capsys.readouterr().err and contents(root / "remote") == before


@pytest.mark.parametrize("option", [["--shard-mib", "1"], ["--mask-orientation", "stored"]])
def test_a_split_from_other_options_is_refused(root, capsys, option):
    assert main([*arguments(root, "remote"), *option]) == 1
    assert "train exists" in capsys.readouterr().err
