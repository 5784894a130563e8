# Each target does its own set-up, in .venv and build/. `make help` lists them.
#
# A back end adds its targets in make/NAME.mk, and may rely on:
#   $(PY), $(PIP)       .venv's Python and pip; .venv/bin is first on PATH
#   $(CMAKE)            .venv's CMake, unless CMAKE_EXECUTABLE names another
#   $(BUILD), $(JOBS)   the folder for build output, and the number of cores
#   $(CONFIGURE) DIR    configures a CMake build of its own, with Ninja; -D flags may follow
#   $(INSTALL)          builds and installs the package; $(DEFINE)NAME=VALUE may follow, for CMake
#   $(CTEST) DIR        runs the C++ tests of that build; -R PATTERN may follow
#   $(TIDY) DIR PATH... runs clang-tidy on the sources under each PATH that the build in DIR compiles
#   $(call example,DIR,NAME,FLAGS)  installs DIR's build for C++, and builds examples/cpp/NAME with it
#   tools, lint-tools   prerequisites: CMake, Ninja and nanobind; the linters
#   test-deps, build    prerequisites: torch and pytest; torch and the installed package
# A `## text` after a target's prerequisites is its line in `make help`.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
# ON makes test-sanitize leave out the instruction sets below this processor's widest.
WIDEST_ONLY ?= OFF
JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)

PY := $(VENV)/bin/python
PIP := $(PY) -m pip --disable-pip-version-check
INSTALL_PACKAGES ?= $(PIP) install --no-compile
# scikit-build-core reads the same variable, and two versions would each rebuild the shared build.
CMAKE := $(or $(CMAKE_EXECUTABLE),$(VENV)/bin/cmake)
CONFIGURE := $(CMAKE) -G Ninja -S . -B
# The pip of Debian 12 has no -C.
SETTING := --config-settings=
DEFINE := $(SETTING)cmake.define.
# The Python module and the C++ tests share one build, so that the kernels compile once.
SHARED_BUILD := $(BUILD)/python
IN_SHARED_BUILD := --no-build-isolation --no-deps $(SETTING)build-dir=$(SHARED_BUILD)
INSTALL := $(PIP) install $(IN_SHARED_BUILD) -e .
CTEST := $(VENV)/bin/ctest -j $(JOBS) --output-on-failure --no-tests=error --test-dir
TIDY := $(PY) scripts/tidy.py --jobs $(JOBS)

define example
rm -rf $1/package
$(CMAKE) --install $1 --component cpp --prefix $1/package > /dev/null
$(CMAKE) -G Ninja -S examples/cpp/$2 -B $1/$2 -DCMAKE_PREFIX_PATH=$(abspath $1)/package $3
$(CMAKE) --build $1/$2
endef

export PATH := $(abspath $(VENV))/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# Inductor would otherwise reuse graphs that it compiled against another checkout's operators.
export TORCHINDUCTOR_CACHE_DIR ?= $(abspath $(BUILD))/inductor

# `make PYTHON=...` names the Python that .venv is made from, not the one that scripts run.
unexport PYTHON

SHELL := bash
.DEFAULT_GOAL := help
# Ninja already fills the cores, and two pips must not write to one environment.
.NOTPARALLEL:
.PHONY: help tools lint-tools deps test-deps module build xpu bench test test-cpp test-python \
	test-sanitize test-wheel test-example test-install lint lint-cpp lint-python lint-shell format clean distclean

NATIVE_SOURCES := CMakeLists.txt $(shell find cmake include src -type f)
FORMATTED := $(shell find examples include src tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1:/p' $(MAKEFILE_LIST) | awk -F: '{printf "  make %-15s %s\n", $$1, $$2}'

bench: build ## Compare both workloads with stock PyTorch
	$(PY) -m xpu_bench.cli compare mlp
	$(PY) -m xpu_bench.cli compare diffusion --base-ch 96 --batch-size 4

build: module deps ## Build, and install into .venv

# The check comes first, or `deps` would download a torch that is no use on an Intel GPU.
xpu: $(VENV)/pyvenv.cfg ## The same, with the Intel GPU back end
	PYTHON=$(PY) scripts/build_myops_xpu.sh --check
	$(MAKE) tools deps
	PYTHON=$(PY) scripts/build_myops_xpu.sh $(IN_SHARED_BUILD) --editable
	@touch $(SHARED_BUILD)/installed

test: test-cpp test-python ## Run the C++ and Python tests

test-cpp: $(SHARED_BUILD)/tests-configured
	$(CMAKE) --build $(SHARED_BUILD) --target cpu_tests
	$(CTEST) $(SHARED_BUILD) -R '^cpu'

# The workers share cores, where threads that spin while they wait make small tests many times slower.
test-python: build test-deps
	OMP_WAIT_POLICY=passive $(PY) -m pytest -n auto --maxprocesses 4 --dist worksteal $(PYTEST_ARGS)

test-sanitize: tools ## Run the C++ tests under ASan and UBSan
	$(CONFIGURE) $(BUILD)/sanitize -DXPUFUSE_TESTS=ON -DXPUFUSE_SANITIZE=ON \
		-DXPUFUSE_WIDEST_ONLY=$(WIDEST_ONLY) \
		-DXPUFUSE_SYCL=OFF -DXPUFUSE_CUDA=OFF \
		-DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG='-Og -g1'
	$(CMAKE) --build $(BUILD)/sanitize --target cpu_tests
	$(CTEST) $(BUILD)/sanitize -R '^cpu'

test-wheel: deps ## Install the last commit with the system's own tools, and run it
	scripts/install_with_system_tools.sh $(BUILD)/wheel
	$(PY) scripts/try_installation.py $(BUILD)/wheel/site

test-example: module ## Install for C++, and train an MLP without Python
	$(call example,$(SHARED_BUILD),train_mlp)
	$(SHARED_BUILD)/train_mlp/train_mlp

# CI has no time for it.
test-install: $(VENV)/uv.installed ## Install in every way, beside an old torch
	$(PY) scripts/install_every_way.py $(INSTALL_ARGS)

lint: lint-python lint-cpp ## Run the formatters' checks, the linters and mypy

lint-python: lint-tools test-deps
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

# Not part of `lint`, because ShellCheck comes from the system.
lint-shell:
	shellcheck --severity=warning --external-sources --source-path=SCRIPTDIR \
		.ci/run $$(find scripts -name '*.sh')

# clang-tidy comes without omp.h, so it borrows the compiler's.
lint-cpp: lint-tools $(SHARED_BUILD)/tests-configured
	@$(VENV)/bin/clang-format --dry-run --Werror $(FORMATTED)
	$(TIDY) $(SHARED_BUILD) src/common src/runtime src/cpu \
		$(addprefix src/bindings/,cpu_module.cpp plans_module.cpp operators.cpp) \
		$(wildcard tests/cpp/*.cpp) tests/cpp/cpu \
		--extra-arg=-idirafter$$($(CXX) -print-file-name=include)
	$(VENV)/bin/clang-tidy --quiet examples/cpp/*/main.cpp -- -std=c++20 -Iinclude \
		-I$(SHARED_BUILD)/include

format: lint-tools ## Format every source file
	$(VENV)/bin/ruff format
	@$(VENV)/bin/clang-format -i $(FORMATTED)

clean: ## Remove build output
	rm -rf $(BUILD)

distclean: clean ## Remove .venv too
	rm -rf .venv

tools: $(VENV)/build.installed
lint-tools: $(VENV)/lint.installed
deps: $(VENV)/run.installed
test-deps: deps $(VENV)/test.installed
module: $(SHARED_BUILD)/installed

$(VENV)/pyvenv.cfg:
	$(PYTHON) scripts/make_venv.py $(VENV)

# Programs must be in .venv/bin, even when the Python that lends its torch has them too.
$(VENV)/build.installed $(VENV)/lint.installed $(VENV)/uv.installed $(VENV)/auditwheel.installed: \
	PIP_FLAGS := --force-reinstall

# Each of these files lists the requirements that were last installed for its group.
$(VENV)/%.installed: pyproject.toml $(VENV)/pyvenv.cfg
	@$(PY) scripts/requirements.py $* > $@.new
	cmp -s $@.new $@ || $(INSTALL_PACKAGES) $(PIP_FLAGS) -r $@.new
	@mv $@.new $@

$(SHARED_BUILD)/installed: $(VENV)/build.installed $(NATIVE_SOURCES)
	$(INSTALL)
	@touch $@

$(SHARED_BUILD)/tests-configured: $(SHARED_BUILD)/installed
	$(CONFIGURE) $(SHARED_BUILD) -DXPUFUSE_TESTS=ON
	@touch $@

include $(wildcard make/*.mk)
