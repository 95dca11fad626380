# `make demo` and `make test` set up .venv by themselves. `make PYTHON=python3.12 ...` picks the interpreter.
VENV ?= .venv
BIN := $(VENV)/bin
UV_VERSION := 0.13.15

# The first Python from 3.$(1) to 3.13. Where PYTHON is given, only that one counts.
supported = import sys; sys.exit(not (3, $(1)) <= sys.version_info[:2] <= (3, 13))
CANDIDATES := $(or $(PYTHON),python3 python3.13 python3.12 python3.11 python3.10)
python_from = $(shell for p in $(CANDIDATES); do $$p -c '$(call supported,$(1))' 2>/dev/null && echo $$p && break; done)

# There are two stacks, `latest` and the older `locked`. A new environment gets the one that suits the machine,
# and keeps it until another is named.
INSTALLED := $(shell cat $(VENV)/.stack 2>/dev/null)
ifeq ($(STACK)$(INSTALLED),)
CHOICE := $(shell $(or $(call python_from,10),python3) scripts/choose_stack.py $(call python_from,11))
endif
STACK := $(or $(STACK),$(INSTALLED),$(firstword $(CHOICE)),latest)
LOCK_locked := requirements.lock
LOCK_latest := requirements-latest.lock
LOCK := $(or $(LOCK_$(STACK)),$(error STACK is '$(STACK)', but must be locked or latest))
READY := $(VENV)/.installed-$(STACK)

OLDEST_PYTHON := $(if $(filter latest,$(STACK)),11,10)
SUPPORTED := $(call supported,$(OLDEST_PYTHON))
BASE_PYTHON = $(call python_from,$(OLDEST_PYTHON))

.PHONY: install install-latest demo gpu-report test test-slow test-quick test-cuda test-published test-locked test-installs test-tpu llama-cpp lint lock

install: $(READY)

install-latest:
	$(MAKE) install STACK=latest

$(BIN)/uv:
	@test -n "$(BASE_PYTHON)" || { echo "Python 3.$(OLDEST_PYTHON) to 3.13 is needed: make PYTHON=/path/to/python" >&2; exit 2; }
	$(BASE_PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)

# A flash-attn that was built into the environment survives an update.
# A change of stack removes all that its lock lacks, since two releases of CUDA share files and flash-attn fits one torch.
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --no-deps
$(READY): pyproject.toml $(LOCK) | $(BIN)/uv
	@$(BIN)/python -c '$(SUPPORTED)' || { echo "The $(STACK) stack needs Python 3.$(OLDEST_PYTHON) to 3.13. Delete $(VENV), and run this again." >&2; exit 2; }
	$(if $(CHOICE),@echo "Installing the $(STACK) stack: $(wordlist 2,99,$(CHOICE))")
	rm -f $(VENV)/.installed*
	$(INSTALL) $(if $(filter-out $(STACK),$(INSTALLED)),--exact) -r $(LOCK) -e .
	$(INSTALL) --exact --target $(VENV)/embeddings -r tests/embeddings-$(STACK).lock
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

# The tests start hundreds of processes, and without bytecode each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# Four processes for two cores: much of the time goes to waiting for signals and outages.
test: lint
	$(BIN)/pytest -n 4 --dist worksteal

test-slow: $(READY)
	$(BIN)/pytest -n 4 --dist worksteal -m slow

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

# The published ModernBERT-base, which it downloads.
test-published: $(READY)
	$(BIN)/pytest -m published tests/encoders tests/inference/test_gguf.py

# The whole suite on the older stack, in an environment of its own.
LOCKED := $(VENV)/locked
test-locked:
	$(MAKE) install VENV=$(LOCKED) STACK=locked
	$(LOCKED)/bin/pytest -n 4 --dist worksteal -m "not compiled and not published"

# The manual's two installs without a clone, and their exports where there is only transformers 4, or 5.
test-installs: $(BIN)/uv
	$(BIN)/python scripts/check_installs.py --python $(BASE_PYTHON)

# The tests of `export --gguf` run llama.cpp if it is here, or on the PATH. This needs micromamba.
llama-cpp: | $(BIN)/uv
	test -d $(VENV)/llama.cpp || micromamba create --quiet --yes --prefix $(abspath $(VENV))/llama.cpp --channel conda-forge 'llama.cpp>=9222=cpu*'

# device=tpu on XLA's CPU runtime. torch-xla is installed apart, since Composer imports it whenever it is there.
test-tpu:
	$(MAKE) install VENV=$(LOCKED) STACK=locked
	$(LOCKED)/bin/uv pip install --python $(LOCKED)/bin/python --no-deps --target $(LOCKED)/xla torch-xla==2.7.0
	LD_LIBRARY_PATH=$$($(LOCKED)/bin/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))') \
		PYTHONPATH=$(abspath $(LOCKED))/xla PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 CPU_NUM_DEVICES=2 $(LOCKED)/bin/pytest tests/tpu/test_tpu.py

COMPILE := $(BIN)/uv pip compile pyproject.toml --universal --no-header --no-annotate --quiet --group dev --extra ray
lock: | $(BIN)/uv
	$(COMPILE) --python-version 3.10 -o requirements.lock
	$(COMPILE) --python-version 3.10 --group embeddings -c requirements.lock | grep -vxFf requirements.lock > tests/embeddings-locked.lock
	$(COMPILE) --python-version 3.11 --override requirements-latest.in -o requirements-latest.lock
	$(COMPILE) --python-version 3.11 --override requirements-latest.in --group embeddings -c requirements-latest.lock | grep -vxFf requirements-latest.lock > tests/embeddings-latest.lock
