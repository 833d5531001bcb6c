name: test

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
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: |  # the last is the default
            3.10
            3.14
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints*.txt
      # PyPI's torch for Linux brings several GB of CUDA. `make` finds this one in its environment, and keeps it.
      - name: Install PyTorch for the CPU
        run: |
          python -m venv .venv
          .venv/bin/pip install -c constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
      - run: .ci/run
