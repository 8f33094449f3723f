PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
CLIENTS_VENV ?= .venv-clients
BIN := $(VENV)/bin
KERNELS := $(shell find serving/mtnlg_serve/backends/cpu/kernels training/mtnlg_train/layers/kernels -type f)
KERNELS += $(wildcard core/mtnlg/native/*.h) core/mtnlg/native/variants.py
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# Installs the checkout as $(1). torch goes in first, so that DeepSpeed does not pull in another release.
define install
test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
$(BIN)/python -m pip install --quiet $(TORCH)
$(BIN)/python -m pip install --quiet $(TORCH) --editable '$(1)'
endef

.PHONY: setup demo test test-quick test-clients test-install lint

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml setup.py $(KERNELS)
	$(call install,.[test])
	touch $@ $(VENV)/installed-base

$(VENV)/installed-base: pyproject.toml setup.py $(KERNELS)
	$(call install,.)
	touch $@

demo: $(VENV)/installed-base
	$(BIN)/python -m mtnlg_serve.demo

test: setup
	$(PYTEST)

test-quick: setup
	$(PYTEST) -m "not slow and not hub"

# These libraries pin their own releases of openai and others, so they get an environment of their own.
$(CLIENTS_VENV)/installed: tests/clients/requirements.txt
	test -x $(CLIENTS_VENV)/bin/python || $(PYTHON) -m venv $(CLIENTS_VENV)
	$(CLIENTS_VENV)/bin/python -m pip install --quiet --requirement $<
	touch $@

test-clients: setup $(CLIENTS_VENV)/installed
	MTNLG_CLIENTS_VENV=$(CLIENTS_VENV) $(BIN)/python -m pytest -m clients tests/clients

test-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) tests/install.sh

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
