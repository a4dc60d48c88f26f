PYTHON ?= python3
BIN := .venv/bin
# The tests' models are too small to use a second thread, so the cores go to more workers.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-integration pytest lint docs

demo: .venv/.installed
	$(BIN)/sapwood train quickstart

test: .venv/.installed-dev
	$(PYTEST) -m "not integration"

test-integration: .venv/.installed-dev
	$(PYTEST) -m integration

# For .ci/test, which chooses the tests in ARGS.
pytest:
	$(PYTEST) $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the manual's tables of keys, presets, flags and public names from the source.
docs: .venv/.installed-dev
	$(BIN)/python -m docs.generate

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Sapwood needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt $(wildcard tests/peers/*.txt) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --constraint constraints.txt --no-deps bfcl-eval  # its pins are for running the leaderboard
	$(BIN)/python -m tests.support.peers
	@touch $@ .venv/.installed
