# Each target makes its own environment in .venv, but for the GPU ones, which install nothing.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark test-gpu benchmark-gpu

demo: .venv/has-base
	$(BIN)/shoal demo $(ARGS)

test: .venv/has-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/has-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

test-gpu:
	PYTHONPATH=$(CURDIR)/src $(PYTHON) -m pytest -m gpu tests/test_gpu.py $(ARGS)

benchmark-gpu:
	PYTHONPATH=$(CURDIR)/src $(PYTHON) -m benchmarks --suite compile offload offload-7b --steps 5 $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-base: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/has-dev .venv/has-benchmark: .venv/has-%: .venv/has-base
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@
