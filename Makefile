PYTHON ?= python3
ENVIRONMENT := .venv
CONSTRAINTS := constraints.txt
BIN := $(ENVIRONMENT)/bin
# On a machine with an NVIDIA GPU, add its extra: make demo EXTRAS=dev,cuda13
EXTRAS ?= dev
INSTALLED := $(ENVIRONMENT)/installed-$(EXTRAS)
# Most of the installed files are never imported, so bytecode is left to the first import. It must then be
# cached, because the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile --constraint $(CONSTRAINTS)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: demo docs test test-quick test-lowest test-newest test-package lint install

# The demo does not wait for the developers' tools to be installed.
DEMO_EXTRAS := serve,report
demo:
	@$(MAKE) --silent install EXTRAS=$(subst dev,$(DEMO_EXTRAS),$(EXTRAS))
	$(BIN)/python examples/demo.py

docs: install
	$(BIN)/mkdocs build --site-dir build/site

test: install
	$(PYTEST) $(PYTEST_ARGS)

test-quick: install
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

# These leave out the linters, whose own requirements would hide a floor.
test-lowest test-newest: test-%:
	$(PYTHON) -m venv --clear .venv-$*
	$(PYTHON) tests/versions.py $* $(if $(KEEP_TORCH),--keep-torch) > .venv-$*/constraints.txt
	$(MAKE) test ENVIRONMENT=.venv-$* CONSTRAINTS=.venv-$*/constraints.txt EXTRAS=$(subst dev,test,$(EXTRAS))

test-package:
	PYTHON=$(PYTHON) tests/packaging.sh

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	@echo "Installing Headrace with the extras $(EXTRAS) into $(ENVIRONMENT). This can take a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv $(ENVIRONMENT)
	$(PIP_INSTALL) --editable ".[$(EXTRAS)]"
# The tests use TorchRec's CPU build where there is one. Its own requirements would pull the CUDA build.
# Its FBGEMM loads only with the torch of constraints.txt.
ifeq ($(subst dev,test,$(EXTRAS)) $(shell uname -sm) $(shell grep ^torch== $(CONSTRAINTS)),test Linux x86_64 $(shell grep ^torch== constraints.txt))
	$(PIP_INSTALL) pyre-extensions tensordict
	$(PIP_INSTALL) --no-deps torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0
endif
	touch $@
