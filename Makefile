# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
NATIVE := setup.py pyproject.toml CMakeLists.txt $(shell find csrc -type f)
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo test check lint bench

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m "not slow"

# The sanitizers, the installation routes, and the other tests that take long.
check: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m slow --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

bench: $(VENV)/.dev
	mkdir -p build
	$(BIN)/pytest -q benchmarks --benchmark-quiet --benchmark-json build/benchmarks.json
	$(BIN)/python benchmarks/report.py build/benchmarks.json --docs

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev: $(NATIVE) | $(BIN)/python
	$(BIN)/pip install -e ".[$(subst .,,$(@F))]"
	touch $(VENV)/.demo $@
