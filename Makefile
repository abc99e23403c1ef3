PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint manual figures

demo: .venv/ready
	$(BIN)/metalocus run --out runs/demo

test: .venv/ready
	$(BIN)/pytest

lint: .venv/ready manual
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

manual: .venv/ready
	$(BIN)/mkdocs build --strict

figures: demo
	$(BIN)/python figures/make.py --run runs/demo

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
