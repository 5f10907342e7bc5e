#!/usr/bin/env bash
# Windows under wine: pure torch, and the kernels as mingw builds them.
# It needs micromamba, and Debian's wine, wine64 and g++-mingw-w64-x86-64-posix.
source "$(dirname "$0")/common.sh"
# wine 8 lacks crealf, which conda's ucrtbase has, and a NUMA call that OpenMP makes for affinity.
export WINEPREFIX=$work/prefix WINEDEBUG=-all KMP_AFFINITY=disabled
export WINEDLLOVERRIDES="mscoree,mshtml=;winedbg.exe=d;ucrtbase=n,b"
# Its output goes into a pipe, whose encoding is cp1252.
windows_python() { wine "$work/py/python.exe" "$@" </dev/null 2>&1 | cat; }
CORE_TESTS+=(-p scripts.platforms.wine_plugin --tb=short)
# An exception inside torch's C++ corrupts the heap of wine 8, so only tests without one can run.
KERNELS=(tests/optim/test_{step,long_runs,moment_formats}.py tests/ema/test_model_ema.py)
chosen="(long_run or round_alike or float64 or limit or cautious)"

if [ ! -d "$work/py/Lib/site-packages/torch" ]; then
  micromamba create -qy -p "$work/py" -c conda-forge --platform win-64 python=3.12
  rm "$work/py/DLLs/_wmi.pyd"  # it crashes wine 8, and `platform` does without it
  install_for "$work/py/Lib/site-packages" 2.14.1 --platform win_amd64
  wine winecfg -v win10 </dev/null 2>&1 | cat
fi

rm -f torchfast/ops/_cpu.pyd
sed -n '/^```python/,/^```$/{/^```/!p}' README.md >readme_example.py
windows_python readme_example.py
windows_python "${CORE_TESTS[@]}" -k "torch-cpu and $chosen" "${KERNELS[@]}"

compiler=x86_64-w64-mingw32-g++-posix
pybind11=$("$host_python" -c "import pybind11; print(pybind11.get_include())")
find csrc -name '*.cpp' ! -name 'cuda_*' | xargs -P2 -I{} $compiler -c {} -o {}.o -std=c++17 -O3 \
  -ffp-contract=off -fno-trapping-math -fno-math-errno -Wall -Wextra -Werror -Icsrc \
  -Wa,-muse-unaligned-vector-move -isystem "$work/py/include" -isystem "$pybind11"
$compiler -shared -static csrc/*/*.o "$work/py/python312.dll" -o torchfast/ops/_cpu.pyd
windows_python -m torchfast info | tee ../info.txt
grep -q "(torch's)" ../info.txt  # the kernels have found torch's threads
compare_bits windows_python
windows_python "${CORE_TESTS[@]}" -k "native-cpu and $chosen" "${KERNELS[@]}"
