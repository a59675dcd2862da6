# make run [MODEL=folder]   quantize and multiply a layer, or a model's, and print size, error and speed
# make test                 the C++ and Python tests
# make lint                 clang-format, clang-tidy, ruff, mypy, shellcheck and actionlint

PRESET ?= release
# Compiling the GPU kernels takes minutes, which only a machine that can run them should spend.
# NVIDIA's need CUDA 12.8 or later. /dev/kfd is the device of AMD's driver.
CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && \
  nvcc --version 2>/dev/null | grep -Eq 'release (12\.[89]|1[3-9]\.)' && echo ON || echo OFF)
HIP ?= $(if $(wildcard /dev/kfd),ON,OFF)

SETUP = scripts/setup build $(if $(filter ON,$(HIP)),hip)
BUILD := $(CURDIR)/build/$(PRESET)
VENV_PYTHON := $(CURDIR)/.venv/bin/python
CONFIGURE = cmake --preset $(PRESET) --log-level=WARNING -DNYBBLE_CUDA=$(CUDA) -DNYBBLE_HIP=$(HIP)

.PHONY: run test lint configure-tests clean

run:
	@$(SETUP)
	$(CONFIGURE) -DNYBBLE_BUILD_TESTS=OFF -DNYBBLE_BUILD_PYTHON=OFF
	cmake --build "$(BUILD)" --target nybble_cli
	"$(BUILD)/nybble" bench $(if $(value MODEL),--model "$$MODEL")

test: configure-tests
	cmake --build "$(BUILD)"
	ctest --preset $(PRESET) --parallel $$(nproc)
	PATH="$(BUILD):$$PATH" PYTHONPATH="$(BUILD)/python" "$(VENV_PYTHON)" -m pytest

lint: configure-tests
	@scripts/setup lint
	scripts/lint "$(BUILD)"

configure-tests:
	@$(SETUP) test
	$(CONFIGURE) -DNYBBLE_BUILD_TESTS=ON -DNYBBLE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(VENV_PYTHON)"

clean:
	rm -rf build
