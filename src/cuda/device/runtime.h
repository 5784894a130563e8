// The CUDA runtime, with its errors as exceptions.
#pragma once

#include <cuda_runtime.h>

#include "cuda/device/properties.h"

namespace xpufuse::cuda {

void check(cudaError_t status);

// Makes a stream's device the current one, for as long as this lives.
class DeviceGuard {
 public:
  explicit DeviceGuard(const Stream& stream);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int wanted_;
  int previous_ = 0;
};

// Queues a kernel whose one parameter is at `argument`.
void launch_kernel(const Stream& stream, const void* kernel, long long blocks, int threads,
                   int shared_bytes, const void* argument);

// Lets a kernel take more shared memory than the 48 KB that every kernel is allowed. Returns how
// many of its blocks a multiprocessor then holds.
template <auto kKernel, int kSharedBytes>
int allow_shared(const Stream& stream, int threads) {
  thread_local int allowed_on_device = -1;
  thread_local int blocks = 0;
  if (allowed_on_device != stream.device) {
    const auto* kernel = reinterpret_cast<const void*>(kKernel);
    const DeviceGuard guard(stream);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, kSharedBytes));
    allowed_on_device = stream.device;
  }
  return blocks;
}

template <auto kKernel, int kSharedBytes>
void launch_with_shared(const Stream& stream, long long blocks, int threads, const void* argument) {
  allow_shared<kKernel, kSharedBytes>(stream, threads);
  launch_kernel(stream, reinterpret_cast<const void*>(kKernel), blocks, threads, kSharedBytes,
                argument);
}

}  // namespace xpufuse::cuda
