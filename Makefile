PYTHON ?= python3
# The torch that the tests and the demo install. gpuwatch itself keeps whichever torch you have.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# The simulated GPUs need a CUDA 13 build, which is several GB, so it has an environment of its own.
CUDA_TORCH ?= torch==2.14.1
CUDA_VENV ?= .venv-cuda
# For `make test-gpu`: where its results go, and wheels of what a machine with PyTorch often lacks.
GPU_RESULTS ?= reports/gpu-test
WHEELS ?= build/wheels
GPU_PYTHON ?= 3.12

.PHONY: demo test test-cuda test-gpu rehearse-gpu gpu-wheels lint docs bench reports clean

demo: $(VENV)/.installed
	$(BIN)/gpuwatch demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(TESTS)

# One at a time, since these tests measure time.
test-cuda: $(CUDA_VENV)/.installed
	$(CUDA_VENV)/bin/python -m pytest -q tests/cuda $(TESTS)

# With the Python and the torch that the machine has, and with no network. docs/tested.md explains it.
test-gpu:
	$(PYTHON) tests/real_gpu --wheels "$(WHEELS)" --out "$(GPU_RESULTS)"

rehearse-gpu: $(CUDA_VENV)/.installed
	$(CUDA_VENV)/bin/python tests/sim_gpu 1 $(MAKE) test-gpu PYTHON=$(CUDA_VENV)/bin/python

gpu-wheels:
	$(PYTHON) -m pip download -q --only-binary :all: --python-version $(GPU_PYTHON) -d "$(WHEELS)" msgspec plotly

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed
	$(BIN)/python docs/write_findings.py

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(BENCH)

reports: $(VENV)/.installed
	$(BIN)/python reports/gallery.py

clean:
	rm -rf $(VENV) $(CUDA_VENV) build .mypy_cache .pytest_cache .ruff_cache dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q "$(TORCH)" -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q "$(TORCH)" -e ".[$*]"
	touch $@

$(CUDA_VENV)/.installed: pyproject.toml
	test -x $(CUDA_VENV)/bin/python || $(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install -q "$(CUDA_TORCH)" -e ".[test-cuda]"
	touch $@
