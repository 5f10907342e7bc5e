#!/usr/bin/env bash
# The kernels as clang builds them. It needs Debian's clang.
source "$(dirname "$0")/common.sh"
build_with "$host_python" -DCMAKE_CXX_COMPILER=clang++
compare_bits "$host_python"
"$host_python" "${CORE_TESTS[@]}" -k native-cpu "${KERNELS[@]}"
"$host_python" "$root/benchmarks/builds.py" .
