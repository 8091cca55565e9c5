# make train [CONFIG=neox.yaml] [ARGS="train.lr=2e-5"]
# make test, make lint
PYTHON ?= python3
CONFIG ?= neox.yaml
DEVICE ?= $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo gpu || echo cpu)

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
READY := .venv/ready-$(DEVICE)
EXTRAS_cpu := dev
EXTRAS_gpu := dev,gpu
CPU_TORCH := $(shell grep '^torch==' constraints/cpu.txt)+cpu

.PHONY: train test lint install

train: $(READY)
	$(BIN)/accelerate launch train.py --config $(CONFIG) $(ARGS)

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n logical --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(READY)

$(READY): pyproject.toml $(wildcard constraints/*.txt)
	$(PYTHON) -m venv .venv
ifeq ($(DEVICE),cpu)
	@# The default build for Linux brings several GB of CUDA libraries.
	$(PIP) --no-deps '$(CPU_TORCH)' 2>/dev/null \
	|| $(PIP) --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu '$(CPU_TORCH)' \
	|| echo "No separate CPU build of torch was found; taking the default build."
endif
	$(PIP) -c constraints/$(DEVICE).txt -e '.[$(EXTRAS_$(DEVICE))]'
	rm -f .venv/ready-*
	touch $@
