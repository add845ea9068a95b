# Every target makes the environment that it needs, and brings it up to date when pyproject.toml changes.
PYTHON ?= python3
TORCH ?= torch==2.13.0
JOBS ?= 2
ARGS ?=

BIN := .venv/bin
XLA := .venv-xla/bin
PYTEST := -m pytest -n $(JOBS) --dist loadgroup
PACKAGING := pyproject.toml hatch_build.py hydra_plugins/xltrain_launcher/__init__.py

.PHONY: demo test lint demo-xla test-xla test-gpu bench soak

demo: .venv/.has-core
	$(BIN)/python -m xltrain experiment=mnist_iter $(ARGS)

test: lint
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m "not xla" $(ARGS)

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo-xla: .venv-xla/.has-xla
	$(XLA)/python -m xltrain experiment=mnist_iter accel=xla_cpu $(ARGS)

test-xla: .venv-xla/.has-xla
	OMP_NUM_THREADS=1 PJRT_DEVICE=CPU $(XLA)/python $(PYTEST) -m xla $(ARGS)

test-gpu: .venv/.has-dev
	$(BIN)/python -m pytest -m gpu -rs $(ARGS)

bench: .venv/.has-bench .venv-xla/.has-xla
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.soak $(ARGS)

.venv/pyvenv.cfg .venv-xla/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

.venv/.has-core: $(PACKAGING) | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable .
	@touch $@

.venv/.has-%: $(PACKAGING) | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	@touch $@

.venv-xla/.has-xla: $(PACKAGING) | .venv-xla/pyvenv.cfg
	$(XLA)/python -m pip install --quiet --editable ".[xla,test]"
	@touch $@
