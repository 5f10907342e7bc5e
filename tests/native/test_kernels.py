import re
import shutil
import subprocess
from collections import Counter
from operator import le

import emulation
import machine_code
import pytest
from support import ROOT

from torchfast.ops import backends

pytestmark = pytest.mark.slow

# The kernels that must move 16 bytes at a time, by a part of their names, and whether they store.
WIDE_KERNELS = {
    "ema": {"::Update<": True, "::Scan<": False},
    "ema_lists": {"UpdatePairs": True},
    "optim": {"::Pass<": True, "SumSquares<float": False, "SumSquares<double": False},
}


def test_all_kernels_match_double_under_the_sanitizers():
    done = subprocess.run([emulation.build("kernels") / "kernels"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    names = [*backends.load_cpu().module.available_isas(), "interleaved", "cuda"]
    assert done.stdout.splitlines() == [f"{name} passed" for name in names]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("op", ["batch_norm", "ema", "ema_lists", "fold", "optim", "rnn"])
def test_the_cuda_kernels_have_no_spills_and_no_split_access(architecture, op):
    pytest.importorskip("triton")  # it brings nvdisasm
    kernels = machine_code.compile_kernels(op, architecture)
    assert [name for name, kernel in kernels.items() if kernel.local_bytes] == []
    counts = {name: accesses_of_the_aligned_path(kernel) for name, kernel in kernels.items()}
    assert [name for name, c in counts.items() if c["split"]] == []
    # A thread compares one float64, to learn whether the EMA is active.
    steps = [n for n in counts if "ElementStep<" in n and "ElementStep<double" not in n]
    assert [name for name in steps if counts[name]["float64"] > 1] == []
    for name, stores in WIDE_KERNELS.get(op, {}).items():
        found = {kernel: c for kernel, c in counts.items() if name in kernel}
        assert found and all(c["LD"] and bool(c["ST"]) == stores for c in found.values())
        # In the kernel for single bytes, ptxas repeats the one store in many branches.
        assert all(
            c["LD"] >= c["ST"] for kernel, c in found.items() if "<unsigned char" not in kernel
        )
    if (op, architecture) == ("optim", "sm_90"):
        costs = machine_code.adam_costs(kernels)
        assert ("bfloat16", "bfloat16", "packed") in costs
        for (weights, _, moments), cost in costs.items():
            assert all(map(le, cost, machine_code.limits(weights, moments))), (
                weights,
                moments,
                cost,
            )


def accesses_of_the_aligned_path(kernel):
    """The numbers of 16-byte loads and stores, and of narrower instructions that came from those of
    Pack. The PTX does not tell, as ptxas may split them too. It also counts the float64
    instructions, but for those that blend a float64 average."""
    lines = (ROOT / "csrc/cuda/pack.h").read_text().splitlines()
    aligned = {("cuda/pack.h", n) for n, line in enumerate(lines, 1) if "_16_bytes(" in line}
    assert len(aligned) == 2
    counts = Counter()
    for text, origins in kernel.instructions:
        if re.search(r"\bD(ADD|MUL|FMA|SETP)|\.F64", text) and "math/ema.h" not in dict(origins):
            counts["float64"] += 1
        access = re.search(r"\b(LD|ST)G?\.E(\S*)", text)
        if access and ".128" in access[2]:
            counts[access[1]] += 1
        elif access and origins & aligned:
            counts["split"] += 1
    return counts
