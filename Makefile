PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXECUTORCH_VENV ?= .venv-executorch
# Options for the benchmark, such as: make bench BENCH="--data path/to/data --only Products"
BENCH ?=

.PHONY: demo test lint bench notebooks executorch gpu-check

demo: $(VENV)/.base
	$(BIN)/python -m lazyein

test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(BENCH)

# Stores fresh outputs in the notebooks.
notebooks: $(VENV)/.dev
	$(BIN)/python tools/run_notebooks.py notebooks/*.ipynb

executorch: $(EXECUTORCH_VENV)/.ready
	$(EXECUTORCH_VENV)/bin/pytest -q tests/executorch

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

# ExecuTorch pins torch and many other packages, so it has an environment to itself.
$(EXECUTORCH_VENV)/.ready: pyproject.toml
	test -x $(EXECUTORCH_VENV)/bin/pip || $(PYTHON) -m venv $(EXECUTORCH_VENV)
	$(EXECUTORCH_VENV)/bin/pip install -q torch==2.13.0 executorch==1.4.1 pytest pytest-timeout -e .
	touch $@
