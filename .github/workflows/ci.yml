name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests of installing clone the repository
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install nvcc
        run: |
          micromamba create -y -p "$RUNNER_TEMP/cuda" -c conda-forge "cuda-nvcc-impl=13.0" cuda-cudart-static
          echo "$RUNNER_TEMP/cuda/bin" >> "$GITHUB_PATH"
      - run: .ci/run
