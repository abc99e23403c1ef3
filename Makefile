PYTHON ?= python3
BIN := .venv/bin

.PHONY: quick demo test lint manual figures

quick: .venv/ready
	$(BIN)/metalocus run --model HuggingFaceTB/SmolLM2-135M-Instruct --limit 500 --pairs 30 --trace-pairs 20 \
		--out runs/quick --open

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
	$(BIN)/python experiments/figures.py
	$(BIN)/python experiments/stills.py runs/demo

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
