PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OUT ?= out
STEPS ?= first second

.PHONY: demo test build bench gpu-check gpu-rehearsal package-check isa-check

demo: $(VENV)/examples.installed
	$(BIN)/python examples/demo.py

# The files run in their own order, since xdist would leave the few slowest tests to the end.
test: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# Recompiles only what changed, where the install below starts afresh.
build:
	$(BIN)/python setup.py -q build_ext --inplace
	touch -c $(VENV)/dev.installed $(VENV)/examples.installed

bench: $(VENV)/dev.installed
	$(BIN)/pytest benchmarks --benchmark-columns=median,iqr --benchmark-max-time=0.2

# Offline, on the packages that $(PYTHON) already has.
gpu-check:
	$(PYTHON) scripts/gpu_check.py --out "$(OUT)" --steps $(STEPS)

gpu-rehearsal: $(VENV)/dev.installed
	$(BIN)/python scripts/gpu_check.py --out "$(OUT)" --steps $(STEPS) --rehearse

package-check:
	scripts/package_check.sh

isa-check: $(VENV)/dev.installed
	$(BIN)/pytest -q tests/native/other_processors.py

$(VENV)/%.installed: pyproject.toml setup.py $(shell find csrc -type f)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e ".[$*]"
	touch $@
