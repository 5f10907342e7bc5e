import subprocess
from pathlib import Path

import torch
from support import ROOT


def test_our_declarations_match_the_header_of_this_torch():
    includes = [f"-I{ROOT}/csrc", f"-I{Path(torch.__file__).parent}/include"]
    source = ROOT / "tests/native/dlpack_layout.cpp"
    command = ["c++", "-std=c++17", "-fsyntax-only", *includes, source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
