# Every target makes the environment that it needs, and brings it up to date when pyproject.toml changes.
PYTHON ?= python3
TORCH ?= torch==2.13.0
JOBS ?= 2
ARGS ?=

BIN := .venv/bin
XLA := .venv-xla/bin
# The tests start many Pythons, which should find each other's bytecode.
TESTING := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=
# XLA partitions and fuses as usual, but spends no time on tuning the machine code of the tests' tiny graphs.
QUICK_COMPILES := XLA_FLAGS="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
PYTEST := -m pytest -n $(JOBS) --dist loadgroup
LIBRARIES := tests/libraries
PACKAGING := pyproject.toml hatch_build.py hydra_plugins/xltrain_launcher/__init__.py

.PHONY: demo test test-all test-slow lint demo-xla test-xla test-gpu bench soak environments

demo: .venv/.has-core
	$(BIN)/python -m xltrain experiment=mnist_iter $(ARGS)

test: lint
	$(TESTING) $(BIN)/python $(PYTEST) -m "not slow and not xla" $(ARGS)

# All that `test` leaves out.
test-all: test-slow test-xla

test-slow: .venv/.has-libraries
	$(TESTING) $(BIN)/python $(PYTEST) -m "slow and not xla" $(ARGS)

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo-xla: .venv-xla/.has-xla
	$(XLA)/python -m xltrain experiment=mnist_iter accel=xla_cpu $(ARGS)

test-xla: .venv-xla/.has-xla
	$(TESTING) $(QUICK_COMPILES) PJRT_DEVICE=CPU $(XLA)/python $(PYTEST) -m xla $(ARGS)

test-gpu: .venv/.has-dev
	$(BIN)/python -m pytest -m gpu -rs $(ARGS)

bench: .venv/.has-bench .venv-xla/.has-xla
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.soak $(ARGS)

environments: .venv/.has-libraries .venv-xla/.has-xla

.venv/pyvenv.cfg .venv-xla/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

.venv/.has-core: $(PACKAGING) | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable .
	@touch $@

.venv/.has-libraries: $(LIBRARIES)/requirements.txt $(LIBRARIES)/requirements-no-deps.txt .venv/.has-dev
	$(BIN)/python -m pip install --quiet --no-deps -r $(LIBRARIES)/requirements-no-deps.txt
	$(BIN)/python -m pip install --quiet --no-warn-conflicts "$(TORCH)" -r $(LIBRARIES)/requirements.txt
	@touch $@

.venv/.has-%: $(PACKAGING) | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	@touch $@

.venv-xla/.has-xla: $(PACKAGING) | .venv-xla/pyvenv.cfg
	$(XLA)/python -m pip install --quiet --editable ".[xla,test]"
	@touch $@
