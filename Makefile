PYTHON ?= python3
BIN := .venv/bin
# Python compiles the few modules that are imported, and keeps them, so pip need not compile all of PyTorch.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile
CUDA := $(if $(shell command -v nvidia-smi),[cuda])

.PHONY: demo test

demo: .venv/demo.stamp
	$(BIN)/gemmsmith run -m 200 -n 136 -k 328 --dtype bf16 --bias --activation gelu

test: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n auto --dist worksteal

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.$(CUDA)'
	touch $@

.venv/test.stamp: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[test]'
	touch $@
