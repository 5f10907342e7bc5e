"""The steps of `make gpu-check`, with stubs for the commands that need a GPU."""

import importlib.metadata
import importlib.util
import os
import shutil
import sys
import time
import weakref
from dataclasses import replace

import pytest
import torch
from allocator import steady_peak
from support import ROOT, in_ranks, on_gloo_and_nccl
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("pybind11")
spec = importlib.util.spec_from_file_location("gpu_check", ROOT / "scripts/gpu_check.py")
gpu_check = importlib.util.module_from_spec(spec)
spec.loader.exec_module(gpu_check)


def job(step, script="true", share=1):
    return gpu_check.Job(step, [["sh", "-c", script]], share)


def verdicts(stages, folder, limit=30):
    return {result.name: result.verdict for result in gpu_check.run(stages, folder, limit)}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (
            gpu_check.STEPS,
            "build; load; tests trainers ranks memcheck memory checks-resume; "
            "benchmarks; speed-speed",
        ),
        (["memcheck"], "build; load; memcheck"),
        (["benchmarks", "checks"], "build; load; checks-resume; benchmarks"),
        (["build"], "build"),
    ],
)
def test_what_measures_time_runs_alone_and_after_the_build(tmp_path, steps, expected):
    (tmp_path / "speed.py").touch()
    (tmp_path / "resume.py").touch()
    stages = gpu_check.plan(list(steps), tmp_path, tmp_path)
    assert "; ".join(" ".join(each.name for each in stage) for stage in stages) == expected


def test_the_jobs_of_a_stage_overlap_and_stages_do_not(tmp_path):
    def meeting(own, other):
        wait = f"until [ -e {other} ]; do sleep 0.01; done"
        return job(own, f"cd {tmp_path}; touch {own}; {wait}; sleep 0.2; touch {own}-done")

    after = job("c", f"cd {tmp_path}; test -e a-done && test -e b-done")
    found = verdicts([[meeting("a", "b"), meeting("b", "a")], [after]], tmp_path)
    assert found == {"a": "passed", "b": "passed", "c": "passed"}


def test_only_a_failed_prerequisite_ends_the_run(tmp_path):
    assert verdicts([[job("load", "false")], [job("tests")]], tmp_path) == {"load": "FAILED"}
    found = verdicts([[job("tests", "echo why; false")], [job("benchmarks")]], tmp_path)
    assert found == {"tests": "FAILED", "benchmarks": "passed"}
    assert (tmp_path / "tests.log").read_text() == "why\n"


def test_a_late_job_is_stopped_with_its_children(tmp_path):
    late = job("a", f"(sleep 1; touch {tmp_path}/survived) & wait", share=0.01)
    found = verdicts([[late], [job("b")]], tmp_path)
    assert found["a"].startswith("FAILED: stopped") and found["b"] == "passed"
    time.sleep(1)
    assert not (tmp_path / "survived").exists()


def test_a_late_job_may_report_before_it_is_stopped(tmp_path):
    late = job("a", "trap 'echo so far; exit' INT; sleep 30", share=0.01)
    assert verdicts([[late]], tmp_path)["a"].startswith("FAILED: stopped")
    assert "so far" in (tmp_path / "a.log").read_text()


def test_the_whole_run_keeps_to_its_limit(tmp_path):
    found = verdicts([[job("a", "sleep 30", share=100)], [job("b")]], tmp_path, limit=0.2)
    assert found == {"a": "FAILED: stopped after 0 s", "b": "FAILED: no time was left"}


def test_the_nccl_tests_are_selected_and_their_skip_is_reported(tmp_path, monkeypatch):
    ranks = gpu_check.ranks()
    assert on_gloo_and_nccl.kwargs["ids"][1] in ranks.commands[0]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(pytest.skip.Exception) as skip:
        in_ranks(2, print, device_type="cuda")
    for script, expected in {
        "echo 3 passed": "passed",
        f"echo {skip.value}": "skipped: needs 2 GPUs",
        f"echo {skip.value}; false": "FAILED",
    }.items():
        stub = replace(ranks, commands=[["sh", "-c", script]])
        assert verdicts([[stub]], tmp_path) == {"ranks": expected}


class FakeAllocator(TorchDispatchMode):
    """Counts only the workspaces that cuBLAS and cuDNN would take, and what `add` is told."""

    def __init__(self):
        super().__init__()
        self.current, self.peak, self.workspaces = 0, 0, set()

    def add(self, *changes):
        for size in changes:
            self.current += size
            self.peak = max(self.peak, self.current)

    def stats(self, device):
        return {"requested_bytes.all.current": self.current, "requested_bytes.all.peak": self.peak}

    def reset(self, device):
        self.peak = self.current

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "convolution" in func.name():
            self.add(1000, -1000)
        elif func.name().endswith("mm") and func not in self.workspaces:
            self.workspaces.add(func)
            self.add(1000)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("peak_at", ["start", "middle", "end"])
def test_the_peak_on_cuda_leaves_out_the_workspaces_of_libraries(monkeypatch, peak_at):
    allocator = FakeAllocator()
    monkeypatch.setattr(torch.cuda, "memory_stats", allocator.stats)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", allocator.reset)

    def temporary(place):
        allocator.add(*(7, -7) if place == peak_at else ())

    def make_step():
        model = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.Linear(3, 3))
        allocator.add(20)
        weakref.finalize(model, allocator.add, -20)

        def step():
            temporary("start")
            loss = model(torch.ones(1, 2, 3)).sum()
            temporary("middle")
            loss.backward()
            temporary("end")

        return step

    with allocator:
        assert steady_peak(make_step, "cuda") == 27


ABSENT = "ModuleNotFoundError: No module named 'timm'\n"


@pytest.mark.parametrize(
    ("status", "output", "expected"),
    [
        (0, "PASS a\n", "passed"),
        (0, "PASS a\nFAIL b\n", "FAILED"),
        (1, "", "FAILED"),
        (1, f"Traceback\n{ABSENT}", "skipped what needs timm"),
        (1, f"{ABSENT}AssertionError\n", "FAILED"),
        (1, f"--- a (1)\n{ABSENT}1/2 hold\n", "skipped what needs timm"),
        (1, f"--- a (1)\n{ABSENT}--- b (1)\nAssertionError\n", "FAILED"),
        (139, f"FAIL {ABSENT}", "FAILED"),
        (1, ABSENT.replace("timm", "torchfast"), "FAILED"),
        (1, ABSENT.replace("timm", "torchfast.gone"), "FAILED"),
    ],
)
def test_a_script_is_judged_by_what_it_prints(status, output, expected):
    assert gpu_check.judge_script(status, output) == expected


def test_the_compile_backend_is_found_without_an_installation(tmp_path):
    gpu_check.write_metadata(tmp_path)
    [package] = importlib.metadata.distributions(path=[str(tmp_path)])
    [backend] = package.entry_points.select(group="torch_dynamo_backends")
    assert (backend.name, backend.value) == ("torchfast_export", "torchfast.graph.export:backend")


def test_a_run_ends_in_one_table_and_a_status(tmp_path, monkeypatch, capsys):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra/bad.py").write_text("print('FAIL')")
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"], "GPU_CHECKS": "extra"})
    monkeypatch.setattr(sys, "path", list(sys.path))
    stubs = {"build": lambda: job("build"), "load": lambda: job("load")}
    for name, value in (stubs | {"ROOT": tmp_path, "NEEDED": "pytest"}).items():
        monkeypatch.setattr(gpu_check, name, value)
    assert gpu_check.main(["checks,speed"]) == 1
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[0], row[-1].strip("| ").split(":")[0]) for row in rows] == [
        ("build", "passed"),
        ("load", "passed"),
        ("checks-bad", "FAILED"),
        ("speed", "skipped"),
    ]
    assert gpu_check.main(["load"]) == 0
    with pytest.raises(SystemExit, match="no step 'test'"):
        gpu_check.main(["test"])
