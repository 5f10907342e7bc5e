"""Times the fused step of another build beside this one's, such as clang's beside gcc's.

    python benchmarks/builds.py FOLDER

FOLDER holds the other `torchfast` package. Each build has a process, and they take turns. It fails
if the other build is more than 10% slower.
"""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from pathlib import Path

ROUNDS, LIMIT = 60, 1.1
STEPS = [
    ("AdamW", "float32", None),
    ("SGD", "float32", None),
    ("Lion", "float32", None),
    ("AdamW", "bfloat16", "bfloat16"),
    ("AdamW", "bfloat16", "packed"),
]


def use_package_in(folder):
    sys.path.insert(0, str(folder))
    import torchfast

    assert Path(torchfast.__file__).is_relative_to(folder), f"{folder} holds no torchfast"


@lru_cache(1)
def step_of(kind, dtype, moments):
    import torch
    from steps import our_step, with_gradients
    from workloads import build

    model = with_gradients(build("ResNet-50").to(getattr(torch, dtype)))
    return our_step(model, kind, **({"moments": moments} if moments else {}))


def seconds_of(case):
    import torchfast

    step = step_of(*case)
    with torchfast.use_backend("native"):
        start = time.perf_counter()
        step()
        seconds = time.perf_counter() - start
    time.sleep(0.03)  # until this process's threads have stopped spinning
    return seconds


def main():
    folders = Path(__file__).resolve().parents[1], Path(sys.argv[1]).resolve()
    context, has_failed = multiprocessing.get_context("spawn"), False
    builds = [ProcessPoolExecutor(1, context, use_package_in, (each,)) for each in folders]
    print("| Step with an EMA, ResNet-50 | This build, ms | The other, ms | Ratio |")
    print("| --- | ---: | ---: | ---: |")
    for case in STEPS:
        rounds = [[b.submit(seconds_of, case).result() for b in builds] for _ in range(ROUNDS)]
        this, other = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        name = ", ".join(filter(None, case))
        print(f"| {name} | {this:.1f} | {other:.1f} | {other / this:.2f} |", flush=True)
        has_failed |= other > LIMIT * this
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
