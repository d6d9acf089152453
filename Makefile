PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXECUTORCH_VENV ?= .venv-executorch
# Options for the benchmark, such as: make bench BENCH="--data path/to/data --only Products"
BENCH ?=

# Pip would compile every module, on one core. Python compiles the few that are imported, and must then keep them.
INSTALL := pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint bytecode bench notebooks executorch gpu-check

demo: $(VENV)/.base
	$(BIN)/python -m lazyein

test: $(VENV)/.dev
	$(MAKE) --no-print-directory -j 2 lint bytecode
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

test-all:
	LAZYEIN_THOROUGH=1 $(MAKE) --no-print-directory test

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compiles what the tests import, on the core that mypy leaves free. The tests themselves report any error.
bytecode: $(VENV)/.dev
	$(BIN)/pytest --collect-only > /dev/null 2>&1 || true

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

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/$(INSTALL) torch==2.13.0 -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/$(INSTALL) -e '.[dev]'
	touch $(VENV)/.base $@

# Here all modules are compiled, so that no timing includes that. A few are for a later Python, and fail.
$(VENV)/.bench: pyproject.toml | $(BIN)/pip
	$(BIN)/$(INSTALL) -e '.[bench]'
	$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true
	touch $(VENV)/.base $@

# ExecuTorch pins torch and many other packages, so it has an environment to itself.
$(EXECUTORCH_VENV)/.ready: pyproject.toml
	test -x $(EXECUTORCH_VENV)/bin/pip || $(PYTHON) -m venv $(EXECUTORCH_VENV)
	$(EXECUTORCH_VENV)/bin/pip install -q torch==2.13.0 executorch==1.4.1 pytest pytest-timeout -e .
	touch $@
