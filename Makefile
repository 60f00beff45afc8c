# python3, or a newer one beside it where that is too old.
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PYTHON ?= $(shell for name in python3 python3.15 python3.14 python3.13 python3.12 python3.11; do \
	$$name $(NEW_ENOUGH) 2>/dev/null && break; done; echo $$name)
VENV ?= .venv
BIN := $(VENV)/bin

ifeq ($(origin PYTHON),command line)
ifneq ($(wildcard $(BIN)/python),)
ifneq ($(shell $(PYTHON) -V),$(shell $(BIN)/python -V))
$(error $(VENV) has another Python than $(PYTHON); remove it, or add VENV=FOLDER)
endif
endif
endif

.PHONY: demo test test-hosts test-hosts-core collector-check lint docs bench bundle

demo: $(VENV)/.installed
	@$(BIN)/racktel demo

# Tests wait about as long as they compute, so four workers suit two cores.
test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 4 --dist loadfile

# On real systemd and real Kubernetes, in containers. They need root and ../shared/docker.
test-hosts: $(VENV)/.installed-dev
	RACKTEL_TEST_HOSTS=all $(BIN)/pytest -q tests/conformance/hosts

test-hosts-core: $(VENV)/.installed-dev
	RACKTEL_TEST_HOSTS=core $(BIN)/pytest -q tests/conformance/hosts

collector-check: $(VENV)/.installed-dev
	OTELCOL=$${OTELCOL:-$$(benchmarks/collector/build full)} $(BIN)/pytest -q -k like_collector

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

bundle:
	packaging/bundle dist/racktel-$$(uname -m).tar.gz

$(BIN)/python:
	@$(PYTHON) $(NEW_ENOUGH) || { echo "racktel needs Python 3.11 or later: add PYTHON=PATH" >&2; exit 2; }
	@echo "Setting up $(VENV); this takes a minute, once."
	@$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -qq -c constraints.txt -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -qq -c constraints.txt -e '.[dev]'
	@touch $@ $(VENV)/.installed
