"""Builds the native modules with CMake. TORCHFAST_BUILD is auto, cpu, cuda or none."""

import json
import os
import shutil
import subprocess
import sys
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


def run(*command: object) -> None:
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    print(done.stdout)
    if done.returncode:
        lines = done.stdout.splitlines()
        first = next((i for i, line in enumerate(lines) if "error" in line.lower()), 0)
        raise CompileError(" ".join(" ".join(lines[first : first + 4]).split()))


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
                reasons[module] = f"the build failed: {error}"
                self.warn(f"torchfast will use pure torch in place of {module}: {error}")
        target.with_name("build.json").write_text(json.dumps(reasons))

    def cmake_folder(self) -> Path:
        """Both modules are built here, so that the sources they share are compiled once."""
        return Path(self.build_temp).resolve() / "cmake"

    def compile(self, module: str, filename: str) -> Path:
        import pybind11

        if module == "_cuda" and not (os.environ.get("CUDACXX") or shutil.which("nvcc")):
            raise CompileError("nvcc is not on PATH, and CUDACXX is not set")
        folder = self.cmake_folder()
        run(
            *("cmake", "-S", ROOT, "-B", folder),
            # CMake's default on Windows finds Visual Studio, also outside a developer's prompt.
            *(() if os.name == "nt" else ("-G", "Ninja")),
            f"-DTORCHFAST_CUDA={module == '_cuda'}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        )
        run("cmake", "--build", folder, "--target", module, "--config", "Release")
        return folder / filename


setup(
    # Listed in every mode, so that the command runs and clears what an earlier build left.
    ext_modules=[Extension(f"torchfast.ops.{name}", [], optional=True) for name in MODULES],
    cmdclass={"build_ext": CMakeBuild},
)
