# `make up` and `make test` install all that they need, into .venv and .tools.
EXTRA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)
PROTOC = python -m grpc_tools.protoc -Iproto proto/baton/v1/*.proto \
	--python_out=$(1) --mypy_out=quiet:$(1) --grpc_python_out=$(1) --mypy_grpc_out=quiet:$(1)

PINS_cpu = --constraints constraints.txt --overrides overrides.txt
PINS_cuda = --constraints constraints-cuda.txt

.PHONY: up install test test-fast test-variants test-root test-tools
.PHONY: lint proto pins check-pins check-gpu check-vllm

up: install
	@baton up $(ARGS)

install: .venv/installed-$(EXTRA)
	@scripts/install-tools redis-server || echo "Going on without redis-server."

# Both extras provide the package `vllm`, so a change from one to the other must remove the first.
.venv/installed-%: pyproject.toml constraints.txt constraints-cuda.txt overrides.txt
	@scripts/install-tools uv
	test -x .venv/bin/python || uv venv --quiet --python 3.11 .venv
	@rm -f .venv/installed-*
	uv pip install --python .venv --compile-bytecode --exact $(PINS_$*) --editable ".[$*]" --group dev
	@touch $@

check-gpu: install
	@python -m tests.device $(ARGS)

check-vllm: install
	@python -m scripts.check_vllm $(VERSION)

# Tests without an engine share the cores. A real cluster needs them all, so those tests run one at a time.
IN_PARALLEL = --numprocesses=logical --maxprocesses=8 --dist=loadfile

# `make test ARGS=tests/real/test_sleep.py` runs a part.
MARKS = not (variant or root)
test: test-tools
ifdef ARGS
	pytest -m "$(MARKS)" $(ARGS)
else
	pytest $(IN_PARALLEL) tests/fast tests/deploy -m "$(MARKS)"
	pytest tests/real -m "$(MARKS)"
endif

test-fast: install
	pytest $(IN_PARALLEL) tests/fast -m "not thorough" $(ARGS)

test-variants: test-tools
	pytest tests/real -m variant $(ARGS)

test-root: test-tools
	pytest tests/real -m root $(ARGS)

test-tools: install
	@scripts/install-tools redis-server redis-sentinel grpcurl prometheus promtool helm kubectl kube-apiserver etcd ip \
		docker-compose

# mypy and import-linter find a package by its folder's name, hence the link.
lint: install check-pins
	@scripts/install-tools buf
	ruff check .
	ruff format --check .
	@mkdir -p build/import && ln -sfn ../../services build/import/baton
	mypy
	PYTHONPATH=build/import lint-imports
	buf lint proto
	buf format --diff --exit-code proto
	@rm -rf build/proto && mkdir -p build/proto
	$(call PROTOC,build/proto)
	@diff -r -x __init__.py -x __pycache__ build/proto/baton/v1 services/v1 || (echo "Stale code: run make proto"; exit 1)

proto:
	@mkdir -p build/import && ln -sfn ../../services build/import/baton
	$(call PROTOC,build/import)

RESOLVE = uv pip compile --quiet pyproject.toml --group dev --no-header --no-annotate --python-version 3.11

pins:
	$(RESOLVE) --extra cpu --overrides overrides.txt --output-file constraints.txt
	$(RESOLVE) --extra cuda --output-file constraints-cuda.txt
	VLLM_LOGGING_LEVEL=ERROR python -c "from baton.vllm_forms.arguments import flag_list; print(end=flag_list())" \
		> services/cli/vllm_flags.txt

# Each extra resolves to just its pins.
check-pins: install
	$(RESOLVE) --extra cpu $(PINS_cpu) | diff constraints.txt -
	$(RESOLVE) --extra cuda $(PINS_cuda) | diff constraints-cuda.txt -
