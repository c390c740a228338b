PYTHON ?= python3
BIN := .venv/bin
# On a machine with an NVIDIA GPU, add its extra: make demo EXTRAS=dev,cuda13
EXTRAS ?= dev
INSTALLED := .venv/installed-$(EXTRAS)

.PHONY: demo test lint install

demo: install
	$(BIN)/headrace demo

test: install
	$(BIN)/pytest -q

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@
