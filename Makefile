# Each command first installs what it needs into .venv.
#   make demo        run the bundled counterfactual job
#   make test        run the test suite; ARGS goes to pytest
#   make test-hosts  also the slow faults on several hosts; needs root, nft and weed
#   make lint        check style, types and the import rules
#   make develop     only install

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install -qq --editable

# Otherwise each of the many processes that Ray and the tests start compiles the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-hosts lint develop

demo: .venv/installed
	$(BIN)/optworkers demo

test: develop
	$(BIN)/python -m pytest $(ARGS)

test-hosts: develop
	$(BIN)/python -m pytest tests/hosts/test_faults.py tests/hosts/long_outages.py $(ARGS)

lint: develop
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

develop: .venv/installed-dev

.venv/installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) ".[test,lint]"
	@touch $@ .venv/installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv
