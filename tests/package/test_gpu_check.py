"""The steps of `make gpu-check`, with stubs for the commands that need a GPU."""

import importlib.metadata
import importlib.util
import os
import shutil
import sys
import time

import pytest
from support import ROOT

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
            "build; load; tests trainers memcheck memory checks-resume; benchmarks; speed-speed",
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


def test_the_whole_run_keeps_to_its_limit(tmp_path):
    found = verdicts([[job("a", "sleep 30", share=100)], [job("b")]], tmp_path, limit=0.2)
    assert found == {"a": "FAILED: stopped after 0 s", "b": "FAILED: no time was left"}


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
