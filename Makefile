# Every target sets up what it needs, in .venv.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
EDITABLE := --config-settings build-dir=build/editable --editable
PYTEST := $(BIN)/python -m pytest
C_SOURCES := CMakeLists.txt $(shell find native -type f ! -name '*.py' ! -name '*.pyc') $(wildcard packaging/systemd/*)

.PHONY: demo test test-system chaos bench lint dev everything deb clean

demo: $(VENV)/.package ## Several cameras share one model through a private daemon.
	$(BIN)/tensord demo
	@echo "To have the tensord command in this shell: . $(BIN)/activate"

test: $(VENV)/.package $(VENV)/.test ## Tests that lack the corpus, a runtime or a tool are skipped.
	$(PYTEST) -n auto --maxprocesses 4 -m 'not system'

test-system: $(VENV)/.package $(VENV)/.test ## The slow tests: installs, sanitizers, emulators, containers.
	$(PYTEST) -n 2 --dist loadgroup -m system

chaos: $(VENV)/.package $(VENV)/.test ## Ten minutes of random kills. TENSORD_CHAOS_SEED picks others.
	TENSORD_CHAOS_SECONDS=600 $(PYTEST) -rP tests/daemon/test_chaos.py

bench: everything $(VENV)/.bench build/triton/.installed ## Rewrite the figures of docs/performance.md. Needs the corpus.
	$(BIN)/python -m tests.benchmarks $(ONLY)

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

dev: $(VENV)/.package $(VENV)/.test $(VENV)/.dev ## Add the usual runtimes, the oracles and the linters.

everything: dev $(VENV)/.everything ## Add every runtime, so that no test is skipped for lack of one.

deb: ## Debian packages, in dist/. docs/deployment.md lists what the build needs.
	packaging/debian/build dist

clean:
	rm -rf $(VENV) build dist

$(VENV)/.created:
	@echo "Setting up $(VENV) and building the C kernels. The first time takes a minute or two."
	$(PYTHON) -m venv $(VENV)
	$(PIP) install 'pip>=25.1'
	touch $@

# pip leaves an editable install without bytecode, and where Python may not write it, every worker starts slower.
$(VENV)/.package: pyproject.toml $(C_SOURCES) | $(VENV)/.created
	$(PIP) install $(EDITABLE) .
	$(BIN)/python -m compileall -q shm client/tensord native drivers daemon
	touch $@

$(VENV)/.test: pyproject.toml | $(VENV)/.created
	$(PIP) install --group test
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.package
	$(PIP) install --group lint --group oracles $(EDITABLE) '.[standard,kserve]'
	touch $@

$(VENV)/.everything: pyproject.toml | $(VENV)/.dev
	$(PIP) install --group heavy $(EDITABLE) '.[openvino,mnn,torch,systemd]'
	touch $@

$(VENV)/.bench: pyproject.toml | $(VENV)/.everything
	$(PIP) install --group bench
	touch $@

# Triton's wheel needs numpy 1, so it gets an environment of its own.
build/triton/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet nvidia-pytriton==0.7.0 ai-edge-litert==2.4.1
	touch $@
