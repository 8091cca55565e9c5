# make train [CONFIG=neox.yaml] [ARGS="train.lr=2e-5"]
# make install, make test, make test-newest, make lint, make resolve
PYTHON ?= python3
CONFIG ?= neox.yaml
# DEVICE is the build of torch: gpu (CUDA 13), cuda12 for a driver before 580, or cpu.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
DEVICE ?= $(if $(DRIVER),$(shell [ $(DRIVER) -lt 580 ] && echo cuda12 || echo gpu),cpu)
ifeq ($(filter cpu gpu cuda12,$(DEVICE)),)
$(error DEVICE is '$(DEVICE)'. Use gpu, cuda12 or cpu)
endif
# A run refuses to leave a GPU unused unless it is hidden, so asking for the CPU hides it.
ifeq ($(DEVICE),cpu)
ifneq ($(origin DEVICE),file)
export CUDA_VISIBLE_DEVICES :=
endif
endif

BIN := .venv/bin
# Python compiles the few modules that get imported, unless it may not keep the result.
LAZY := $(if $(PYTHONDONTWRITEBYTECODE),,--no-compile)
PIP := $(BIN)/python -m pip install --disable-pip-version-check $(LAZY)
READY := .venv/ready-$(DEVICE)
OLD_READER := .venv/transformers-4
NEWEST := .venv/transformers-newest
NEWEST_TESTS := tests/models tests/parity tests/memory/test_fit.py tests/memory/test_estimate.py \
	tests/data/chat tests/data/tokenize/test_legacy.py tests/evaluate/test_generator.py -m 'not pinned_only'
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n logical --maxprocesses 8 --dist worksteal
EXTRAS_cpu := dev
EXTRAS_gpu := dev,gpu
EXTRAS_cuda12 := dev,gpu
TORCH := $(shell grep '^torch==' constraints/$(DEVICE).txt)
TORCH_INDEX := https://download.pytorch.org/whl
RESOLVE := $(BIN)/uv pip compile --quiet --system-certs --python $(BIN)/python \
	--python-version 3.12 --python-platform x86_64-manylinux_2_39 --only-binary :all: \
	--extra gpu --extra fp8 pyproject.toml

.PHONY: train test test-newest lint resolve install

train: $(READY)
	$(BIN)/accelerate launch train.py --config $(CONFIG) $(ARGS)

# With ARGS, only the tests that they select run, and only on the pinned transformers.
test: $(READY) $(OLD_READER)
	OLD_READER=$(abspath $(OLD_READER)) $(PYTEST) $(ARGS)
	$(if $(ARGS),,$(MAKE) test-newest)

test-newest: $(READY) $(NEWEST)
	PYTHONPATH=$(abspath $(NEWEST)) $(PYTEST) $(NEWEST_TESTS) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/hadolint Dockerfile

# Whether the image's pinned packages fit together, on its Python and its libc.
# The CUDA 12 build of torch is left out, so that only PyPI is needed.
resolve: $(READY)
	$(RESOLVE) --extra flash4 -c constraints/gpu.txt > /dev/null
	echo torch | $(RESOLVE) -c constraints/cuda12.txt --excludes /dev/stdin > /dev/null

install: $(READY)

$(READY): pyproject.toml $(wildcard constraints/*.txt)
	$(PYTHON) -m venv .venv
ifneq ($(filter-out $(READY),$(wildcard .venv/ready-*)),)
	@# pip would keep another build of the same torch, and two CUDAs' libraries share file names.
	$(BIN)/python -m pip list --format=freeze | grep -E '^(torch==|nvidia[-_]|cuda[-_])' \
	| xargs -r $(BIN)/python -m pip uninstall --yes
	rm -f .venv/ready-*
endif
ifeq ($(DEVICE),cuda12)
	$(PIP) --no-deps --index-url $(TORCH_INDEX)/cu128 '$(TORCH)'
endif
ifeq ($(DEVICE),cpu)
	@# The default build for Linux brings several GB of CUDA libraries.
	$(PIP) --no-deps '$(TORCH)+cpu' 2>/dev/null \
	|| $(PIP) --no-deps --retries 1 --index-url $(TORCH_INDEX)/cpu '$(TORCH)+cpu' \
	|| echo "No separate CPU build of torch was found; taking the default build."
endif
	$(PIP) -c constraints/$(DEVICE).txt -e '.[$(EXTRAS_$(DEVICE))]'
	touch $@

$(OLD_READER): constraints/old-reader.txt
$(NEWEST): constraints/newest-transformers.txt
$(OLD_READER) $(NEWEST): | $(READY)
	rm -rf $@
	$(PIP) --quiet --no-deps --target $@ -r $<
