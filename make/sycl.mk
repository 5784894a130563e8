# The Intel GPU back end, tested without a GPU: compiled for eight of them, and run on SYCL's CPU
# device. It has a toolchain and an environment of its own, so .venv stays as it is.

SYCL := $(abspath $(BUILD))/sycl
SYCL_PY := $(SYCL)/venv/bin/python
SYCL_BUILD := $(SYCL)/cmake
# The wheel's own entry for its CPU device names a folder that does not exist.
SYCL_ENV := env -u LD_LIBRARY_PATH OCL_ICD_FILENAMES=$(SYCL)/venv/lib/libintelocl.so \
	ONEAPI_DEVICE_SELECTOR=opencl:cpu SYCL_CACHE_PERSISTENT=1 SYCL_CACHE_DIR=$(SYCL)/kernel-cache

# Less than everything, for a quicker run: GPUs to compile for, C++ programs, and a share of the checks.
SYCL_GPUS ?=
SYCL_PROGRAMS ?= sycl sycl_sanitized
SYCL_EVERY_NTH_CHECK ?= 1

.PHONY: sycl-toolchain sycl-build test-sycl test-sycl-cpp test-sycl-python test-sycl-example \
	test-wheel-xpu lint-sycl

test-sycl: test-sycl-cpp test-sycl-python test-sycl-example ## Test the Intel GPU back end on SYCL's CPU device

sycl-toolchain: tools test-deps
	scripts/install_sycl_toolchain.sh $(PY) $(SYCL)

sycl-build: sycl-toolchain $(SYCL)/installed

SYCL_PIP = TORCH_XPU_ARCH_LIST=$(SYCL_GPUS) $(PIP) --python $(SYCL_PY)
IN_SYCL_BUILD = --no-build-isolation --no-deps $(SETTING)build-dir=$(SYCL_BUILD) \
	$(DEFINE)XPUFUSE_SYCL=ON $(DEFINE)XPUFUSE_CPU=OFF $(DEFINE)XPUFUSE_CUDA=OFF \
	$(DEFINE)XPUFUSE_ICPX=$(SYCL)/compiler/bin/icpx $(DEFINE)XPUFUSE_OCLOC=$(SYCL)/ocloc/bin/ocloc

$(SYCL)/installed: $(NATIVE_SOURCES) make/sycl.mk | sycl-toolchain
	$(SYCL_PIP) install --ignore-installed -e . $(IN_SYCL_BUILD) \
		$(DEFINE)XPUFUSE_TESTS=ON $(DEFINE)XPUFUSE_RELOCATABLE=OFF
	@touch $@

# CI has no time for it. It shares its build folder with sycl-build, which must then configure again.
test-wheel-xpu: sycl-toolchain $(VENV)/auditwheel.installed ## Train from a wheel with the Intel back end, without a compiler
	rm -rf $(SYCL)/wheel $(SYCL)/installed
	$(SYCL_PIP) wheel --wheel-dir $(SYCL)/wheel . $(IN_SYCL_BUILD) $(DEFINE)XPUFUSE_RELOCATABLE=ON
	$(PY) scripts/try_xpu_wheel.py $(SYCL)/wheel/*.whl

test-sycl-cpp: sycl-build
	$(CMAKE) --build $(SYCL_BUILD) --target $(SYCL_PROGRAMS:=_tests)
	$(SYCL_ENV) $(CTEST) $(SYCL_BUILD) -R "^($$(echo $(SYCL_PROGRAMS) | tr ' ' '|'))$$"

# Tensors come from malloc here, whose heap would fragment and look like a leak.
test-sycl-python: sycl-build
	$(SYCL_ENV) XPUFUSE_BACKEND=sycl MALLOC_MMAP_THRESHOLD_=1048576 \
		SYCL_GPUS=$(SYCL_GPUS) SYCL_EVERY_NTH_CHECK=$(SYCL_EVERY_NTH_CHECK) \
		$(SYCL_PY) -m pytest tests/sycl tests/capture/test_patterns.py \
		-k 'sycl or chain or producer' $(PYTEST_ARGS)

# conda-forge's icpx would otherwise use its own C and C++ libraries, not those of the back end.
SYSTEM_GCC = --no-default-config --gcc-install-dir=$(dir $(shell $(CXX) -print-libgcc-file-name))

test-sycl-example: sycl-build
	$(call example,$(SYCL_BUILD),own_operator,-DBACKEND=sycl \
		-DCMAKE_CXX_COMPILER=$(SYCL)/compiler/bin/icpx -DCMAKE_CXX_FLAGS='$(SYSTEM_GCC)')
	$(SYCL_ENV) $(SYCL_BUILD)/own_operator/own_operator

lint-sycl: lint-tools sycl-build ## Run clang-tidy on the SYCL and shared GPU sources
	$(TIDY) $(SYCL_BUILD) src/sycl src/gpu src/bindings/sycl_module.cpp tests/cpp/sycl
	$(VENV)/bin/clang-tidy --quiet examples/cpp/own_operator/device_sycl.cpp -- -std=c++20 -Iinclude \
		-isystem $(SYCL)/compiler/include -DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING
