import shutil
import subprocess
from pathlib import Path

import pytest
from drivers import fake_driver
from support import run_python

import torchfast
from torchfast.ops.loader import is_compiled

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


@pytest.mark.skipif(not is_compiled("_cuda"), reason="the CUDA module was not built")
@pytest.mark.parametrize("has_old_driver", [False, True])
def test_the_cuda_module_imports_and_reports_errors_without_a_device(tmp_path, has_old_driver):
    environment = {"CUDA_VISIBLE_DEVICES": ""}
    if has_old_driver:
        environment["LD_LIBRARY_PATH"] = str(fake_driver(tmp_path, 11080))
    output = run_python(
        """
        import contextlib, types, torch
        from torchfast.ops import _cuda, internals
        host = types.SimpleNamespace(guard=contextlib.nullcontext)
        try:
            _cuda.Device(internals.torch_interface(), 0, host).ema_table([], 1, False)
        except RuntimeError as error:
            print(error, torch.cuda.is_initialized())
        """,
        **environment,
    )
    assert output.startswith("cudaError") and output.endswith("False\n")
    assert not has_old_driver or "supports only 11.8. Update the driver" in output


def test_the_type_information_is_shipped():
    assert (PACKAGE / "py.typed").exists() and (PACKAGE / "ops/_cpu.pyi").exists()
