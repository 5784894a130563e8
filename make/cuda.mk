# The NVIDIA back end. Its tests use $(PYTHON) as it is and download nothing, so that Python needs
# the `test` extra, nanobind and scikit-build-core, and the machine nvcc, CMake and Ninja.

CUDA := $(abspath $(BUILD))/cuda
CUDA_PYTEST := $(PYTHON) -m pytest -q -p no:cacheprovider
CUDA_ENV := PYTHONPATH=$(CUDA)/site
# Without PyTorch's cache each tensor is an allocation of its own, so memcheck sees any overrun.
SANITIZER := $(CUDA_ENV) PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
	compute-sanitizer --error-exitcode 1 --kernel-name kns=xpufuse
# One source on tiles stands for all, to reach the header of their CUDA side.
CUDA_SOURCES := $(wildcard src/cuda/*/*.cu src/cuda/*/*.cpp) src/gpu/gemm/split_product_on_tiles.cpp \
	$(addprefix examples/cpp/own_operator/,add_normalize.cpp device_cuda.cpp)

.PHONY: cuda-build test-cuda test-cuda-python test-cuda-sanitize check-cuda lint-cuda

test-cuda: test-cuda-python test-cuda-sanitize ## Test the NVIDIA back end on a GPU

# Without the stable ABI, it needs no nanobind-backend.
cuda-build:
	rm -rf $(CUDA)/site
	$(PYTHON) -m pip install --quiet --no-index --no-build-isolation --no-deps \
		--target $(CUDA)/site $(SETTING)build-dir=$(CUDA)/module $(DEFINE)XPUFUSE_CUDA=ON \
		$(DEFINE)XPUFUSE_CPU=OFF $(DEFINE)XPUFUSE_SYCL=OFF $(SETTING)wheel.py-api= .

# The empty -m brings back the tests on more than 2^31 elements.
test-cuda-python: cuda-build
	$(CUDA_ENV) XPUFUSE_TEST_DEVICE=cuda $(CUDA_PYTEST) tests/cuda tests/replay \
		tests/capture/test_*patterns.py tests/capture/test_{forks,language_models,masked_attention}.py \
		tests/capture/test_{checkpoints,reentrant,tables,widened_inputs,trl}.py \
		tests/llm/test_llm_{generate,graphs,in_training,memory,replays}.py -m '' $(PYTEST_ARGS)

test-cuda-sanitize: cuda-build
	$(SANITIZER) --tool memcheck $(CUDA_PYTEST) tests/cuda/test_cuda_{kernels,quantized}.py
	$(SANITIZER) --tool racecheck $(CUDA_PYTEST) tests/cuda/test_cuda_kernels.py
	for tool in memcheck racecheck; do $(SANITIZER) --tool $$tool $(CUDA_PYTEST) \
		tests/cuda/test_cuda_quantized_tiles.py -k test_small || exit; done
	for tool in memcheck racecheck; do $(SANITIZER) --tool $$tool $(CUDA_PYTEST) \
		tests/cuda/test_cuda_split_range.py -k 'epilogue or step_inside or (pixel and inf)' || exit; done

# If the back end was left out, the import fails with the compiler's error.
check-cuda: build ## Compile the CUDA code and example, and fail if a matrix kernel spills registers
	$(INSTALL) $(DEFINE)XPUFUSE_CUDA_FAIL_ON_SPILL=ON
	$(PY) -c 'import xpufuse._cuda'
	$(call example,$(SHARED_BUILD),own_operator,-DBACKEND=cuda)

# clang does not take nvcc's flags, so it gets its own.
lint-cuda: lint-tools module ## Run clang-tidy on the CUDA sources
	toolkit=$$(dirname $$(dirname $$(readlink -f $$(command -v nvcc)))); \
	printf '%s\n' $(CUDA_SOURCES) | xargs -P $(JOBS) -I FILE $(VENV)/bin/clang-tidy --quiet FILE -- \
		-x cuda --cuda-host-only --cuda-path=$$toolkit -nocudalib -Wno-unknown-cuda-version \
		-std=c++20 -I$(CURDIR)/include -I$(CURDIR)/src -isystem $$toolkit/include/cccl \
		-DXPUFUSE_GPU_PLATFORM='"cuda/device/platform.h"' \
		-DXPUFUSE_TILES=mma -DXPUFUSE_GPU_TILES='"cuda/device/tiles.h"'
	$(VENV)/bin/clang-tidy --quiet src/bindings/cuda_module.cpp -- -std=c++20 -I$(CURDIR)/include -I$(CURDIR)/src \
		-I$(SHARED_BUILD)/include -isystem $$($(PY) -m nanobind --include_dir) \
		-isystem $$($(PY) -c 'import sysconfig; print(sysconfig.get_path("include"))')
