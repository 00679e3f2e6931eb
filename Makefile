PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py keras_pmd/_ext/_sum_of_squares.pyx
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-integration test-backends lint benchmark

demo: .venv/has-examples
	$(BIN)/python examples/demo.py

test: .venv/has-dev
	$(PYTEST) --ignore tests/integration

test-integration: .venv/has-dev
	$(PYTEST) tests/integration

test-backends: .venv/has-dev .venv/has-backends
	KERAS_BACKEND=jax $(PYTEST) -m core
	KERAS_BACKEND=torch $(PYTEST) -m core

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/has-dev .venv/has-backends
	$(BIN)/pip install pythae blackjax numba numpyro nautilus-sampler
	$(BIN)/python benchmarks/speed.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-backends: | $(BIN)/python
	$(BIN)/pip install jax torch
	touch $@

.venv/has-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install -e '.[$*]'
	touch $@
