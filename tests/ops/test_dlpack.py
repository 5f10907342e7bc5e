import subprocess

from support import ROOT
from torch.utils.cpp_extension import include_paths


def test_our_declarations_match_the_header_of_this_torch():
    includes = [f"-I{ROOT}/csrc", *(f"-I{path}" for path in include_paths())]
    source = ROOT / "tests/native/dlpack_layout.cpp"
    command = ["c++", "-std=c++17", "-fsyntax-only", *includes, source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
