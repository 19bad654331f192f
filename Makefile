PYTHON ?= python3
VENV ?= .venv
TESTS ?=
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal

.PHONY: demo test test-slow lint benchmarks

demo: $(VENV)/.has-core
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

benchmarks: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.$(if $(filter core,$*),,[$*])'
	touch $@
