PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
KERNELS := $(wildcard serving/mtnlg_serve/backends/cpu/kernels/* training/mtnlg_train/layers/kernels/*)
KERNELS += $(wildcard core/mtnlg/native/*.h) core/mtnlg/native/variants.py

.PHONY: setup demo test test-install lint

setup: $(VENV)/installed

# torch goes in first, so that DeepSpeed does not pull in another release.
$(VENV)/installed: pyproject.toml setup.py $(KERNELS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[test]'
	touch $@

demo: setup
	$(BIN)/python -m mtnlg_serve.demo

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) tests/install.sh

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
