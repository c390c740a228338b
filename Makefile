PYTHON ?= python3
BIN := .venv/bin
# On a machine with an NVIDIA GPU, add its extra: make demo EXTRAS=dev,cuda13
EXTRAS ?= dev
INSTALLED := .venv/installed-$(EXTRAS)
# Most of the installed files are never imported, so bytecode is left to the first import. It must then be
# cached, because the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: demo test test-quick test-package lint install

demo: install
	$(BIN)/headrace demo

test: install
	$(PYTEST)

test-quick: install
	$(PYTEST) -m "not slow"

test-package:
	PYTHON=$(PYTHON) tests/packaging.sh

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable ".[$(EXTRAS)]"
# The tests use TorchRec's CPU build where there is one. Its own requirements would pull the CUDA build.
ifeq ($(EXTRAS) $(shell uname -sm),dev Linux x86_64)
	$(PIP_INSTALL) pyre-extensions tensordict
	$(PIP_INSTALL) --no-deps torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0
endif
	touch $@
