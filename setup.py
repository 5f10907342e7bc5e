"""Builds the native modules with CMake. TORCHFAST_BUILD is auto, cpu, cuda or none."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
MODULES = ["_cpu", "_cuda"]
WANTED = {"auto": MODULES, "cpu": ["_cpu"], "cuda": MODULES, "none": []}
MODE = os.environ.get("TORCHFAST_BUILD", "").strip().lower() or "auto"
if MODE not in WANTED:
    sys.exit(f"TORCHFAST_BUILD is {MODE!r}; it must be one of {', '.join(WANTED)}")

# The wheel of nvcc does not pin nvvm and crt, and its ptxas rejects the code of a newer nvvm.
COMPILER_WHEELS = "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]==13.0.*"
HAS_NVCC = bool(os.environ.get("CUDACXX") or shutil.which("nvcc"))


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the NVIDIA driver supports, or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def why_no_compiler_wheels() -> str:
    """Why NVIDIA's compiler wheels cannot stand in for a missing nvcc, if they cannot."""
    if sys.platform != "linux":
        return "nvcc is not on PATH, and CUDACXX is not set"
    if MODE == "cuda":  # the build may be meant for another machine
        return ""
    if (version := driver_cuda_version()) is None:
        return "the machine that built it had neither nvcc nor an NVIDIA driver"
    if version < (13, 0):
        supported = ".".join(map(str, version))
        return (
            f"the NVIDIA driver supports only CUDA {supported}, and NVIDIA's compiler wheels are "
            "CUDA 13. Before you reinstall, update the driver to version 580 or later, or put the "
            f"nvcc of CUDA {supported} on PATH (conda-forge has it as cuda-nvcc={supported})"
        )
    return ""


def use_compiler_wheels() -> list[str]:
    """Points the environment at the wheels' nvcc, and returns the options that CMake needs."""
    if reason := why_no_compiler_wheels():
        raise CompileError(reason)
    try:
        toolkit = Path(str(metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")))
    except metadata.PackageNotFoundError:
        raise CompileError(
            f'there is no nvcc. Without build isolation, first pip install "{COMPILER_WHEELS}"'
        ) from None
    os.environ["CUDACXX"] = str(toolkit / "bin/nvcc")
    # nvcc looks for its libraries in lib64, and CMake for a libcudart.so without a version.
    os.environ["CUDAFLAGS"] = f'-L"{toolkit / "lib"}" {os.environ.get("CUDAFLAGS", "")}'
    return [f"-DCUDA_CUDART={toolkit / 'lib/libcudart.so.13'}"]


def run(*command: object) -> None:
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    print(done.stdout)
    if done.returncode:
        lines = done.stdout.splitlines()
        first = next((i for i, line in enumerate(lines) if "error" in line.lower()), 0)
        summary = " ".join(" ".join(lines[first : first + 4]).split())
        raise CompileError(f"the build failed: {summary}")


class CMakeBuild(build_ext):
    def run(self) -> None:
        """Builds what it can, and leaves the reasons for the rest to `torchfast info`."""
        self.inplace = self.inplace or self.editable_mode
        reasons = {}
        shutil.rmtree(self.cmake_folder(), ignore_errors=True)  # it names an earlier build's tools
        for module in MODULES:
            target = Path(self.get_ext_fullpath(f"torchfast.ops.{module}"))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # an earlier build must not outlive a failed one
            if module not in WANTED[MODE]:
                reasons[module] = f"it was installed with TORCHFAST_BUILD={MODE}"
                continue
            try:
                shutil.copy(self.compile(module, target.name), target)
            except (CompileError, OSError) as error:
                if MODE != "auto":
                    raise CompileError(f"TORCHFAST_BUILD={MODE}, but: {error}") from error
                reasons[module] = str(error)
                self.warn(f"torchfast will use pure torch in place of {module}: {error}")
        target.with_name("build.json").write_text(json.dumps(reasons))

    def cmake_folder(self) -> Path:
        """Both modules are built here, so that the sources they share are compiled once."""
        return Path(self.build_temp).resolve() / "cmake"

    def compile(self, module: str, filename: str) -> Path:
        import pybind11

        toolkit_options = use_compiler_wheels() if module == "_cuda" and not HAS_NVCC else []
        folder = self.cmake_folder()
        run(
            *("cmake", "-S", ROOT, "-B", folder),
            # CMake's default on Windows finds Visual Studio, also outside a developer's prompt.
            *(() if os.name == "nt" else ("-G", "Ninja")),
            f"-DTORCHFAST_CUDA={module == '_cuda'}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *toolkit_options,
        )
        run("cmake", "--build", folder, "--target", module, "--config", "Release")
        return folder / filename


needs_wheels = "_cuda" in WANTED[MODE] and not HAS_NVCC and not why_no_compiler_wheels()
setup(
    setup_requires=[COMPILER_WHEELS] if needs_wheels else [],  # pip adds them to the isolated build
    # Listed in every mode, so that the command runs and clears what an earlier build left.
    ext_modules=[Extension(f"torchfast.ops.{name}", [], optional=True) for name in MODULES],
    cmdclass={"build_ext": CMakeBuild},
)
