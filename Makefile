# `make demo` and `make test` set up .venv by themselves. `make PYTHON=python3.12 ...` picks the interpreter.
VENV ?= .venv
BIN := $(VENV)/bin
UV_VERSION := 0.13.15

# There are two stacks, `locked` and `latest`. An environment keeps the one that it has until another is named.
INSTALLED := $(shell cat $(VENV)/.stack 2>/dev/null || echo locked)
STACK ?= $(INSTALLED)
LOCK_locked := requirements.lock
LOCK_latest := requirements-latest.lock
LOCK := $(or $(LOCK_$(STACK)),$(error STACK is '$(STACK)', but must be locked or latest))
READY := $(VENV)/.installed-$(STACK)

OLDEST_PYTHON := $(if $(filter latest,$(STACK)),11,10)
SUPPORTED := import sys; sys.exit(not (3, $(OLDEST_PYTHON)) <= sys.version_info[:2] <= (3, 12))
PYTHON ?= $(shell for p in python3 python3.12 python3.11 python3.10; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)

.PHONY: install install-latest demo gpu-report test test-cuda test-latest test-quick test-transformers5 test-tpu lint lock

install: $(READY)

# The newest torch and transformers, over the caps of Composer and Streaming. RTX 50-series and B200 cards need them.
install-latest:
	$(MAKE) install STACK=latest

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "Python 3.$(OLDEST_PYTHON) to 3.12 is needed: make PYTHON=/path/to/python" >&2; exit 2; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)

# A flash-attn that was built into the environment survives an update.
# A change of stack removes all that its lock lacks, since two releases of CUDA share files and flash-attn fits one torch.
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --no-deps
$(READY): pyproject.toml $(LOCK) | $(BIN)/uv
	@$(BIN)/python -c '$(SUPPORTED)' || { echo "The $(STACK) stack needs Python 3.$(OLDEST_PYTHON) to 3.12. Delete $(VENV), and run this again." >&2; exit 2; }
	rm -f $(VENV)/.installed*
	$(INSTALL) $(if $(filter-out $(INSTALLED),$(STACK)),--exact) -r $(LOCK) -e .
	$(INSTALL) --target $(VENV)/embeddings -r tests/embeddings.lock
	echo $(STACK) > $(VENV)/.stack
	touch $@

demo: $(READY)
	$(BIN)/python scripts/demo.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@if [ -x $(BIN)/hadolint ]; then set -x; $(BIN)/hadolint Dockerfile; else echo "Dockerfile: not linted on this system"; fi

# Four processes for two cores: much of the time goes to waiting for signals and outages.
test: lint
	$(BIN)/pytest -n 4 --dist worksteal

# The parts that take seconds: the model, recipes, readers, the pinned curves, and one-process runs of each task.
QUICK := config curves data/test_order.py encoders/test_interface.py evaluation/test_comparisons.py \
	evaluation/test_scorers.py inference/test_predict.py labelled model optim/test_muon.py readers \
	suites/test_suite_file.py suites/test_tables.py training/test_guards.py
test-quick: lint
	$(BIN)/pytest -n 2 --dist worksteal $(addprefix tests/,$(QUICK))

# On a rented card: doctor, the GPU tests, the step benchmark and a short training, in under 9 minutes. It installs nothing.
gpu-report:
	$(or $(wildcard $(BIN)/python),python3) scripts/gpu_report.py $(ARGS)

# The compiled GPU path, on a mock CUDA driver. It needs gcc and no GPU.
test-cuda: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal tests/mock_gpu -m "compiled or not compiled"

# The whole suite on the latest stack, in an environment of its own.
test-latest:
	$(MAKE) install VENV=$(VENV)/latest STACK=latest
	$(VENV)/latest/bin/pytest -n 3 --dist worksteal

# The model and its exports under transformers 5, in an environment without this package.
test-transformers5: $(READY)
	$(PYTHON) -m venv $(VENV)/transformers5
	$(VENV)/transformers5/bin/pip install --quiet torch==2.13.0 "transformers>=5,<6" sentence-transformers peft pytest
	PYTHONPATH=src $(VENV)/transformers5/bin/pytest --noconftest tests/model/test_modeling.py tests/model/test_ops.py
	OTHER_PYTHON=$(abspath $(VENV))/transformers5/bin/python $(BIN)/pytest tests/inference -k without_this_package

# device=tpu on XLA's CPU runtime. torch-xla is installed apart, since Composer imports it whenever it is there.
test-tpu: $(READY)
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --target $(VENV)/xla torch-xla==2.7.0
	LD_LIBRARY_PATH=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))') \
		PYTHONPATH=$(abspath $(VENV))/xla PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 CPU_NUM_DEVICES=2 $(BIN)/pytest tests/tpu/test_tpu.py

COMPILE := $(BIN)/uv pip compile pyproject.toml --universal --no-header --no-annotate --quiet --group dev
lock: | $(BIN)/uv
	$(COMPILE) --python-version 3.10 -o requirements.lock
	$(COMPILE) --python-version 3.10 --group embeddings -c requirements.lock | grep -vxFf requirements.lock > tests/embeddings.lock
	$(COMPILE) --python-version 3.11 --override requirements-latest.in -o requirements-latest.lock
