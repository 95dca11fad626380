# `make demo` and `make test` set up .venv by themselves. `make PYTHON=python3.12 ...` picks the interpreter.
SUPPORTED := import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))
PYTHON ?= $(shell for p in python3 python3.12 python3.11 python3.10; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
UV_VERSION := 0.13.15
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test test-transformers5 test-tpu lint lock

install: $(READY)

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "Python 3.10, 3.11 or 3.12 is needed: make PYTHON=/path/to/python" >&2; exit 2; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)

# `install`, not `sync`, so that a flash-attn built into .venv survives.
$(READY): pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode -r requirements.lock -e .
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --no-deps --target .venv/embeddings -r tests/embeddings.lock
	touch $@

demo: $(READY)
	$(BIN)/python scripts/demo.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@if [ -x $(BIN)/hadolint ]; then set -x; $(BIN)/hadolint Dockerfile; else echo "Dockerfile: not linted on this system"; fi

# Three processes for two cores: a third of the time goes to waiting for signals and outages.
test: lint
	$(BIN)/pytest -n 3 --dist worksteal

# The model and its exports on a stack that Composer does not allow, in an environment without this package.
test-transformers5: $(READY)
	$(PYTHON) -m venv .venv/transformers5
	.venv/transformers5/bin/pip install --quiet torch==2.13.0 "transformers>=5,<6" sentence-transformers pytest
	PYTHONPATH=src .venv/transformers5/bin/pytest --noconftest tests/model/test_modeling.py tests/model/test_ops.py
	OTHER_PYTHON=$(CURDIR)/.venv/transformers5/bin/python $(BIN)/pytest tests/inference -k without_this_package

# device=tpu on XLA's CPU runtime. torch-xla is installed apart, since Composer imports it whenever it is there.
test-tpu: $(READY)
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --target .venv/xla torch-xla==2.7.0
	LD_LIBRARY_PATH=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))') \
		PYTHONPATH=$(CURDIR)/.venv/xla PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 CPU_NUM_DEVICES=2 $(BIN)/pytest tests/tpu/test_tpu.py

COMPILE := $(BIN)/uv pip compile pyproject.toml --universal --python-version 3.10 --no-header --no-annotate --quiet
lock: | $(BIN)/uv
	$(COMPILE) --group dev -o requirements.lock
	$(COMPILE) --group dev --group embeddings -c requirements.lock | grep -vxFf requirements.lock > tests/embeddings.lock
