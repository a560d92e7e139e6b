PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
UV := $(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt
# uv is minutes quicker, but does not read pip's settings, such as a mirror.
install = @echo "Installing in $(VENV)"; ($(PIP) uv && $(UV) $(2) $(1)) || $(PIP) $(1)

.PHONY: demo test test-rest test-slow test-all test-versions gpu-check docs notebooks lint clean

demo: $(VENV)/.installed
	$(BIN)/python -m experiments.demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 -m 'not wide and not slow and not installed'

test-rest: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 -m 'wide or slow or installed'

test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 -m slow

test-all: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2

# These two set up no .venv: one makes its own environments, and the other uses what is there.
test-versions:
	$(PYTHON) -m checks.versions $(addprefix --stack=,$(STACK)) $(ARGS)

gpu-check:
	$(PYTHON) -m checks.gpu $(ARGS)

docs: $(VENV)/.installed-dev
	$(BIN)/zensical build --strict --clean

notebooks: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 -m installed

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

clean:
	rm -rf $(VENV) dist

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cvljax needs Python 3.11 or later; try make PYTHON=python3.12" or 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,-e .)
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,-e '.[dev]',--compile-bytecode)
	touch $(VENV)/.installed $@
