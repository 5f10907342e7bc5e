"""The instructions and registers of Adam's CUDA kernels, read from their machine code for sm_90.

    python benchmarks/machine_code.py

It needs nvcc and no GPU. The count is the longest path of a thread that enters no inner loop and
no subroutine. Those serve unaligned parameters, further averages and rare values. So it is an
upper bound for a parameter with one float32 average, with all options on.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import networkx as nx

CSRC = Path(__file__).resolve().parents[1] / "csrc"
ELEMENTS_PER_THREAD = 32  # kBlockElements over kThreads, in optim.cu
STEP_TYPES = re.compile(
    r"Pass<.*ElementStep<([\w:]+), ([\w:]+), \S+Adam<float>, \S+?::(\w+)Moments"
)
NAMES = {"float": "float32", "Full": "float32"}


class Instruction(NamedTuple):
    text: str  # with the position of a branch's target in place of its label
    origins: set[tuple[str, int]]  # its file and line, and those of the calls it was inlined into


class Kernel(NamedTuple):
    instructions: list[Instruction]
    registers: int
    local_bytes: int  # of its stack and spills


class StepCost(NamedTuple):
    instructions: float  # for each element
    registers: int
    local_bytes: int


def compile_kernels(op: str, architecture: str) -> dict[str, Kernel]:
    """The kernels of csrc/cuda/`op`.cu, by their demangled names."""
    tools = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder) / "kernels.cubin"
        command = ["nvcc", "-std=c++17", "-O3", "--fmad=false", f"-arch={architecture}", "--cubin"]
        command += ["-lineinfo", "-Xptxas=-v", "-Werror=all-warnings", f"-I{CSRC}", "-o", binary]
        report = _output(*command, CSRC / f"cuda/{op}.cu")
        listing = _output(tools / "nvdisasm", "--print-code", "--print-line-info-inline", binary)
    instructions, kernels = dict(map(_parsed, listing.split("\n.text.")[1:])), {}
    for entry in report.split("Compiling entry function '")[1:]:
        name = entry.partition("'")[0]
        registers = int(re.search(r"Used (\d+) registers", entry)[1])
        local = sum(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill \w+)", entry)))
        kernels[_output("c++filt", name).strip()] = Kernel(instructions[name], registers, local)
    return kernels


def adam_costs(kernels: dict[str, Kernel]) -> dict[tuple[str, ...], StepCost]:
    """By the dtypes of the weights and of the gradients, and the format of the moments."""
    costs = {}
    for name, kernel in kernels.items():
        if types := STEP_TYPES.search(name):
            key = tuple(NAMES.get(t, t.rpartition(":")[2].lower()) for t in types.groups())
            count = instructions_per_element(kernel, at_once=4 if key[2] == "float32" else 8)
            costs[key] = StepCost(count, kernel.registers, kernel.local_bytes)
    return dict(sorted(costs.items()))


def instructions_per_element(kernel: Kernel, at_once: int) -> float:
    """The kernel has one outer loop, each pass of which takes `at_once` elements."""
    flow = nx.DiGraph(_jumps(kernel.instructions))
    flow = flow.subgraph({0, *nx.descendants(flow, 0)}).copy()
    loop = max(nx.strongly_connected_components(flow), key=len)
    [head] = {i for i in loop if not loop.issuperset(flow.predecessors(i))}
    flow.remove_edges_from([(i, head) for i in flow.predecessors(head) if i in loop])
    inner = [i for each in nx.strongly_connected_components(flow) if len(each) > 1 for i in each]
    calls = [i for i in flow if "CALL" in kernel.instructions[i].text]
    flow.remove_nodes_from(inner + calls)
    path = nx.dag_longest_path(flow.subgraph({0, *nx.descendants(flow, 0)}))
    stores = sum(bool(re.search(r"STG?\.E\.128", kernel.instructions[i].text)) for i in path)
    assert stores >= 3, "the path must store the moments and the average"
    return sum(1 / (at_once if i in loop else ELEMENTS_PER_THREAD) for i in path)


def limits(weights: str, moments: str) -> StepCost:
    """The most that a kernel may take."""
    registers = 255 if weights == moments == "float32" else 64
    return StepCost(90 if moments == "packed" else float("inf"), registers, 0)


def table() -> str:
    lines = [
        "| Weights | Gradients | Moments | Instructions an element | Registers | Spilled bytes |",
        "| --- | --- | --- | ---: | ---: | ---: |",
    ]
    for key, cost in adam_costs(compile_kernels("optim", "sm_90")).items():
        cells = *key, f"{cost.instructions:.0f}", cost.registers, cost.local_bytes
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def _output(*command: object) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def _parsed(section: str) -> tuple[str, list[Instruction]]:
    name, *lines = section.splitlines()
    found, labels, origins = [], {}, set()
    for previous, line in pairwise(["", *lines]):
        if "//## File" in line:
            places = {(f, int(n)) for f, n in re.findall(r'csrc/([^"]+)", line (\d+)', line)}
            origins = places | origins if "//## File" in previous else places
        elif line.startswith(".L"):
            labels[line.removesuffix(":")] = str(len(found))
        elif code := re.match(r"\s+/\*[0-9a-f]+\*/\s+(.*?) ?;", line):
            found.append((code[1], origins))
    resolve = partial(re.sub, r"`\((\.L\w+)\)", lambda label: labels[label[1]])
    return name.removesuffix(":"), [Instruction(resolve(text), own) for text, own in found]


def _jumps(instructions: list[Instruction]) -> Iterator[tuple[int, int]]:
    """Each pair of an instruction and one that can follow it."""
    for i, (text, _) in enumerate(instructions):
        assert "BRX" not in text, "a jump through a table cannot be followed"
        if "BRA" in text:
            yield i, int(text.split()[-1])
        if not re.fullmatch(r"EXIT|RET.*|BRA \d+", text):
            yield i, i + 1


if __name__ == "__main__":
    print(table())
