PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt -e
REQUIREMENTS := pyproject.toml constraints.txt
LOWEST := $(VENV)-lowest
CODE := $(wildcard src tests benchmarks examples)
SMOKE_TESTS := tests/test_smoke.py $(addprefix tests/cli/test_cli_,images.py labels.py run.py)

.PHONY: demo test test-all test-lowest test-package test-platforms lint
# Two runs of pip must not share an environment.
.NOTPARALLEL:

demo: $(VENV)/.installed
	$(BIN)/depthwise bench mobilenet_v2

test: $(VENV)/.has-opencl
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-all: $(VENV)/.has-opencl
	$(BIN)/python -m pytest -n 2 --dist worksteal --full

# A smoke test with each dependency at its lower bound. Those releases have wheels for Python 3.11.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python -m pytest $(SMOKE_TESTS)

# It makes an environment of its own, outside the checkout.
test-package: | $(BIN)/pip
	$(BIN)/python tests/support/packaging_check.py

# The installed package on other processors and Pythons. PARTS="a76 windows" runs only those; windows is no default.
test-platforms: $(VENV)/.installed-test
	$(BIN)/python tests/platforms/run.py $(PARTS)

# mypy reads the types of the optional packages, which the test extra brings.
lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check $(CODE)
	$(BIN)/ruff format --check $(CODE)
	$(BIN)/mypy
	$(BIN)/lint-imports

# pip is the last thing that venv writes, so a half-made environment is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "depthwise needs Python 3.11 or later, and '$(PYTHON) --version' says: $$($(PYTHON) --version 2>&1 | head -n 1)"; \
		echo "Name a newer one, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; \
		exit 1; } >&2
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(REQUIREMENTS) | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.has-opencl: $(VENV)/.installed-test
	$(BIN)/python tests/support/newer_pocl.py
	@touch $@

$(LOWEST)/.installed: pyproject.toml tests/support/lowest_versions.py | $(BIN)/pip
	$(BIN)/python -m venv --clear $(LOWEST)
	$(BIN)/python tests/support/lowest_versions.py > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --disable-pip-version-check -r $(LOWEST)/requirements.txt -e .
	$(LOWEST)/bin/python tests/support/newer_pocl.py
	@touch $@

$(VENV)/.installed-%: $(REQUIREMENTS) | $(BIN)/pip
	$(INSTALL) '.[$*]'
	@touch $@
