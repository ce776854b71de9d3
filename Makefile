PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest

.PHONY: demo test test-all test-gpu lint benchmark constraints

demo: $(VENV)/.has-test
	$(BIN)/vit-jax train --config=demo --workdir=runs/demo

test: $(VENV)/.has-test
	$(PYTEST) -n 2 $(TESTS)

test-all: lint $(VENV)/.has-test $(VENV)/.has-peers
	$(PYTEST) -n 2 -m 'not gpu' $(TESTS)

test-gpu: $(VENV)/.has-test $(VENV)/.has-cuda
	$(PYTEST) -m gpu

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# On a GPU, run `make test-gpu` first: it installs JAX's CUDA plugin.
benchmark: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks.step $(ARGS)

constraints:
	uv pip compile pyproject.toml --universal --python-version=$(shell cat .python-version) --extra=test --extra=lint --extra=tfds \
		--quiet --no-header --no-annotate --output-file=constraints.txt

$(BIN)/python:
	@$(PYTHON) -c '' || { echo "vit-jax needs $(PYTHON). Install it, or set PYTHON."; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@
