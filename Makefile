# Every target sets up .venv first, and does so again only when the requirements change.
PYTHON ?= python3
EXTRAS ?= test,lint,sentencepiece
# CI sets this empty, and so runs the slow tests too.
MARKS ?= not slow
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
comma := ,
installed = .venv/.installed-$(subst $(comma),-,$(1))

.PHONY: quickstart test lint install clean

quickstart: $(call installed,)
	$(BIN)/jaxlm run quickstart --out runs/quickstart

test: install
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m '$(MARKS)' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(call installed,$(EXTRAS))

clean:
	rm -rf .venv .pytest_cache .mypy_cache .ruff_cache .import_linter_cache

# Not bin/python, which a failed `venv` leaves behind.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxlm needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

$(call installed,): pyproject.toml constraints.txt | $(BIN)/pip
	@echo 'Installing into .venv. The first time takes a few minutes.'
	$(INSTALL) .
	@touch $@

$(call installed,$(EXTRAS)): pyproject.toml constraints.txt | $(BIN)/pip
	@echo 'Installing into .venv, with $(EXTRAS). The first time takes a few minutes.'
	$(INSTALL) '.[$(EXTRAS)]'
	@touch $@ $(call installed,)
