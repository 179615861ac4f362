PYTHON ?= python3
VENV ?= .venv
EMULATOR_VENV ?= .venv-emulator
DEVICE ?= cuda
MICROMAMBA ?= micromamba
MINIO := minio-server=2025.01.20.14.49.07
BIN := $(VENV)/bin
# From the PATH, or else from conda-forge if there is a micromamba.
ACTIONLINT ?= $(or $(shell command -v actionlint),$(if $(shell command -v $(MICROMAMBA)),$(VENV)/actionlint/bin/actionlint))
QUICK := not slow and not gpus and not s3
STEP_TESTS := tests/batches tests/data tests/engine tests/gpu tests/models tests/parallel tests/reports
INSTALLED := $(VENV)/.installed
EMULATOR_INSTALLED := $(EMULATOR_VENV)/.installed
EMULATE := $(EMULATOR_VENV)/bin/python -m gpu_emulator

# Or each of thousands of workers compiles its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-local test-ray test-step test-slow test-all lint benchmark gpu-check release
.PHONY: install-stores test-stores install-emulator test-emulated demo-emulated gpu-check-emulated

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python -m integration.pbt

# Two parts run at a time. Those beside test-local print at their end, and have their own temporary
# folder, where Ray notes the cluster that a new driver should join.
define pytest_apart
folder=$$(mktemp -d /tmp/XXXX); \
TMPDIR=$$folder $(BIN)/python -m pytest $(1) >$$folder/log 2>&1; status=$$?; \
echo; cat $$folder/log; rm -rf $$folder; exit $$status
endef

test: install
	RAY_worker_niceness=0 $(MAKE) --jobs 2 --keep-going test-local test-ray test-step

test-local: install
	$(BIN)/python -m pytest -m '$(QUICK) and not ray' $(addprefix --ignore=,$(STEP_TESTS))

test-ray: install
	$(call pytest_apart,-m '$(QUICK) and ray')

test-step: install
	$(call pytest_apart,-m '$(QUICK) and not ray' $(STEP_TESTS))

test-slow: install
	$(BIN)/python -m pytest -m 'slow and not gpus and not s3' $(OPTIONS)

test-all: test test-slow

# A real S3 server, from conda-forge unless `minio` is on the PATH. The tests start it.
install-stores: install $(if $(shell command -v minio),,.minio/bin/minio)

.minio/bin/minio:
	$(MICROMAMBA) create --quiet --yes --prefix $(CURDIR)/.minio --override-channels --channel conda-forge $(MINIO)

test-stores: install-stores
	$(BIN)/python -m pytest tests/stores -m s3

$(VENV)/actionlint/bin/actionlint: | $(INSTALLED)
	$(MICROMAMBA) create --quiet --yes --prefix $(abspath $(VENV))/actionlint --override-channels --channel conda-forge actionlint

lint: install $(ACTIONLINT)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(or $(ACTIONLINT),@echo 'The workflow files are not checked: that needs actionlint or micromamba.')

benchmark: install
	$(BIN)/python -m release_tests.benchmark

# It installs nothing, so that it checks the CUDA build of torch that the machine already has.
gpu-check:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m release_tests.gpu_check --device $(DEVICE) $(OPTIONS)

release: install
	$(BIN)/python -m release_tests

# The emulator has an environment of its own, since torch's CUDA build takes 6 GB.
install-emulator: $(EMULATOR_INSTALLED)

$(EMULATOR_INSTALLED): pyproject.toml gpu_emulator/requirements.txt
	$(PYTHON) -m venv $(EMULATOR_VENV)
	$(EMULATOR_VENV)/bin/python -m pip install --quiet $(PIP_OPTIONS) --requirement gpu_emulator/requirements.txt --editable .
	touch $@

test-emulated: install-emulator
	$(EMULATE) 4 -m pytest tests/gpu -m gpus

demo-emulated: install-emulator
	$(EMULATE) $(or $(GPUS),2) -m integration.pbt --gpu $(OPTIONS)

gpu-check-emulated: install-emulator
	$(EMULATE) $(or $(GPUS),1) -m release_tests.gpu_check --minutes 30 $(OPTIONS)
