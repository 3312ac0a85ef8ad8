# make run | test | lint | bench. Each sets up what it needs. PYTHON=python3.13 picks the interpreter.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# The tests start hundreds of interpreters, and each would compile townsim again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint bench bench-tokens setup clean venv

run: .venv/run.ok
	$(BIN)/townsim run town --at 30 'town.weather = "storm_warning"'
	@echo "To watch a town live, intervene and fork: $(BIN)/townsim serve town"

# In the order of tests/conftest.py: by their number of tests, the slowest files would come last.
test: .venv/dev.ok
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/dev.ok
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# The peers have an environment of their own, and cave-agent needs Python 3.12.
BENCH_PYTHON ?= python3.12

bench: .venv-bench/made.ok
	PATH="$$PWD/.venv-bench/bin:$$PATH" python benchmarks/peers $(ARGS)

.venv-bench/made.ok: pyproject.toml constraints.txt benchmarks/peers/requirements.txt
	@"$(BENCH_PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null || { \
	  echo "The peers need Python 3.12 or newer. Try: make bench BENCH_PYTHON=python3.13" >&2; exit 1; }
	"$(BENCH_PYTHON)" -m venv --clear .venv-bench
	.venv-bench/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt \
	  -e . -r benchmarks/peers/requirements.txt
	@touch $@

# Concordia needs Python 3.12 too, and OASIS an older one. OASIS brings PyTorch, of several GB.
OASIS_PYTHON ?= python3.11

bench-tokens: .venv-concordia/made.ok .venv-oasis/made.ok
	.venv-concordia/bin/python benchmarks/tokens \
	  --concordia .venv-concordia/bin/python --oasis .venv-oasis/bin/python $(ARGS)

.venv-concordia/made.ok: pyproject.toml constraints.txt benchmarks/tokens/concordia.txt
	"$(BENCH_PYTHON)" -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet -c constraints.txt -e . -r benchmarks/tokens/concordia.txt
	@touch $@

.venv-oasis/made.ok: benchmarks/tokens/oasis.txt
	"$(OASIS_PYTHON)" -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet -r benchmarks/tokens/oasis.txt
	@touch $@

setup: .venv/dev.ok

clean:
	rm -rf .venv .venv-bench .venv-concordia .venv-oasis build dist *.egg-info

# Each .ok file is written last, so an interrupted step is run again.
.venv/run.ok: .venv/made.ok pyproject.toml constraints.txt
	$(INSTALL) -c constraints.txt -e .
	@touch $@

.venv/dev.ok: .venv/made.ok pyproject.toml constraints.txt
	$(INSTALL) -c constraints.txt -e '.[test,dev]'
	@touch $@ .venv/run.ok

# The environment is made anew if it is unfinished, was moved, has lost its interpreter, or was
# made by another one than PYTHON= names.
WHICH := import sys; print(sys.base_prefix, sys.version)
MADE_BY := $(if $(filter file,$(origin PYTHON)),$(BIN)/python,$(PYTHON))

.venv/made.ok: venv
	@if [ ! -x $(BIN)/python ] || \
	    [ "$$(cat $@ 2>/dev/null)" != "$$(pwd -P; "$(MADE_BY)" -c '$(WHICH)' 2>/dev/null)" ]; then \
	  "$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	    found=$$("$(PYTHON)" -V 2>&1) || found="not found"; \
	    echo "townsim needs Python 3.11 or newer, and $(PYTHON) is $$found. Try: make PYTHON=python3.12" >&2; \
	    exit 1; }; \
	  echo "Setting up .venv, which takes a minute the first time"; \
	  rm -rf .venv && "$(PYTHON)" -m venv .venv && { pwd -P; $(BIN)/python -c '$(WHICH)'; } > $@; \
	fi
