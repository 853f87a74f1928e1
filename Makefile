PYTHON ?= python3
JOBS ?= $(shell nproc)
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

FOLDERS := core memory meta_tensor ops planner runtime tape tracer python tests examples
CXX_FILES = $(shell find $(FOLDERS) -name '*.cpp' -o -name '*.h')

PIP_INSTALL := .venv/bin/pip install -q --constraint requirements-dev.txt
PIP_BUILD := --no-build-isolation --config-settings build-dir=build/python

.PHONY: demo test compile install wheels lint tidy test-cpp test-threads test-package test-python

# Compiling needs only torch's own files, so it runs while pip installs the CUDA libraries.
demo:
	@$(MAKE) --no-print-directory --jobs 2 .venv/.ready compile
	@$(MAKE) --no-print-directory install
	.venv/bin/memplan trace --gpu h100 examples/train_gpt.py

test: lint test-cpp test-threads test-package test-python

# The environment is filled in three steps: enough to compile, enough to run, and the test tools.
.venv/.buildable:
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) scikit-build-core pybind11 cmake ninja
	$(PIP_INSTALL) --no-deps --no-compile torch
	touch $@

# torch ships a few files for newer Pythons, which do not byte-compile. pip skips those too.
.venv/.ready: .venv/.buildable
	$(PIP_INSTALL) torch numpy
	.venv/bin/python -m compileall -qq .venv/lib/python*/site-packages/torch || true
	touch $@

.venv/.tools: requirements-dev.txt .venv/.ready
	.venv/bin/pip install -q --requirement requirements-dev.txt
	touch $@

compile: .venv/.buildable
	.venv/bin/pip wheel -q --no-deps --wheel-dir build/wheel $(PIP_BUILD) .

install: .venv/.ready
	.venv/bin/pip install -q $(PIP_BUILD) .

# A manylinux wheel for one torch, and the sdist, in dist/. For example: make wheels TORCH=2.11.0
# The tools' environment is made anew each time, because the wheel is built for its Python.
wheels:
	$(PYTHON) -m venv --clear build/packaging
	build/packaging/bin/pip install -q --requirement tools/requirements.txt
	build/packaging/bin/python tools/make_wheels.py $(if $(TORCH),--torch $(TORCH)) $(WHEELS_OPTIONS)

build/sanitized/build.ninja: .venv/.buildable
	.venv/bin/cmake -B build/sanitized -G Ninja -DMEMPLAN_TORCH=OFF -DMEMPLAN_TESTS=ON -DMEMPLAN_SANITIZE=ON

build/example/build.ninja: install
	.venv/bin/cmake --install build/python --component cpp --prefix build/prefix > /dev/null
	.venv/bin/cmake -S examples/cpp -B build/example -G Ninja -DCMAKE_PREFIX_PATH=$(CURDIR)/build/prefix

lint: .venv/.tools install tidy
	.venv/bin/ruff format --check .
	.venv/bin/ruff check .
	.venv/bin/mypy
	PYTHONPATH=python .venv/bin/lint-imports --no-cache
	.venv/bin/clang-format --dry-run --Werror $(CXX_FILES)

# build/tidy is configured but never built. It has one command for each file, with no unity build,
# so this also shows that each file compiles on its own.
tidy: .venv/.tools build/example/build.ninja
	.venv/bin/cmake -B build/tidy -G Ninja --log-level=WARNING -DCMAKE_UNITY_BUILD=OFF -DMEMPLAN_PYTHON=ON -DMEMPLAN_TESTS=ON \
	  -DPython_EXECUTABLE=$(CURDIR)/.venv/bin/python -Dpybind11_DIR=$$(.venv/bin/pybind11-config --cmakedir)
	find $(filter-out examples,$(FOLDERS)) -name '*.cpp' | xargs -P $(JOBS) -n 1 .venv/bin/clang-tidy --quiet -p build/tidy
	.venv/bin/clang-tidy --quiet -p build/example examples/cpp/*.cpp

test-cpp: build/sanitized/build.ninja
	.venv/bin/cmake --build build/sanitized
	.venv/bin/ctest --test-dir build/sanitized --output-on-failure --parallel $(JOBS)

test-threads: .venv/.buildable
	.venv/bin/cmake -B build/threads -G Ninja -DMEMPLAN_TORCH=OFF -DMEMPLAN_TESTS=ON -DMEMPLAN_SANITIZE_THREADS=ON
	.venv/bin/cmake --build build/threads --target memplan_runtime_tests
	build/threads/tests/memplan_runtime_tests --gtest_brief=1 --gtest_filter='Emulated*'

test-package: build/example/build.ninja
	.venv/bin/cmake --build build/example
	.venv/bin/ctest --test-dir build/example --output-on-failure

test-python: .venv/.tools install
	.venv/bin/pytest -q --numprocesses $(JOBS)
