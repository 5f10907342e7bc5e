import os
import shutil
import subprocess

import pytest
from support import ROOT


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
@pytest.mark.parametrize(
    ("requested", "visible", "expected"),
    [
        ("8.0;9.0a 12.0+PTX", "echo 7.5", "80-real;90a-real;120-real;120-virtual"),
        ("Hopper", "exit 1", "90-real;90-virtual"),
        ("", "echo 8.6; echo 8.6", "86-real;86-virtual"),
        ("", "echo no driver; exit 9", "75-real;80-real;90-real;90-virtual"),
        ("sm_90", "exit 1", "TORCH_CUDA_ARCH_LIST has 'sm_90'"),
    ],
)
def test_the_choice_of_cuda_architectures(tmp_path, requested, visible, expected):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{visible}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    changed = {"TORCH_CUDA_ARCH_LIST": requested, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["cmake", "-P", ROOT / "cmake/architectures.cmake"]
    done = subprocess.run(command, env=os.environ | changed, capture_output=True, text=True)
    assert expected in done.stdout + done.stderr
