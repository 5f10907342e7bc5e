#!/usr/bin/env bash
# Arm under qemu. It needs micromamba, and Debian's g++-aarch64-linux-gnu and qemu-user.
source "$(dirname "$0")/common.sh"
site=$work/py/lib/python3.12/site-packages python=$work/py/bin/emulated
if [ ! -d "$site/torch" ]; then
  micromamba create -qy -p "$work/py" -c conda-forge --platform linux-aarch64 python=3.12
  install_for "$site" 2.10.0 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
fi
# -0 makes this wrapper sys.executable, so that subprocesses go through qemu too.
cat >"$python" <<'WRAPPER'
#!/bin/sh
exec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$0" "$(dirname "$0")/python" "$@"
WRAPPER
chmod +x "$python"
build_with "$python" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DPython_INCLUDE_DIR="$work/py/include/python3.12"
compare_bits "$python"
# Under emulation the long runs alone would take half an hour.
"$python" "${CORE_TESTS[@]}" -k "native-cpu and not a_long_run" "${KERNELS[@]}"
