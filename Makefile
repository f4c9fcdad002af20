# Every target sets up what it needs, in .venv.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip --quiet --disable-pip-version-check install $(addprefix --constraint=,$(CONSTRAINTS))
EDITABLE := --config-settings build-dir=$(VENV)/build --editable
PYTEST := $(BIN)/python -m pytest
C_SOURCES := CMakeLists.txt $(shell find native -type f ! -name '*.py' ! -name '*.pyc') $(wildcard packaging/systemd/*)
OLDEST_PYTHON := 3.10
# The newest for which LiteRT and ONNX Runtime have wheels.
NEWEST_PYTHON := 3.14

.PHONY: demo demo-web test test-system test-newest test-oldest chaos corpus bench lint dev everything deb clean

demo: $(VENV)/.package ## Several cameras share one model through a private daemon.
	$(BIN)/tensord demo
	@echo "To have the tensord command in this shell: . $(BIN)/activate"

demo-web: $(VENV)/.web ## The live page, with cameras of its own.
	$(BIN)/tensord demo --web

test: $(VENV)/.package $(VENV)/.test ## Tests that lack the corpus, a runtime or a tool are skipped.
	$(PYTEST) -n auto --maxprocesses 4 -m 'not system'

test-system: $(VENV)/.package $(VENV)/.test ## The slow tests: installs, sanitizers, emulators, containers.
	$(PYTEST) -n 2 --dist loadgroup -m system

test-newest: build/python-$(NEWEST_PYTHON) ## `make test` on conda-forge's newest Python. Needs micromamba.
	$(MAKE) PYTHON=$</bin/python VENV=build/newest build/newest/.light test

test-oldest: build/python-$(OLDEST_PYTHON) build/floors.txt ## The same on the oldest, with each dependency at its floor.
	$(MAKE) PYTHON=$</bin/python VENV=build/oldest CONSTRAINTS=build/floors.txt build/oldest/.light test

chaos: $(VENV)/.package $(VENV)/.test ## Fifteen minutes of random kills and bad neighbours. TENSORD_CHAOS_SEED picks others.
	TENSORD_CHAOS_SECONDS=300 $(PYTEST) -rP tests/daemon/test_chaos.py

corpus: dev ## Download and verify the real models, photos and clips, without which many tests are skipped.
	$(BIN)/python -m tests.corpus

bench: everything $(VENV)/.bench build/triton/.installed ## Rewrite the figures of docs/performance.md. Needs the corpus.
	$(BIN)/python -m tests.benchmarks $(ONLY)

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

dev: $(VENV)/.package $(VENV)/.test $(VENV)/.dev ## Add the usual runtimes, the oracles and the linters.

everything: dev $(VENV)/.everything ## Add every runtime, so that no test is skipped for lack of one.

deb: ## Debian packages, in dist/. docs/guide/deployment.md lists what the build needs.
	packaging/debian/build dist

clean:
	rm -rf $(VENV) build dist

$(VENV)/.created:
	@echo "Setting up $(VENV) and building the C kernels. The first time takes a minute or two."
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	touch $@

# pip leaves an editable install without bytecode, and where Python may not write it, every worker starts slower.
$(VENV)/.package: pyproject.toml $(C_SOURCES) | $(VENV)/.created
	$(INSTALL) $(EDITABLE) .
	$(BIN)/python -m compileall -q shm client/tensord native drivers daemon
	touch $@

$(VENV)/.web: pyproject.toml $(VENV)/.package
	$(INSTALL) $(EDITABLE) '.[web]'
	touch $@

$(VENV)/.test: pyproject.toml | $(VENV)/.created
	$(INSTALL) --group test
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.package
	$(INSTALL) --group lint --group oracles $(EDITABLE) '.[standard,quantize,kserve,mqtt]'
	touch $@

$(VENV)/.everything: pyproject.toml | $(VENV)/.dev
	$(INSTALL) --group heavy $(EDITABLE) '.[openvino,mnn,torch,systemd]'
	$(INSTALL) --group programs --no-deps --upgrade --target $(VENV)/programs
	touch $@

# Every runtime but PyTorch, whose older releases bring gigabytes of CUDA with them.
$(VENV)/.light: pyproject.toml | $(VENV)/.package
	$(INSTALL) --group oracles $(EDITABLE) '.[standard,quantize,kserve,mqtt,openvino,mnn,systemd]'
	touch $@

build/python-%:
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge python=$*

# Turns each `name>=version` of the dependencies and the extras into `name==version`, but for those of newer Pythons.
build/floors.txt: pyproject.toml
	mkdir -p $(@D)
	sed -n '/^dependencies/,/^\[project.scripts/p' $< | grep -v 'python_version >=' | \
		grep -oE '[[:alnum:]-]+>=[0-9.]+' | sed 's/>=/==/' > $@

$(VENV)/.bench: pyproject.toml | $(VENV)/.everything
	$(INSTALL) --group bench
	touch $@

# Triton's wheel needs numpy 1, so it gets an environment of its own.
build/triton/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet nvidia-pytriton==0.7.0 ai-edge-litert==2.4.1
	touch $@
