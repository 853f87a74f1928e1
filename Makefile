PYTHON ?= python3
JOBS ?= $(shell nproc)
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

FOLDERS := core memory meta_tensor ops planner runtime tape tracer python tests examples
CXX_FILES = $(shell find $(FOLDERS) -name '*.cpp' -o -name '*.h')

.PHONY: demo test install lint test-cpp test-threads test-package test-python

demo: install
	.venv/bin/memplan trace --gpu h100 examples/train_gpt.py

test: lint test-cpp test-threads test-package test-python

.venv/.ready:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q --constraint requirements-dev.txt torch numpy scikit-build-core pybind11 cmake ninja
	touch $@

.venv/.tools: requirements-dev.txt .venv/.ready
	.venv/bin/pip install -q --requirement requirements-dev.txt
	touch $@

install: .venv/.ready
	.venv/bin/pip install -q --no-build-isolation --config-settings build-dir=build/python .

build/sanitized/build.ninja: .venv/.ready
	.venv/bin/cmake -B build/sanitized -G Ninja -DMEMPLAN_TORCH=OFF -DMEMPLAN_TESTS=ON -DMEMPLAN_SANITIZE=ON

build/example/build.ninja: install
	.venv/bin/cmake --install build/python --component cpp --prefix build/prefix > /dev/null
	.venv/bin/cmake -S examples/cpp -B build/example -G Ninja -DCMAKE_PREFIX_PATH=$(CURDIR)/build/prefix

lint: .venv/.tools install build/sanitized/build.ninja build/example/build.ninja
	.venv/bin/ruff format --check .
	.venv/bin/ruff check .
	.venv/bin/mypy
	PYTHONPATH=python .venv/bin/lint-imports --no-cache
	.venv/bin/clang-format --dry-run --Werror $(CXX_FILES)
	find core memory meta_tensor ops planner runtime tape tracer python -name '*.cpp' | xargs -P $(JOBS) -n 1 .venv/bin/clang-tidy --quiet -p build/python
	find tests -name '*.cpp' | xargs -P $(JOBS) -n 1 .venv/bin/clang-tidy --quiet -p build/sanitized
	.venv/bin/clang-tidy --quiet -p build/example examples/cpp/*.cpp

test-cpp: build/sanitized/build.ninja
	.venv/bin/cmake --build build/sanitized
	.venv/bin/ctest --test-dir build/sanitized --output-on-failure --parallel $(JOBS)

test-threads: .venv/.ready
	.venv/bin/cmake -B build/threads -G Ninja -DMEMPLAN_TORCH=OFF -DMEMPLAN_TESTS=ON -DMEMPLAN_SANITIZE_THREADS=ON
	.venv/bin/cmake --build build/threads --target memplan_runtime_tests
	build/threads/tests/memplan_runtime_tests --gtest_brief=1 --gtest_filter='Emulated*'

test-package: build/example/build.ninja
	.venv/bin/cmake --build build/example
	.venv/bin/ctest --test-dir build/example --output-on-failure

test-python: .venv/.tools install
	.venv/bin/pytest -q --numprocesses $(JOBS)
