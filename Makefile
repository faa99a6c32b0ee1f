# The Python that .python-version names, or else the machine's own. In this folder pyenv would refuse to run that.
WHERE := -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell python$(file < .python-version) $(WHERE) 2>/dev/null || (cd / && python3 $(WHERE)))
VENV := .venv
BIN := $(VENV)/bin
OUT ?= out
STEPS ?= first second
# The files run in their own order, since xdist would leave the few slowest tests to the end.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder
GPU_CHECK := scripts/gpu_check.py --out "$(OUT)" --steps $(STEPS)
REHEARSAL := build/rehearsal

.PHONY: demo test quick lint build bench gpu-check gpu-rehearsal package-check isa-check

demo: $(VENV)/examples.installed
	$(BIN)/python examples/demo.py

test: lint
	$(PYTEST)

quick: $(VENV)/dev.installed
	$(PYTEST) -m "not slow"

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Recompiles only what changed, where the install below starts afresh.
build:
	$(BIN)/python setup.py -q build_ext --inplace
	touch -c $(VENV)/dev.installed $(VENV)/examples.installed

bench: $(VENV)/dev.installed
	$(BIN)/pytest benchmarks --benchmark-columns=median,iqr --benchmark-max-time=0.2

# Offline, on the packages that the active Python already has.
gpu-check: PYTHON = python3
gpu-check:
	$(PYTHON) $(GPU_CHECK)

gpu-rehearsal:
	uv venv -q --allow-existing --python 3.12 $(REHEARSAL)
	uv pip install -q --python $(REHEARSAL) -r scripts/gpu_machine.txt
	$(REHEARSAL)/bin/python -m tests.native.standin --devices 1 $(GPU_CHECK)

package-check:
	scripts/package_check.sh

isa-check: $(VENV)/dev.installed
	$(BIN)/pytest -q tests/native/other_processors.py

$(VENV)/%.installed: pyproject.toml setup.py $(shell find csrc -type f)
	test -e $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e ".[$*]"
	touch $@
