PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Options for the benchmark, such as: make bench BENCH="--data path/to/data --only Products"
BENCH ?=

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/.base
	$(BIN)/python -m lazyein

test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(BENCH)

# Installs nothing: it runs in the Python that already has a CUDA build of torch.
gpu-check:
	$(PYTHON) -m benchmarks.gpu

$(VENV)/.base: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0 -e .
	touch $@

$(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
