# The CPU back end on processors that this machine is not. CI runs none of this. It needs Debian's
# qemu-user, and for Arm g++-aarch64-linux-gnu and googletest.

WITHOUT_AVX := qemu-x86_64 -cpu Nehalem
ARM_BUILD := $(BUILD)/arm

.PHONY: test-without-avx test-arm

test-without-avx: build $(SHARED_BUILD)/tests-configured ## Test on an emulated x86 CPU without AVX
	$(CMAKE) --build $(SHARED_BUILD) --target cpu_tests
	$(PY) scripts/find_leaked_avx.py $(SHARED_BUILD)/src/cpu/libxpufuse_cpu.so
	OMP_WAIT_POLICY=passive $(WITHOUT_AVX) $(SHARED_BUILD)/tests/cpp/cpu/cpu_tests --gtest_brief=1
	$(WITHOUT_AVX) $(PY) scripts/try_kernels.py baseline

test-arm: tools ## Cross-compile the C++ tests, and run the NEON kernels under emulation
	$(CONFIGURE) $(ARM_BUILD) --toolchain $(CURDIR)/cmake/aarch64.cmake -DXPUFUSE_TESTS=ON \
		-DXPUFUSE_SYCL=OFF -DXPUFUSE_CUDA=OFF -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=/usr/src/googletest
	$(CMAKE) --build $(ARM_BUILD) --target cpu_tests
	$(CTEST) $(ARM_BUILD) -R '^cpu'
