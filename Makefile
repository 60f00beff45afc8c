PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench bundle

demo: $(VENV)/.installed
	@$(BIN)/racktel demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict racktel receivers
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/racktel components --markdown > docs/reference.md

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.daos_to_otlp
	$(BIN)/python -m benchmarks

bundle: | $(BIN)/python
	rm -rf build/lib build/wheel
	$(BIN)/python -m pip wheel -q --no-deps -w build/wheel .
	packaging/bundle build/wheel/*.whl dist/racktel-$$(uname -m).tar.gz

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "racktel needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -qq -c constraints.txt -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -qq -c constraints.txt -e '.[dev]'
	@touch $@ $(VENV)/.installed
