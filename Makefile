PYTHON ?= python3
VENV ?= .venv
TESTS ?=
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal

.PHONY: demo test test-slow lint docs figures benchmarks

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

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@ $(if $(filter dev,$*),$(VENV)/.has-docs $(VENV)/.has-test)
