"""Builds in place without a network, then runs all that needs a GPU, and prints one table.

The arguments name the steps to run; the default is all. `build` and `load` precede any other.

    TIME_LIMIT   seconds for the whole run, of which each step may take a share (360)
    OUT          where the logs go (build/gpu)
    GPU_CHECKS   a folder of further scripts, run if it is there (../shared/gpu/checks)
"""

import importlib.util
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parents[1]
DEPENDENCIES = ROOT / "build/gpu-deps"
NEEDED = "pytest xdist pytest_benchmark hypothesis rich cloudpickle torchvision pybind11"
PREREQUISITES = "build", "load"  # each may take all the time, since nothing runs without them
STEPS = *PREREQUISITES, "tests", "trainers", "ranks", "memcheck", "checks", "memory"
STEPS += "benchmarks", "speed"
HEADER = "| Work | ms | GB/s | Baseline | Baseline ms | Speed-up | Target |"
ALIGNMENT = "| --- | ---: | ---: | --- | ---: | ---: | --- |"
JOBS_AT_ONCE = 8
SECONDS_TO_REPORT = 10  # for a job that has run out of time
# The trainers have a step of their own, and the three other folders use no GPU.
TESTS = "tests", *(f"--ignore=tests/{name}" for name in ("train", "data", "native", "package"))


@dataclass(frozen=True)
class Job:
    """One row of the table: a step, or one script of a step."""

    step: str
    commands: list[list[str]]  # run in turn, until one fails
    share: float  # of the time limit
    environment: dict[str, str] = field(default_factory=dict)
    script: str = ""
    skip_reason: str = ""  # if the log has it, a job that did not fail counts as skipped

    @property
    def name(self) -> str:
        return f"{self.step}-{self.script}" if self.script else self.step


@dataclass(frozen=True)
class Result:
    name: str
    seconds: float
    verdict: str  # begins with passed, skipped or FAILED

    @property
    def failed(self) -> bool:
        return self.verdict.startswith("FAILED")


def python(*arguments: object) -> list[str]:
    return [sys.executable, *map(str, arguments)]


def pytest(*arguments: object) -> list[str]:
    return python("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments)


def build() -> Job:
    folder = "build/gpu-cmake"
    configure = ["cmake", "-S", ".", "-B", folder, "-G", "Ninja", "-DTORCHFAST_CUDA=ON"]
    pybind11 = importlib.import_module("pybind11").get_cmake_dir()
    configure += [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11}"]
    # Overwriting a module would crash another run that has it loaded.
    place = ["sh", "-c", f"cmake -E copy_if_different {folder}/_c*.so torchfast/ops"]
    return Job("build", [configure, ["cmake", "--build", folder], place], 1)


def load() -> Job:
    """Fails where there is no GPU, so that skipped tests are never read as passed ones."""
    native = python("-c", "import torchfast as t\nwith t.use_backend('native'): t.backend('cuda')")
    return Job("load", [python("-m", "torchfast", "info"), native], 1)


def tests() -> Job:
    """Chosen by what is left out, so that a new folder, or a GPU test of any name, is in."""
    chosen = "not (native-cpu or torch-cpu or emulated or cpu-gloo or cuda-nccl)"
    return Job("tests", [pytest(*TESTS, "-n", 6, "-m", "not slow", "-k", chosen)], 0.6)


def trainers() -> Job:
    return Job("trainers", [pytest("tests/train", "-n", 2, "-m", "not slow")], 0.6)


def ranks() -> Job:
    """The tests that take `support.on_gloo_and_nccl`, on two NCCL ranks."""
    chosen = "-m", "not slow", "-k", "cuda-nccl"
    command = pytest("tests/optim", "tests/ema", "-n", 3, "-rfEs", *chosen)
    return Job("ranks", [command], 0.6, {"NCCL_DEBUG": "WARN"}, skip_reason="needs 2 GPUs")


def memcheck() -> Job:
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]
    sanitizer += ["--target-processes", "all", "--kernel-name", "kns=torchfast"]
    chosen = "native-cuda and (all_dtype or any_layout or any_shape or middle_of or broadcast"
    chosen += " or adds_up)"
    command = pytest(*TESTS, "-n", 3, "--hypothesis-profile", "brief", "-k", chosen)
    # Without torch's caching allocator, an access past a tensor is an access past an allocation.
    return Job("memcheck", [sanitizer + command], 0.6, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def memory() -> Job:
    """`count_memory` beside the CUDA allocator's peak. Models of missing libraries are left out."""
    return Job("memory", [[*python(ROOT / "benchmarks/memory_models.py"), "--device=cuda"]], 0.6)


def benchmarks(results: Path) -> Job:
    command = pytest("benchmarks/test_cuda.py", "-k", "cuda", "--benchmark-json", results)
    return Job("benchmarks", [command], 0.3)


def plan(steps: list[str], out: Path, checks: Path) -> list[list[Job]]:
    """Stages that run in turn, each of jobs that run at once. What measures time runs alone."""
    scripts = sorted(checks.glob("*.py"))
    timed = [path for path in scripts if path.stem.startswith("speed")]
    others = [Job("checks", [python(p)], 0.6, script=p.stem) for p in scripts if p not in timed]
    stages = [
        [build()],
        [load()],
        [tests(), trainers(), ranks(), memcheck(), memory(), *others],
        [benchmarks(out / "benchmarks.json")],
        *([Job("speed", [python(path)], 0.3, script=path.stem)] for path in timed),
    ]
    wanted = {"build"} if steps == ["build"] else {*PREREQUISITES, *steps}
    stages = [[job for job in stage if job.step in wanted] for stage in stages]
    return [stage for stage in stages if stage]


def write_metadata(site: Path) -> None:
    """What an installation adds to the source: the entry points, by which torch finds a backend."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    folder = site / "torchfast-0.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: torchfast\nVersion: 0\n")
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines) + "\n")


def judge_script(status: int, output: str) -> str:
    """A script may report a case as failed, by a line that starts with FAIL or ---, and exit 0."""
    failures = re.split(r"^(?:FAIL|--- )", output, flags=re.MULTILINE)[1:]
    if status and not failures:
        failures = [output.strip().rpartition("\n")[2]]
    # Only a whole package can be absent. A missing part of one, or torchfast itself, is a fault.
    absent = [re.search(r"No module named '(?!torchfast')(\w+)'", text) for text in failures]
    if status not in (0, 1) or not all(absent):
        return "FAILED"
    names = ", ".join(sorted({found[1] for found in absent if found}))
    return f"skipped what needs {names}" if names else "passed"


class Running:
    """A job's processes, in a group of their own so that all of them can be ended."""

    def __init__(self, job: Job, out: Path, seconds: float, environment: dict[str, str]) -> None:
        self._job, self._log = job, out / f"{job.name}.log"
        self._start, self._seconds = time.monotonic(), seconds
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                " && ".join(map(shlex.join, job.commands)),
                shell=True,
                cwd=ROOT,
                env=os.environ | environment | job.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def result(self) -> Result | None:
        """None while the job runs within its limit."""
        status, seconds = self._process.poll(), time.monotonic() - self._start
        if status is None and seconds < self._seconds:
            return None
        if status is None:  # pytest explains its failures only at the end, or when interrupted
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self._process.pid, signal.SIGINT)
                self._process.wait(SECONDS_TO_REPORT)
        self.end()
        output = self._log.read_text(errors="replace")
        if status is None:
            verdict = f"FAILED: stopped after {self._seconds:.0f} s"
        elif self._job.script:
            verdict = judge_script(status, output)
        elif status:
            verdict = "FAILED"
        else:
            reason = self._job.skip_reason
            verdict = f"skipped: {reason}" if reason and reason in output else "passed"
        result = Result(self._job.name, seconds, verdict)
        tail = output.splitlines()[-30:] if result.failed else []
        print(f"{result.name}: {verdict}", *tail, sep="\n    ", file=sys.stderr, flush=True)
        return result

    def end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def run_stage(jobs: list[Job], out: Path, limit: float, deadline: float) -> list[Result]:
    # Each process would otherwise start a thread for every core.
    environment = {"OMP_NUM_THREADS": "2"} if len(jobs) > 1 else {}
    waiting = list(jobs)
    running: list[Running] = []
    results: dict[str, Result] = {}
    try:
        while waiting or running:
            while waiting and len(running) < JOBS_AT_ONCE:
                job, left = waiting.pop(0), deadline - time.monotonic()
                if left > 0:
                    running.append(Running(job, out, min(job.share * limit, left), environment))
                else:
                    results[job.name] = Result(job.name, 0, "FAILED: no time was left")
            time.sleep(0.05)
            for each in list(running):
                if result := each.result():
                    results[result.name] = result
                    running.remove(each)
    finally:
        for each in running:
            each.end()
    return [results[job.name] for job in jobs]


def run(stages: list[list[Job]], out: Path, limit: float) -> list[Result]:
    deadline = time.monotonic() + limit
    results: list[Result] = []
    for stage in stages:
        results += run_stage(stage, out, limit, deadline)
        if any(result.failed and result.name in PREREQUISITES for result in results):
            break
    return results


def print_table(results: list[Result], out: Path) -> None:
    """The benchmarks' table, if they ran, continued by a row for each job."""
    if any(result.name == "benchmarks" and not result.failed for result in results):
        subprocess.run(python(ROOT / "benchmarks/report.py", out / "benchmarks.json"), check=False)
    else:
        print(HEADER, ALIGNMENT, sep="\n")
    for result in results:
        print(f"| {result.name} | {1000 * result.seconds:.0f} | | | | | {result.verdict} |")


def main(arguments: list[str]) -> int:
    steps = " ".join(arguments).replace(",", " ").split() or list(STEPS)
    if unknown := [step for step in steps if step not in STEPS]:
        sys.exit(f"There is no step {unknown[0]!r}. The steps are: {', '.join(STEPS)}.")
    sys.path.insert(0, str(DEPENDENCIES))
    if missing := [name for name in NEEDED.split() if not importlib.util.find_spec(name)]:
        sys.exit(
            f"These modules are missing: {', '.join(missing)}. Install them, or run "
            "'make gpu-deps' elsewhere and bring build/gpu-deps."
        )

    out = ROOT / (os.environ.get("OUT") or "build/gpu")
    checks = ROOT / (os.environ.get("GPU_CHECKS") or "../shared/gpu/checks")
    site = ROOT / "build/gpu-site"
    out.mkdir(parents=True, exist_ok=True)
    write_metadata(site)
    path = [ROOT, site, DEPENDENCIES, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(entry) for entry in path if entry)
    os.environ["PYTHONUNBUFFERED"] = "1"  # so that the log of a stopped job shows how far it came

    stages = plan(steps, out, checks)
    results = run(stages, out, float(os.environ.get("TIME_LIMIT") or 360))
    planned = {job.step for stage in stages for job in stage}
    results += [Result(s, 0, f"skipped: no script in {checks}") for s in steps if s not in planned]
    print_table(results, out)
    return int(any(result.failed for result in results))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the jobs are ended too
    sys.exit(main(sys.argv[1:]))
