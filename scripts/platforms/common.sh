# What the recipes of this folder share. Each works on a copy of the tracked files, in
# build/platforms, and ends by comparing its kernels' bits with those of the development build.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
work=$root/build/platforms/$(basename "$0" .sh)
host_python=${VENV:-$root/.venv}/bin/python
unset PYTHONDONTWRITEBYTECODE  # without cached bytecode, an emulated `import torch` takes a minute

mkdir -p "$work/src"
git -C "$root" ls-files -z | tar -C "$root" --null -T - -c | tar -C "$work/src" -x
cd "$work/src"

PACKAGES=(numpy rich cloudpickle tomli-w pytest hypothesis filelock)
CORE_TESTS=(-m pytest -q -p no:cacheprovider --hypothesis-profile brief -m "not slow")
KERNELS=(tests/ops/test_ema_update.py tests/optim/test_{step,long_runs}.py tests/fold/test_pairs.py)

# install_for FOLDER TORCH_VERSION PIP_OPTIONS...: packages for another platform's Python 3.12.
install_for() {
  local get=("$host_python" -m pip install -q --no-compile --upgrade --only-binary=:all:
             --python-version 3.12 --target "$1" "${@:3}")
  "${get[@]}" "${PACKAGES[@]}" colorama typing-extensions setuptools sympy networkx jinja2 fsspec
  "${get[@]}" --no-deps "torch==$2"  # pip judges markers by the host, and would add CUDA for x86
}

# build_with PYTHON CMAKE_OPTIONS...: builds _cpu into the copy. A warning is an error.
build_with() {
  cmake -S . -B ../cmake -G Ninja -DPython_EXECUTABLE="$1" -DCMAKE_COMPILE_WARNING_AS_ERROR=ON \
    -Dpybind11_DIR="$("$host_python" -m pybind11 --cmakedir)" "${@:2}" >/dev/null
  cmake --build ../cmake --target _cpu
  cp ../cmake/_cpu*.so torchfast/ops/
}

# compare_bits PYTHON...
compare_bits() {
  (cd "$root" && "$host_python" -m scripts.platforms.bits) >../expected.txt
  "$@" -m scripts.platforms.bits | diff --strip-trailing-cr ../expected.txt -
  echo "$(basename "$work"): the same bits"
}
