# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# The tests start many interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
NATIVE := setup.py pyproject.toml CMakeLists.txt $(shell find csrc cmake -type f)
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo test check lint bench docs wheel platforms gpu-check gpu-deps

demo: $(VENV)/.demo
	$(BIN)/python examples/gains.py

# With two workers, OpenMP threads that spin would take a core from the other one.
test check: export OMP_WAIT_POLICY := PASSIVE

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m "not slow" --dist worksteal

# The sanitizers, the installation routes, and the other tests that take long.
check: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m slow --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

bench: $(VENV)/.dev
	mkdir -p build
	$(BIN)/pytest -q benchmarks -k "not cuda" --benchmark-quiet --benchmark-json build/benchmarks.json
	ATEN_CPU_CAPABILITY=avx2 $(BIN)/pytest -q benchmarks -k step_by_dtype --benchmark-quiet \
		--benchmark-json build/benchmarks-avx2.json
	$(BIN)/python benchmarks/report.py build/benchmarks.json build/benchmarks-avx2.json --docs

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict --site-dir build/site

# A wheel with both modules, in dist/, for the Python that PYTHON names. It is built from an sdist.
wheel: export TORCH_CUDA_ARCH_LIST ?= 7.5 8.0 9.0 10.0 12.0+PTX
wheel: export PATH := $(abspath build/wheel/bin):$(PATH)
wheel:
	rm -rf build/wheel
	$(PYTHON) -m venv build/wheel
	build/wheel/bin/pip install build "auditwheel>=6.4" patchelf
	TORCHFAST_BUILD=cuda build/wheel/bin/python -m build --outdir build/wheel/dist
	build/wheel/bin/auditwheel repair --wheel-dir dist build/wheel/dist/*.whl

# Each recipe names the packages that it needs. PLATFORMS chooses among them.
PLATFORMS ?= clang arm windows
platforms: $(VENV)/.dev
	for name in $(PLATFORMS); do VENV=$(abspath $(VENV)) bash scripts/platforms/$$name.sh || exit; done

# Offline, with the torch, nvcc, pybind11, CMake and ninja that are installed.
# STEPS chooses among: build load tests trainers memcheck checks memory benchmarks speed.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(STEPS)

# Fetches what gpu-check needs besides, to be carried to a machine without a network.
GPU_PYTHON ?= 3.12
GPU_TORCHVISION ?= 0.26.0
FETCH = $(PYTHON) -m pip install --upgrade --no-compile --target build/gpu-deps --only-binary=:all: \
	--python-version $(GPU_PYTHON) --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64
gpu-deps:
	$(FETCH) pytest pytest-xdist pytest-benchmark hypothesis psutil rich cloudpickle tomli-w pillow
	$(FETCH) --no-deps torchvision==$(GPU_TORCHVISION)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev: $(NATIVE) | $(BIN)/python
	$(BIN)/pip install -e ".[$(subst .,,$(@F))]"
	touch $(VENV)/.demo $@
