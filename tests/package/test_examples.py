import re
import subprocess
import sys

import pictures
import pytest
import torch
from support import ROOT, TORCHRUN, run_python

SEGMENTATION = [
    ROOT / "examples/segmentation.py",
    "--size=16",
    "--batch-size=16",
    "--steps=150",
    "--save-every=30",
]


@pytest.mark.slow
def test_the_digits_example_learns_and_folds():
    pytest.importorskip("sklearn")
    output = run_python(f"""
        import runpy, sys
        sys.argv = ["digits.py", "--epochs", "3"]
        runpy.run_path({str(ROOT / "examples/digits.py")!r}, run_name="__main__")
    """)
    raw, averaged, folded = map(float, re.findall(r"accuracy, \w+\D+([\d.]+)%", output))
    assert min(raw, averaged) > 85 and folded == averaged


def test_the_demo_prints_one_table_with_the_memory_that_is_saved():
    output = run_python(f"""
        import runpy, sys
        sys.argv = ["gains.py", "--width", "32", "--rounds", "1"]
        runpy.run_path({str(ROOT / "examples/gains.py")!r}, run_name="__main__")
    """)

    def figures(title):
        line = next(line for line in output.splitlines() if title in line)
        return [float(each) for each in re.findall(r"\d+\.\d+", line)]

    assert figures("bytes/weight") == pytest.approx([20, 10, 2], rel=0.05)
    assert figures("MiB")[2] > 1.5


@pytest.mark.slow
def test_the_language_model_learns_with_muon():
    output = run_python(f"""
        import runpy, sys
        sys.argv = ["pretrain.py", "--steps", "30"]
        runpy.run_path({str(ROOT / "examples/pretrain.py")!r}, run_name="__main__")
    """)
    assert float(re.search(r"of the average ([\d.]+)", output)[1]) < 3.2  # guessing gives 5.5


def output_of(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_segmentation_learns_and_survives_a_kill(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, *SEGMENTATION]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    output = output_of(command, tmp_path)
    assert "resuming after step" in output
    raw, averaged, folded = map(float, re.findall(r"mIoU, \w+: ([\d.]+)%", output))
    assert min(raw, averaged) > 2 and folded == pytest.approx(averaged, abs=0.02)  # chance is 0.3
    output_of([*command, "--checkpoint=whole.pt"], tmp_path)
    resumed, whole = (
        torch.load(tmp_path / name)["states"] for name in ("segmentation.pt", "whole.pt")
    )
    torch.testing.assert_close(resumed["ema"]["averages"], whole["ema"]["averages"], rtol=0, atol=0)


@pytest.mark.slow
def test_segmentation_runs_on_files_under_torchrun(tmp_path):
    for split in ("train", "val"):
        pictures.write(tmp_path, split, 5)
    output = output_of(
        [*TORCHRUN, *SEGMENTATION, "--datadir=.", "--batch-size=2", "--steps=30"], tmp_path
    )
    assert output.count("mIoU") == 3 and "GFLOPs" in output
