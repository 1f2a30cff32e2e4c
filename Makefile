PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# uv unpacks torch's CUDA libraries three times as fast as pip.
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python
BACKENDS := tensorflow jax torch
export TF_CPP_MIN_LOG_LEVEL ?= 2
# Caches bytecode on first import. Not precompiling it halves the install time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint $(BACKENDS:%=test-%) test-install finetune h100 gpu

demo: $(VENV)/examples.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/test.installed
	OMP_NUM_THREADS=1 $(MAKE) --jobs --output-sync=target --keep-going lint $(BACKENDS:%=test-%)

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# TensorFlow's suite is the longest, so the other two run at a lower priority.
test-jax test-torch: PRIORITY := nice
$(BACKENDS:%=test-%): test-%: $(VENV)/test.installed
	KERAS_BACKEND=$* $(PRIORITY) $(BIN)/python -m pytest -q $(PYTEST_ARGS)

test-install: $(VENV)/test.installed
	bash .ci/check-install $(abspath $(BIN)/python)

finetune: $(VENV)/test.installed
	KERAS_BACKEND=torch $(BIN)/python -m benchmarks.finetune

# Compiles a step for an H100, and needs no GPU.
CUDA := $(abspath $(VENV)/cuda)
h100: $(VENV)/cuda.installed
	PYTHONPATH=$(CUDA) PATH="$(CUDA)/nvidia/cu13/bin:$$PATH" KERAS_BACKEND=jax JAX_PLATFORMS=cpu \
	XLA_FLAGS="--xla_gpu_cuda_data_dir=$(CUDA)/nvidia/cu13 --xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false" \
	$(BIN)/python -m benchmarks.h100

# Runs in $(PYTHON)'s environment, which has the GPU builds of the backends.
gpu:
	$(PYTHON) -m benchmarks.gpu $(GPU_ARGS)

$(VENV)/cuda.installed: $(VENV)/test.installed
	version=$$($(BIN)/python -c "import jax; print(jax.__version__)") && \
	$(INSTALL) --no-deps --upgrade --target $(CUDA) nvidia-cuda-nvcc nvidia-nvvm \
		jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q uv

$(VENV)/examples.installed: setup.cfg | $(BIN)/uv
	$(INSTALL) -e ".[examples]"
	touch $@

$(VENV)/test.installed: setup.cfg | $(BIN)/uv
	$(INSTALL) -e ".[test]"
	touch $@
