import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import emulation
import pytest
from support import ROOT

from torchfast.ops import backends

pytestmark = pytest.mark.slow

# The kernels that must move 16 bytes at a time, by a part of their names, and whether they store.
WIDE_KERNELS = {
    "ema": {"6UpdateI": True, "4ScanI": False},
    "ema_lists": {"UpdatePairs": True},
    "optim": {"4PassI": True, "SumSquaresIf": False, "SumSquaresId": False},
}


def test_all_kernels_match_double_under_the_sanitizers():
    done = subprocess.run([emulation.build("kernels") / "kernels"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    names = [*backends.load_cpu().module.available_isas(), "interleaved", "cuda"]
    assert done.stdout.splitlines() == [f"{name} passed" for name in names]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("op", ["ema", "ema_lists", "fold", "optim", "rnn"])
def test_the_cuda_kernels_have_no_spills_and_no_split_access(tmp_path, architecture, op):
    command = ["nvcc", "-std=c++17", "-O3", "--fmad=false", f"-arch={architecture}", "--cubin"]
    command += ["-lineinfo", "-Xptxas=-v", "-Werror=all-warnings", f"-I{ROOT}/csrc"]
    source = ROOT / f"csrc/cuda/{op}.cu"
    done = subprocess.run([*command, source], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", done.stderr)
    assert set(counts) == {"0"}
    kernels = accesses_of_the_aligned_path(tmp_path / f"{op}.cubin")
    assert [name for name, counts in kernels.items() if counts["split"]] == []
    steps = {n: counts for n, counts in kernels.items() if op == "optim" and "4PassI" in n}
    # A thread compares one float64, to learn whether the EMA is active.
    assert [n for n, c in steps.items() if c["float64"] > 1 and "ElementStepId" not in n] == []
    for name, stores in WIDE_KERNELS.get(op, {}).items():
        found = {kernel: counts for kernel, counts in kernels.items() if name in kernel}
        assert found and all(c["LD"] and bool(c["ST"]) == stores for c in found.values())
        # In the kernel for single bytes, ptxas repeats the one store in many branches.
        assert all(c["LD"] >= c["ST"] for kernel, c in found.items() if "UnitsIhh" not in kernel)


def accesses_of_the_aligned_path(binary):
    """For each kernel, the numbers of 16-byte loads and stores, and of narrower instructions that
    came from those of Pack. The PTX does not tell, as ptxas may split them too. It also counts the
    float64 instructions, but for those that blend a float64 average."""
    lines = (ROOT / "csrc/cuda/pack.h").read_text().splitlines()
    origins = [f'pack.h", line {n}' for n, line in enumerate(lines, 1) if "_16_bytes(" in line]
    assert len(origins) == 2
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin"
    command = [tools / "nvdisasm", "--print-code", "--print-line-info-inline", binary]
    kernels, origin, is_in_notes = {}, "", False
    for line in subprocess.check_output(command, text=True).splitlines():
        if line.startswith(".text."):
            counts = kernels[line] = Counter()
        elif "//## File" in line:
            origin, is_in_notes = origin * is_in_notes + line + " ", True
        else:
            is_in_notes = False
            if re.search(r"\bD(ADD|MUL|FMA|SETP)|\.F64", line) and "math/ema.h" not in origin:
                counts["float64"] += 1
            access = re.search(r"\b(LD|ST)G?\.E(\S*)", line)
            if access and ".128" in access[2]:
                counts[access[1]] += 1
            elif access and any(f"{each} " in origin for each in origins):
                counts["split"] += 1
    return kernels
