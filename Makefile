PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test gpu docs lint format

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest -q --device $(DEVICE)

# In the active environment, since .venv would take longer to build than this takes to run.
gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu --device cuda

docs: $(READY)
	$(BIN)/mkdocs build --strict

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# torch goes first, so that the pinned build satisfies the version ranges of everything else.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
