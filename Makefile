PYTHON ?= python3
# The torch that the tests and the demo install. gpuwatch itself keeps whichever torch you have.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench reports clean

demo: $(VENV)/.installed
	$(BIN)/gpuwatch demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(BENCH)

reports: $(VENV)/.installed
	$(BIN)/python reports/gallery.py

clean:
	rm -rf $(VENV) .mypy_cache .pytest_cache .ruff_cache dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q "$(TORCH)" -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q "$(TORCH)" -e ".[$*]"
	touch $@
