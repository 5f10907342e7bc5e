import shutil
import subprocess
from pathlib import Path

import pytest

import torchfast

PACKAGE = Path(torchfast.__file__).parent


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs readelf")
def test_the_binaries_need_no_torch_openmp_or_cuda_library():
    binaries = list(PACKAGE.glob("ops/*.so"))
    assert binaries
    for binary in binaries:
        listing = subprocess.check_output(["readelf", "-d", binary], text=True)
        needed = [line for line in listing.splitlines() if "NEEDED" in line]
        assert needed
        assert not [x for x in needed for name in ("torch", "c10", "omp", "cud") if name in x]


def test_the_type_information_is_shipped():
    assert (PACKAGE / "py.typed").exists() and (PACKAGE / "ops/_cpu.pyi").exists()
