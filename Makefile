# Every target sets up what it needs, in .venv.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest
C_SOURCES := CMakeLists.txt $(shell find native -type f ! -name '*.py' ! -name '*.pyc') $(wildcard packaging/systemd/*)

.PHONY: demo test test-system lint dev clean

demo: $(VENV)/.package ## Several cameras share one model through a private daemon.
	$(BIN)/tensord demo

test: $(VENV)/.package $(VENV)/.test ## Tests that lack the corpus, a runtime or a tool are skipped.
	$(PYTEST) -n auto --maxprocesses 4 -m 'not system'

test-system: $(VENV)/.package $(VENV)/.test ## The slow tests: installs, sanitizers, emulators, containers.
	$(PYTEST) -n 2 --dist loadgroup -m system

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

dev: $(VENV)/.package $(VENV)/.test $(VENV)/.dev ## Add the runtimes, the oracles and the linters.

clean:
	rm -rf $(VENV) build dist

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install 'pip>=25.1'
	touch $@

$(VENV)/.package: pyproject.toml $(C_SOURCES) | $(VENV)/.created
	$(PIP) install --editable . --config-settings build-dir=build/editable
	touch $@

$(VENV)/.test: pyproject.toml | $(VENV)/.created
	$(PIP) install --group test
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.package
	$(PIP) install --group lint --group oracles --editable '.[standard]' --config-settings build-dir=build/editable
	touch $@
