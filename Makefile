# Every target sets up what it needs: the environment in .venv, torch, and the library built in place.
SHELL := bash
.SHELLFLAGS := -o pipefail -c
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR)
# It installs NVIDIA's compiler wheels, unless there is a toolkit or the build is for the CPU.
INSTALL_NVCC = $(VENV)/bin/python -m build_support.toolkit | xargs -r $(VENV)/bin/pip install -q

.PHONY: demo test test-gpu build lint docs clean

demo: build
	$(VENV)/bin/python examples/training_step.py

test: build
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=PASSIVE $(VENV)/bin/python -m pytest -q -n 2

test-gpu: build
	.ci/gpu

# Without a GPU nothing could run the CUDA kernels, so they are built only for architectures that are asked for.
build: $(VENV)/.ready
	@[ -n "$$TORCH_CUDA_ARCH_LIST" ] || $(VENV)/bin/python -c 'import torch; exit(not torch.cuda.is_available())' \
	  || export TORCHOPS_CPU_ONLY=1; \
	$(INSTALL_NVCC) && \
	$(VENV)/bin/python setup.py -q build_ext --inplace | sed -uE 's,^(\[[0-9]+/[0-9]+\]) .*/((csrc|units)/[^ ]+\.(cpp|cu)) .*,\1 \2,'

lint: $(VENV)/.ready-to-lint
	.ci/lint

docs: build
	$(VENV)/bin/pdoc --docformat google -o build/api torchops

$(VENV)/.ready: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -r requirements-dev.txt
	touch $@

$(VENV)/.ready-to-lint: requirements-lint.txt $(VENV)/.ready
	$(VENV)/bin/pip install -q -r requirements-lint.txt
	$(INSTALL_NVCC)
	touch $@

clean:
	rm -rf build dist *.egg-info torchops/_C.*so torchops/_build.json
