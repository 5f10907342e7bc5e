#!/usr/bin/env bash
# The newest Python, from conda-forge. From 3.12 on, other code watches the model's dicts.
# With the argument "build" it only compiles and imports the module, which needs no torch.
source "$(dirname "$0")/common.sh"
python=$work/py/bin/python
[ -x "$python" ] || micromamba create -qy -p "$work/py" -c conda-forge python=3.14
build_with "$python"
(cd torchfast/ops && "$python" -c "import _cpu")
[ "${1:-}" != build ] || exit 0
micromamba install -qy -p "$work/py" -c conda-forge pytorch-cpu "${PACKAGES[@]}"
compare_bits "$python"
"$python" "${CORE_TESTS[@]}" -k native-cpu "${KERNELS[@]}" tests/ema/test_model_ema.py
