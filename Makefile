# Every target sets up what it needs: the environment in .venv, torch, and the library built in place.
SHELL := bash
.SHELLFLAGS := -o pipefail -c
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR)

.PHONY: demo test build lint clean

demo: build
	$(VENV)/bin/python examples/training_step.py

test: build
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=PASSIVE $(VENV)/bin/python -m pytest -q -n 2

# Without a GPU nothing could run the CUDA kernels, so they are built only for architectures that are asked for.
build: $(VENV)/.ready
	@[ -n "$$TORCH_CUDA_ARCH_LIST" ] || $(VENV)/bin/python -c 'import torch; exit(not torch.cuda.is_available())' \
	  || export TORCHOPS_CPU_ONLY=1; \
	$(VENV)/bin/python setup.py -q build_ext --inplace | sed -uE 's,^(\[[0-9]+/[0-9]+\]) .*/((csrc|units)/[^ ]+\.(cpp|cu)) .*,\1 \2,'

lint: $(VENV)/.ready
	.ci/lint

$(VENV)/.ready: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -r requirements-dev.txt
	touch $@

clean:
	rm -rf build dist *.egg-info torchops/_C.*so torchops/_build.json
