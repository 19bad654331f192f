PYTHON ?= python3
VENV ?= .venv
TESTS ?=
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal

.PHONY: demo test test-slow lint docs figures benchmarks gpu

demo: $(VENV)/.has-demo
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.has-test
	$(PYTEST) -m 'not slow' $(TESTS)

test-slow: $(VENV)/.has-test
	$(PYTEST) -m slow $(TESTS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	$(BIN)/python -m mkdocs build --strict

# Redraws the manual's figures, and rewrites the output printed under its code.
figures: export MPLBACKEND = Agg
figures: $(VENV)/.has-test
	cd docs && printf '%s\n' ../examples/[!_]*.py | xargs -n 1 $(abspath $(BIN))/python
	grep -rl --include='*.md' '^```python' README.md docs | xargs -n 1 $(BIN)/python tools/run_page.py --write

benchmarks: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks --write

# Without a GPU it is only a check, on fewer rows. Each worker would otherwise claim most of the card.
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu: export PYTEST_XDIST_AUTO_NUM_WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(4, os.cpu_count()))')
gpu:
	@if nvidia-smi -L 2>/dev/null; then $(MAKE) $(VENV)/.has-cuda; \
	else echo "No NVIDIA GPU was found. This runs on the CPU, and its figures are not a GPU's."; fi
	$(MAKE) $(VENV)/.has-test
	$(BIN)/python -m benchmarks accelerator --table gpu.md
	$(MAKE) test

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@ $(if $(filter dev,$*),$(VENV)/.has-docs $(VENV)/.has-test)
