PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PROTO := protos/lexome_protos/v1/lexome.proto
GENERATE = PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iprotos $(PROTO) \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1)

# The tests with the marker `backend`, which `--backend` runs again on another backend.
BACKEND_TESTS := -m backend
# If no network namespace can be created, Ray's tests run without one and are skipped.
ISOLATE = $(shell tests/isolate echo tests/isolate)

.PHONY: demo test test-docs test-wheel test-ray test-torch lint api-docs protos check-protos bench-setup

demo: $(VENV)/installed
	$(BIN)/lexome demo

test: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile --ignore tests/system/test_docs.py --ignore tests/system/test_wheel.py

test-docs: $(VENV)/installed-dev
	$(BIN)/python scripts/generate_api_reference.py --check
	$(BIN)/pytest -q -rs -n 2 tests/system/test_docs.py

test-wheel: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 tests/system/test_wheel.py

test-ray: $(VENV)/installed-dev $(VENV)/installed-ray
	$(ISOLATE) $(BIN)/pytest -q -rs --backend ray $(BACKEND_TESTS)
	$(ISOLATE) $(BIN)/pytest -q -rs tests/system/test_ray_backend.py

test-torch: $(VENV)/installed-dev $(VENV)/installed-torch
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --backend torch $(BACKEND_TESTS)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --backend torch tests/unit/backends

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

api-docs: $(VENV)/installed-dev
	$(BIN)/python scripts/generate_api_reference.py

protos: $(VENV)/installed-dev
	$(call GENERATE,protos)

check-protos: $(VENV)/installed-dev
	@output_directory=$$(mktemp -d) && trap 'rm -r "$$output_directory"' EXIT && $(call GENERATE,$$output_directory) && \
	for file in "$$output_directory"/lexome_protos/v1/*; do \
		cmp "$$file" "$(dir $(PROTO))$${file##*/}" || { echo "Generated code is stale: run make protos"; exit 1; }; \
	done && echo "Generated code is current"

bench-setup: $(VENV)/installed-bench

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
