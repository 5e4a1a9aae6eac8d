# Each target sets up what it needs in .venv. Choose the interpreter with `make PYTHON=python3.12 ...`.

PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
# More workers than cores, as most tests wait on timers.
WORKERS ?= 4

VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
C_SOURCES := $(shell find src -name '*.[ch]')

ENDS := test-oldest test-newest test-free-threaded

.PHONY: demo test test-versions $(ENDS) lint clean
.NOTPARALLEL:

demo: $(VENV)/$(if $(filter --finetune,$(ARGS)),.finetune,.demo) $(VENV)/.extension
	$(BIN)/ringlet demo $(ARGS)

# The tests start hundreds of processes, which would each compile the source if Python may not cache it.
test: $(VENV)/.dev $(VENV)/.extension
	$(BIN)/python -m compileall -q src lab tests
	$(BIN)/python -m lab.models
	$(BIN)/python -m lab.llama_cpp
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

test-versions: $(ENDS)

$(ENDS):
	bash .ci/versions $(@:test-%=%) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

clean:
	rm -rf $(VENV) .versions build dist wheelhouse src/*.egg-info src/ringlet/_native/*.so

$(BIN)/pip:
	$(if $(PYTHON),,$(error ringlet needs Python 3.11 or later, and none was found))
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.finetune: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e '.[$*]'
	@touch $@ $(VENV)/.extension

# torch goes first, so that the packages that depend on it accept the tested version.
$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) torch==2.13.0
	$(INSTALL) -e '.[dev]'
	@touch $@ $(VENV)/.demo $(VENV)/.finetune $(VENV)/.extension

# The old build goes first: the extension is optional, so a failed build would leave it in use.
$(VENV)/.extension: setup.py $(C_SOURCES) | $(BIN)/pip
	rm -f src/ringlet/_native/*.so
	$(INSTALL) --no-deps -e .
	@touch $@
